//! Estimates and their intervals. Those of timings are rank-based, since they have outliers and no known distribution.
//!
//! The methods are those of Hollander, Wolfe and Chicken, *Nonparametric Statistical Methods*, chapters 3 and 4.

pub mod batches;
pub mod shares;
pub mod steps;

use serde::{Deserialize, Serialize};

/// A figure, with an interval if two or more samples gave it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interval: Option<Interval>,
}

/// A confidence interval. With few samples even their whole range falls short of the confidence that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
    pub confidence: f64,
}

impl Estimate {
    pub fn point(value: f64) -> Self {
        Self { value: tidy(value), interval: None }
    }
}

/// Rounds to seven digits, which keeps reports short and the same under every maths library.
pub fn tidy(value: f64) -> f64 {
    format!("{value:.6e}").parse().unwrap_or(value)
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn quantile_of_sorted(values: &[f64], share: f64) -> Option<f64> {
    let at = share * values.len().checked_sub(1)? as f64;
    let (below, above) = (values[at.floor() as usize], values[at.ceil() as usize]);
    Some(below + (above - below) * at.fract())
}

/// The value below which `share` of the values lie, interpolated.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    quantile_of_sorted(&sorted(values), share)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The median of `values`, and the narrowest pair of their order statistics that reaches `level`. `chance[k]` is the
/// probability that exactly `k` of them lie below the truth.
fn estimate(values: Vec<f64>, chance: &[f64], level: f64, unscale: fn(f64) -> f64) -> Option<Estimate> {
    let value = tidy(unscale(quantile_of_sorted(&values, 0.5)?));
    let (mut dropped, mut tail) = (0, chance[0]);
    while 2 * (dropped + 2) <= values.len() && 1.0 - 2.0 * (tail + chance[dropped + 1]) >= level {
        dropped += 1;
        tail += chance[dropped];
    }
    let [low, high] = [dropped, values.len() - 1 - dropped].map(|at| tidy(unscale(values[at])));
    let interval = (values.len() > 1).then(|| Interval { low, high, confidence: tidy(1.0 - 2.0 * tail) });
    Some(Estimate { value, interval })
}

/// The distribution of a sum to which each weight belongs with even odds.
fn coin_sum(weights: impl Iterator<Item = usize>) -> Vec<f64> {
    weights.fold(vec![1.0], |mut chance, weight| {
        chance.resize(chance.len() + weight, 0.0);
        for sum in (0..chance.len()).rev() {
            chance[sum] = (chance[sum] + if sum >= weight { chance[sum - weight] } else { 0.0 }) / 2.0;
        }
        chance
    })
}

/// The median, with the interval of the sign test.
pub fn median_estimate(values: &[f64], level: f64) -> Option<Estimate> {
    estimate(sorted(values.iter().copied()), &coin_sum(values.iter().map(|_| 1)), level, |value| value)
}

/// The typical `a / b` of pairs: the Hodges-Lehmann estimate of the log ratios, with Wilcoxon's signed-rank interval.
pub fn paired_ratio(pairs: &[(f64, f64)], level: f64) -> Option<Estimate> {
    let logs: Vec<f64> = pairs.iter().map(|(a, b)| (a / b).ln()).filter(|log| log.is_finite()).collect();
    let averages = (0..logs.len()).flat_map(|i| (i..logs.len()).map(move |j| (i, j)));
    estimate(sorted(averages.map(|(i, j)| (logs[i] + logs[j]) / 2.0)), &coin_sum(1..=logs.len()), level, f64::exp)
}

/// The typical `a / b` of independent samples, with Mann and Whitney's interval.
pub fn unpaired_ratio(a: &[f64], b: &[f64], level: f64) -> Option<Estimate> {
    let logs = |values: &[f64]| values.iter().map(|value| value.ln()).filter(|log| log.is_finite()).collect();
    let (a, b): (Vec<f64>, Vec<f64>) = (logs(a), logs(b));
    // `row[j]` is the distribution of U for `i` and `j` samples, by which side holds the largest.
    let mut row = vec![vec![1.0]; b.len() + 1];
    for i in 1..=a.len() {
        for j in 1..=b.len() {
            let share = i as f64 / (i + j) as f64;
            let mut chance = vec![0.0; i * j + 1];
            chance[j..].iter_mut().zip(&row[j]).for_each(|(sum, part)| *sum += share * part);
            chance.iter_mut().zip(&row[j - 1]).for_each(|(sum, part)| *sum += (1.0 - share) * part);
            row[j] = chance;
        }
    }
    estimate(sorted(a.iter().flat_map(|a| b.iter().map(move |b| a - b))), &row[b.len()], level, f64::exp)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn bounds(estimate: Option<Estimate>) -> (f64, f64, f64) {
        let interval = estimate.unwrap().interval.unwrap();
        (interval.low, interval.high, (interval.confidence * 1e4).round() / 1e4)
    }

    #[test]
    fn the_interval_of_a_median_takes_the_tabulated_ranks() {
        let ranks = |count: u32| bounds(median_estimate(&(1..=count).map(f64::from).collect::<Vec<_>>(), 0.95));
        assert_eq!(ranks(5), (1.0, 5.0, 0.9375));
        assert_eq!(ranks(10), (2.0, 9.0, 0.9785));
        assert_eq!(ranks(20), (6.0, 15.0, 0.9586));
        assert_eq!(median_estimate(&[3.0], 0.95), Some(Estimate::point(3.0)));
        assert_eq!(median_estimate(&[], 0.95), None);
    }

    #[test]
    fn ratios_take_the_tabulated_critical_values() {
        // Ten pairs at 95%: the critical sum is 8, so the ends are the ninth Walsh averages, 3 and 8 here.
        let pairs: Vec<_> = (1..=10).map(|step| (f64::from(step).exp(), 1.0)).collect();
        assert_eq!(bounds(paired_ratio(&pairs, 0.95)), (tidy(3f64.exp()), tidy(8f64.exp()), 0.9512));
        // Five against five: the critical U is 2, so the ends are the third differences, -3 and 3.
        let side: Vec<_> = pairs[..5].iter().map(|pair| pair.0).collect();
        assert_eq!(bounds(unpaired_ratio(&side, &side, 0.95)), (tidy((-3f64).exp()), tidy(3f64.exp()), 0.9683));
    }

    proptest! {
        #[test]
        fn pairing_cancels_any_drift(drift in prop::collection::vec(0.01..100.0f64, 2..30)) {
            let pairs: Vec<_> = drift.iter().map(|speed| (0.9 * speed, *speed)).collect();
            let (low, high, _) = bounds(paired_ratio(&pairs, 0.99));
            prop_assert_eq!((low, high), (0.9, 0.9));
        }
    }
}
