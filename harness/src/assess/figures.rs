//! Turns samples into figures, and pairs of arms into ratios.

use crate::evidence::Run;
use crate::metric::{Fold, Metric, Metrics};
use crate::stats::{self, Estimate};
use std::collections::{BTreeMap, BTreeSet};

/// The confidence of every interval but a gate's.
pub const LEVEL: f64 = 0.95;

pub type Figures = BTreeMap<Metric, Estimate>;

pub fn quotient(a: f64, b: f64) -> Option<Estimate> {
    Some(if a == b { 1.0 } else { a / b }).filter(|ratio| ratio.is_finite()).map(Estimate::point)
}

pub fn fold(metric: Metric, values: &[f64]) -> Option<Estimate> {
    let each = values.iter().copied();
    match metric.fold() {
        Fold::Timed => stats::median_estimate(values, LEVEL),
        Fold::Counted => stats::median(each).map(Estimate::point),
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
    let median = |arm, stretch| {
        let samples = run.samples_of(arm).filter(|sample| sample.repeat / step.max(1) == stretch);
        stats::median(samples.filter_map(|sample| sample.metrics.get(metric)))
    };
    let stretches: BTreeSet<_> = run.samples_of(arms[0]).map(|sample| sample.repeat / step.max(1)).collect();
    stretches.into_iter().filter_map(|stretch| median(arms[0], stretch).zip(median(arms[1], stretch))).collect()
}

pub fn ratio(run: &Run, metric: Metric, arms: [&str; 2]) -> Option<Estimate> {
    if metric.fold() == Fold::Timed {
        return stats::paired_ratio(&pairs(run, metric, arms, 1), LEVEL);
    }
    let [a, b] = arms.map(|arm| fold(metric, &run.values(arm, metric)));
    quotient(a?.value, b?.value)
}
