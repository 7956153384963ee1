//! Decides whether one build differs from another.

use super::figures::{Measured, fold, pairs, quotient};
use crate::error::Stop;
use crate::evidence::Run;
use crate::experiment::{Arm, Experiment};
use crate::metric::{Better, Metric};
use crate::stats::{self, Estimate};
use serde::{Deserialize, Serialize};

/// One metric of one arm, head over base.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub metric: Metric,
    pub arm: String,
    pub against: String,
    pub base: Option<f64>,
    pub head: Option<f64>,
    pub ratio: Option<Estimate>,
    pub samples: usize,
    pub tolerance: f64,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Improved,
    #[serde(rename = "no change")]
    #[strum(to_string = "no change")]
    Unchanged,
    Regressed,
    Inconclusive,
}

impl Change {
    /// A change must be both certain and larger than the tolerance. No change must be certain to be within it.
    fn of(metric: Metric, ratio: Option<Estimate>, level: f64, tolerance: f64) -> Self {
        let Some(Estimate { value, interval }) = ratio else { return Self::Inconclusive };
        let (low, high) = match interval {
            _ if !metric.is_noisy() => (value, value),
            Some(interval) if interval.confidence >= level => (interval.low, interval.high),
            _ => return Self::Inconclusive,
        };
        if low >= 1.0 - tolerance && high <= 1.0 + tolerance {
            Self::Unchanged
        } else if (low..=high).contains(&1.0) || (value - 1.0).abs() <= tolerance {
            Self::Inconclusive
        } else {
            Self::toward(metric, value > 1.0)
        }
    }

    fn toward(metric: Metric, rose: bool) -> Self {
        if rose == (metric.better() == Better::Higher) { Self::Improved } else { Self::Regressed }
    }
}

impl Comparison {
    /// `ratio` is the estimate for a noisy metric; any other is compared by its two figures.
    pub fn new(
        metric: Metric,
        names: [&str; 2],
        values: [&[f64]; 2],
        ratio: Option<Estimate>,
        level: f64,
        tolerance: f64,
    ) -> Self {
        let [head, base] = values.map(|values| fold(metric, values).map(|estimate| estimate.value));
        let ratio =
            if metric.is_noisy() { ratio } else { head.zip(base).and_then(|(head, base)| quotient(head, base)) };
        let change = match (head, base) {
            // A rise from nothing has no ratio, and is beyond any tolerance.
            (Some(head), Some(0.0)) if head > 0.0 && !metric.is_noisy() => Change::toward(metric, true),
            _ => Change::of(metric, ratio, level, tolerance),
        };
        let [arm, against] = names.map(str::to_owned);
        Self { metric, arm, against, base, head, ratio, samples: values[0].len(), tolerance, change }
    }
}

/// The confidence of a gate's intervals. Each look at each noisy comparison has an equal part of the false alarms that
/// are allowed, and only one end of an interval can raise one.
fn level(experiment: &Experiment) -> f64 {
    let heads = experiment.arms.iter().filter(|arm| arm.base.is_some()).count();
    let noisy = heads * experiment.tolerances.keys().filter(|metric| metric.is_noisy()).count();
    match experiment.schedule.false_alarms {
        Some(share) => 1.0 - 2.0 * share / (noisy * experiment.schedule.looks().len()).max(2) as f64,
        None => 1.0 - 0.02 / noisy.max(2) as f64,
    }
}

/// The arms that need more rounds. One regression settles the verdict.
pub fn unsettled(comparisons: &[Comparison]) -> impl Iterator<Item = &String> {
    let is_open = comparisons.iter().all(|comparison| comparison.change != Change::Regressed);
    let unsure =
        comparisons.iter().filter(move |it| is_open && it.change == Change::Inconclusive && it.metric.is_noisy());
    unsure.flat_map(|unsure| [&unsure.arm, &unsure.against])
}

/// Head against base. The samples of one load share its luck, so a round is one pair.
pub fn comparisons(experiment: &Experiment, run: &Run) -> Vec<Comparison> {
    let measured = Measured::new(experiment, run);
    let heads: Vec<_> = experiment.arms.iter().filter(|arm| arm.base.is_some() && run.covers(&arm.name)).collect();
    let level = level(experiment);
    let mut comparisons = Vec::new();
    for arm in heads.iter().filter(|arm| !run.stops.contains_key(&arm.name)) {
        let Some(against) = opponent(run, arm) else { continue };
        for (&metric, &tolerance) in &experiment.tolerances {
            let names = [arm.name.as_str(), against];
            let rounds = pairs(run, metric, names, experiment.schedule.samples_per_load);
            let ratio = metric.is_noisy().then(|| stats::paired_ratio(&rounds, level)).flatten();
            let [head, base] = names.map(|name| measured.values(name, metric));
            // A build may be older than the counting of allocations.
            let counted = usize::from(matches!(metric, Metric::Allocations | Metric::Allocated));
            if [&head, &base].iter().filter(|values| !values.is_empty()).count() > counted {
                let mut comparison = Comparison::new(metric, names, [&head, &base], ratio, level, tolerance);
                // A count that goes both ways depends on timing after all, so its figures prove no change.
                let goes_both_ways = rounds.iter().any(|(a, b)| a < b) && rounds.iter().any(|(a, b)| a > b);
                let is_doubtful = goes_both_ways && !metric.is_noisy() && experiment.schedule.false_alarms.is_some();
                if is_doubtful && comparison.change != Change::Unchanged {
                    comparison.change = Change::Inconclusive;
                }
                comparisons.push(comparison);
            }
        }
    }
    comparisons
}

/// The same arm on the base or, if the base refuses its options, the head's own baseline.
pub fn opponent<'a>(run: &Run, arm: &'a Arm) -> Option<&'a str> {
    let base = arm.base.as_ref()?;
    let opponent = if let Some(Stop::Refused(_)) = run.stops.get(base) { arm.baseline.as_ref()? } else { base };
    (!run.stops.contains_key(opponent)).then_some(opponent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::Sample;
    use crate::experiment::Schedule;
    use strata_gguf::Rng;

    /// The gate's rounds, on a machine that drifts, has 2% of noise, and halves one sample in twenty.
    fn gate(speed: f64, seed: u64) -> Change {
        let names = ["base", "head"].map(str::to_owned);
        let head = Arm { name: names[1].clone(), base: Some(names[0].clone()), ..Arm::default() };
        let experiment = Experiment {
            arms: [head].into_iter().collect(),
            tolerances: [(Metric::Decode, 0.02)].into(),
            schedule: Schedule {
                repeats: 12,
                max_repeats: 96,
                samples_per_load: 1,
                false_alarms: Some(0.01),
                ..Schedule::default()
            },
            ..Experiment::default()
        };
        let (mut run, mut rng, mut drift) = (Run::default(), Rng::new(seed), 100.0);
        run.provenance.arms = names.iter().cloned().collect();
        let verdicts = (0..96).filter_map(|repeat| {
            drift *= 1.0 + 0.05 * f64::from(rng.normal());
            for (arm, speed) in names.iter().zip([1.0, speed]) {
                let luck = (1.0 + 0.02 * f64::from(rng.normal())) * if rng.below(20) == 0 { 0.5 } else { 1.0 };
                let mut sample = Sample { arm: arm.clone(), repeat, ..Sample::default() };
                sample.metrics.set(Metric::Decode, drift * speed * luck);
                run.samples.push(sample);
            }
            experiment.schedule.looks().contains(&(repeat + 1)).then(|| comparisons(&experiment, &run)[0].change)
        });
        { verdicts }.find(|&change| change != Change::Inconclusive).unwrap_or(Change::Inconclusive)
    }

    #[test]
    fn the_gate_tells_a_slowdown_from_noise() {
        let count = |speed, change| (0..100).filter(|&seed| gate(speed, seed) == change).count();
        assert!(count(1.0, Change::Regressed) + count(1.0, Change::Improved) <= 1);
        assert!(count(0.97, Change::Regressed) >= 90);
        assert!(count(1.25, Change::Improved) >= 95);
    }

    #[test]
    fn a_count_regresses_only_if_no_round_says_otherwise() {
        let names = ["base", "head"].map(str::to_owned);
        let head = Arm { name: names[1].clone(), base: Some(names[0].clone()), ..Arm::default() };
        let experiment = Experiment {
            arms: [head].into_iter().collect(),
            tolerances: [(Metric::Bus, 0.02)].into(),
            schedule: Schedule { false_alarms: Some(0.01), ..Schedule::default() },
            ..Experiment::default()
        };
        let change = |heads: [f64; 3]| {
            let mut run = Run::default();
            run.provenance.arms = names.iter().cloned().collect();
            for (repeat, head) in heads.into_iter().enumerate() {
                for (arm, value) in names.iter().zip([100.0, head]) {
                    let mut sample = Sample { arm: arm.clone(), repeat, ..Sample::default() };
                    sample.metrics.set(Metric::Bus, value);
                    run.samples.push(sample);
                }
            }
            comparisons(&experiment, &run)[0].change
        };
        let changes = [[110.0, 100.0, 110.0], [110.0, 90.0, 110.0], [101.0, 90.0, 110.0]].map(change);
        assert_eq!(changes, [Change::Regressed, Change::Inconclusive, Change::Unchanged]);
    }

    #[test]
    fn a_longer_wait_and_a_larger_cache_are_regressions() {
        let ratio = stats::paired_ratio(&[(1.2, 1.0); 8], 0.99);
        assert_eq!(Change::of(Metric::Ttft, ratio, 0.99, 0.05), Change::Regressed);
        assert_eq!(
            Change::of(Metric::Ttft, stats::paired_ratio(&[(1.2, 1.0); 7], 0.99), 0.99, 0.05),
            Change::Inconclusive
        );
        assert_eq!(Change::of(Metric::Kv, Some(Estimate::point(1.001)), 0.99, 0.0), Change::Regressed);
        assert_eq!(
            Comparison::new(Metric::Disk, ["a", "b"], [&[1.0], &[0.0]], None, 0.99, 0.0).change,
            Change::Regressed
        );
    }
}
