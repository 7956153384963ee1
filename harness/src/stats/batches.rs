//! Intervals for figures over the positions of a text, by the method of batch means.
//!
//! Neighbouring positions are alike, so they are no independent samples, and an interval that took them for such would
//! be far too narrow. A few long stretches are nearly independent, and the spread between those gives the error.

use super::{Estimate, Interval, quantile, tidy};

const CONFIDENCE: f64 = 0.95;

/// Student's t at that confidence, for 1 to 9 degrees of freedom. The last serves for more, and errs on the wide side.
const T: [f64; 9] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262];

/// A stretch's number of positions, and its mean.
pub type Batch = (usize, f64);

/// The mean over all positions. With two or more stretches, also its standard error and the t that goes with it.
fn spread(batches: &[Batch]) -> Option<(f64, Option<(f64, f64)>)> {
    let positions = batches.iter().map(|batch| batch.0 as f64).sum::<f64>();
    let weighted = || batches.iter().map(|&(count, mean)| (count as f64 / positions, mean));
    let mean: f64 = weighted().map(|(weight, mean)| weight * mean).sum();
    let squares: f64 = weighted().map(|(weight, own)| (weight * (own - mean)).powi(2)).sum();
    let count = batches.len();
    let error = (count > 1).then(|| ((squares * count as f64 / (count - 1) as f64).sqrt(), T[(count - 2).min(8)]));
    (positions > 0.0).then_some((mean, error))
}

fn estimate(value: f64, ends: Option<[f64; 2]>, confidence: f64) -> Estimate {
    let interval = ends.map(|[low, high]| Interval { low: tidy(low), high: tidy(high), confidence: tidy(confidence) });
    Estimate { value: tidy(value), interval }
}

/// An exponential that stays finite, since JSON has no infinity.
fn exp(power: f64) -> f64 {
    power.min(700.0).exp()
}

/// The mean of something that is never negative and has a long upper tail. The interval is even on a log scale.
pub fn positive_mean(batches: &[Batch]) -> Option<Estimate> {
    let (mean, error) = spread(batches)?;
    let factor = error.map(|(error, t)| if mean > 0.0 { exp(t * error / mean) } else { 1.0 });
    Some(estimate(mean, factor.map(|factor| [mean / factor, mean * factor]), CONFIDENCE))
}

/// The geometric mean, given means of logarithms.
pub fn geometric_mean(batches: &[Batch]) -> Option<Estimate> {
    let (mean, error) = spread(batches)?;
    Some(estimate(exp(mean), error.map(|(error, t)| [mean - t * error, mean + t * error].map(exp)), CONFIDENCE))
}

/// A share, with Wilson's interval for as many independent positions as the stretches are worth.
pub fn share(batches: &[Batch]) -> Option<Estimate> {
    let (share, error) = spread(batches)?;
    let share = share.clamp(0.0, 1.0);
    let ends = error.map(|(error, t)| {
        let positions = batches.iter().map(|batch| batch.0 as f64).sum::<f64>();
        let variance = share * (1.0 - share);
        let worth = if variance > 1e-12 { positions.min(variance / error.powi(2)) } else { positions };
        let pull = t * t / worth;
        let reach = (pull * variance + pull * pull / 4.0).sqrt();
        [-reach, reach].map(|reach| ((share + pull / 2.0 + reach) / (1.0 + pull)).clamp(0.0, 1.0))
    });
    Some(estimate(share, ends, CONFIDENCE))
}

/// A high quantile, with Woodruff's interval: that of the share of positions above it, mapped back to values. With few
/// positions even the largest may lie below the truth, and the confidence is then lower.
pub fn tail(stretches: &[&[f64]], level: f64) -> Option<Estimate> {
    let all = stretches.concat();
    let at = |level: f64| quantile(all.iter().copied(), level);
    let value = at(level)?;
    let above = |values: &&[f64]| {
        (values.len(), values.iter().filter(|&&own| own > value).count() as f64 / values.len().max(1) as f64)
    };
    let shares: Vec<Batch> = stretches.iter().map(above).collect();
    let (mean, error) = spread(&shares)?;
    // Such positions come in a few bursts, and then Wilson's lower end is too near. The plain one is not.
    let ends = share(&shares)?.interval.zip(error).and_then(|(above, (error, t))| {
        let least = above.low.min(mean - t * error).max(0.0);
        Some([at(1.0 - above.high)?.min(value), at(1.0 - least)?.max(value)])
    });
    Some(estimate(value, ends, CONFIDENCE.min(1.0 - level.powi(all.len() as i32))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::Rng;

    /// Standard normal values, each nine tenths like the one before.
    fn correlated(seed: u64) -> Vec<f64> {
        let mut rng = Rng::new(seed);
        let mut last = f64::from(rng.normal());
        let next = |_| {
            last = 0.9 * last + 0.19f64.sqrt() * f64::from(rng.normal());
            last
        };
        (0..5000).map(next).collect()
    }

    fn batches(values: &[f64], each: fn(f64) -> f64) -> Vec<Batch> {
        values.chunks(500).map(|part| (500, part.iter().copied().map(each).sum::<f64>() / 500.0)).collect()
    }

    #[test]
    fn intervals_hold_the_truth_although_positions_are_correlated() {
        let mut held = [0; 4];
        for values in (0..200).map(correlated) {
            let estimates = [
                (positive_mean(&batches(&values, f64::exp)), 0.5f64.exp()),
                (geometric_mean(&batches(&values, |value| value)), 1.0),
                (share(&batches(&values, |value| f64::from(value < 1.0))), 0.8413),
                (tail(&values.chunks(500).collect::<Vec<_>>(), 0.99), 2.3263),
            ];
            for (held, (estimate, truth)) in held.iter_mut().zip(estimates) {
                let Interval { low, high, .. } = estimate.unwrap().interval.unwrap();
                *held += usize::from((low..=high).contains(&truth));
            }
        }
        // An interval that took the positions for independent would hold it about 70 times.
        assert!(held.iter().all(|held| (180..200).contains(held)), "{held:?}");
    }

    #[test]
    fn a_few_positions_that_all_agree_prove_little() {
        let interval = share(&[(16, 1.0); 4]).unwrap().interval.unwrap();
        assert!(interval.low < 0.9 && interval.high == 1.0, "{interval:?}");
        assert_eq!(tail(&[&[1.0], &[2.0]], 0.99).unwrap().interval.unwrap().confidence, 0.0199);
    }
}
