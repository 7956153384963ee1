//! Turns samples into figures, and pairs of arms into ratios.

use super::quality::Qualities;
use super::tasks;
use crate::evidence::Run;
use crate::experiment::{Arm, Experiment};
use crate::metric::{Figures, Fold, MIB, Metric, Metrics};
use crate::stats::{self, Estimate};
use std::collections::BTreeMap;

/// The confidence of every interval but a gate's.
pub const LEVEL: f64 = 0.95;

pub fn quotient(a: f64, b: f64) -> Option<Estimate> {
    Some(if a == b { 1.0 } else { a / b }).filter(|ratio| ratio.is_finite()).map(Estimate::point)
}

pub fn fold(metric: Metric, values: &[f64]) -> Option<Estimate> {
    let each = values.iter().copied();
    match metric.fold() {
        Fold::Timed => stats::median_estimate(values, LEVEL),
        Fold::Counted | Fold::Scored => stats::median(each).map(Estimate::point),
        Fold::Peak => each.reduce(f64::max).map(Estimate::point),
        Fold::Mean => stats::mean(each).map(Estimate::point),
    }
}

pub fn figures(samples: &[&Metrics]) -> Figures {
    let figure = |&metric: &Metric| {
        Some((metric, fold(metric, &samples.iter().filter_map(|sample| sample.get(metric)).collect::<Vec<_>>())?))
    };
    Metric::ALL.iter().filter_map(figure).collect()
}

/// The medians of two arms in each stretch of `step` repeats that both have.
pub fn pairs(run: &Run, metric: Metric, arms: [&str; 2], step: usize) -> Vec<(f64, f64)> {
    let [ours, theirs] = arms.map(|arm| {
        let mut stretches = BTreeMap::<_, Vec<_>>::new();
        for sample in run.samples_of(arm) {
            stretches.entry(sample.repeat / step.max(1)).or_default().extend(sample.metrics.get(metric));
        }
        stretches
    });
    let median = |values: &Vec<f64>| stats::median(values.iter().copied());
    ours.iter().filter_map(|(stretch, values)| median(values).zip(median(theirs.get(stretch)?))).collect()
}

/// One run of an experiment, as figures.
pub struct Measured<'a> {
    pub experiment: &'a Experiment,
    pub run: &'a Run,
    pub qualities: Qualities<'a>,
}

impl<'a> Measured<'a> {
    pub fn new(experiment: &'a Experiment, run: &'a Run) -> Self {
        Self { experiment, run, qualities: Qualities::new(experiment, run) }
    }

    /// The figures of an arm that come from no sample.
    pub fn unsampled(&self, arm: &Arm) -> Figures {
        let mut figures = self.qualities.overall(arm);
        let size = self.run.provenance.models.get(&arm.model).map(|model| Estimate::point(model.bytes as f64 / MIB));
        figures.extend(size.map(|size| (Metric::ModelSize, size)));
        let counts = self.run.profiles.get(&arm.name).into_iter().flat_map(|profile| profile.counts.iter());
        figures.extend(counts.map(|(metric, count)| (metric, Estimate::point(count))));
        figures.extend(tasks::overall(self.experiment, self.run, arm).map(|share| (Metric::TaskAccuracy, share)));
        figures
    }

    /// A value from each sample, or else the arm's only one.
    pub fn values(&self, arm: &str, metric: Metric) -> Vec<f64> {
        if metric.is_sampled() {
            return self.run.values(arm, metric);
        }
        Vec::from_iter(self.experiment.arm(arm).and_then(|arm| Some(self.unsampled(arm).get(&metric)?.value)))
    }

    pub fn ratio(&self, metric: Metric, arms: [&str; 2]) -> Option<Estimate> {
        if metric.fold() == Fold::Timed {
            return stats::paired_ratio(&pairs(self.run, metric, arms, 1), LEVEL);
        }
        let [a, b] = arms.map(|arm| fold(metric, &self.values(arm, metric)));
        quotient(a?.value, b?.value)
    }
}
