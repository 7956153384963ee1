//! Every statistic and verdict, as a pure function of an experiment and its evidence.

use crate::error::Stop;
use crate::evidence::Run;
use crate::experiment::{Arm, Bound, Experiment, Program};
use crate::metric::{Better, Fold, Metric, Metrics};
use crate::oracle::{self, Kind, Outcome};
use crate::report::format::number;
use crate::stats::{self, Estimate};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The confidence of every interval but a gate's.
pub const LEVEL: f64 = 0.95;

/// The metrics that are shown as a share of the baseline's.
pub const RELATIVE: [Metric; 7] =
    [Metric::Decode, Metric::Prefill, Metric::Ttft, Metric::Total, Metric::Kv, Metric::VramPeak, Metric::RssPeak];

pub type Figures = BTreeMap<Metric, Estimate>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    /// What makes the run fail. If there is nothing, it passes.
    pub failures: Vec<String>,
    pub results: Vec<ArmResult>,
    pub checks: Vec<CheckResult>,
    pub bounds: Vec<BoundResult>,
    pub comparisons: Vec<Comparison>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArmResult {
    pub arm: String,
    pub stop: Option<Stop>,
    pub oracle: Outcome,
    pub samples: usize,
    pub figures: Figures,
    pub of_baseline: Figures,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<Figures>,
}

impl ArmResult {
    pub fn status(&self) -> &'static str {
        match self.stop {
            None => "ok",
            Some(Stop::Refused(_)) => "refused",
            Some(Stop::Failed(_)) => "failed",
        }
    }
}

/// One oracle's verdict on arms that load alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckResult {
    pub oracle: Kind,
    pub arms: Vec<String>,
    pub against: Option<String>,
    pub outcome: Outcome,
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoundResult {
    pub metric: Metric,
    pub arm: String,
    pub outcome: Outcome,
    pub detail: String,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Improved,
    #[serde(rename = "no change")]
    Unchanged,
    Regressed,
    Inconclusive,
}

impl Change {
    /// A change must be both certain and larger than the tolerance. No change must be certain to be within it.
    pub fn of(metric: Metric, ratio: Option<Estimate>, level: f64, tolerance: f64) -> Self {
        let Some(Estimate { value, interval }) = ratio else { return Self::Inconclusive };
        let (low, high) = match interval {
            _ if !metric.is_noisy() => (value, value),
            Some(interval) if interval.confidence >= level => (interval.low, interval.high),
            _ => return Self::Inconclusive,
        };
        match (value > 1.0, metric.better()) {
            _ if low >= 1.0 - tolerance && high <= 1.0 + tolerance => Self::Unchanged,
            _ if (low..=high).contains(&1.0) || (value - 1.0).abs() <= tolerance => Self::Inconclusive,
            (true, Better::Higher) | (false, Better::Lower) => Self::Improved,
            _ => Self::Regressed,
        }
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(["improved", "no change", "regressed", "inconclusive"][*self as usize])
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
            (Some(head), Some(0.0)) if head > 0.0 => {
                Change::of(metric, Some(Estimate::point(f64::MAX / 2.0)), level, tolerance)
            }
            _ => Change::of(metric, ratio, level, tolerance),
        };
        let [arm, against] = names.map(str::to_owned);
        Self { metric, arm, against, base, head, ratio, samples: values[0].len(), tolerance, change }
    }
}

fn quotient(a: f64, b: f64) -> Option<Estimate> {
    Some(if a == b { 1.0 } else { a / b }).filter(|ratio| ratio.is_finite()).map(Estimate::point)
}

fn fold(metric: Metric, values: &[f64]) -> Option<Estimate> {
    let each = values.iter().copied();
    match metric.fold() {
        Fold::Timed => stats::median_estimate(values, LEVEL),
        Fold::Counted => stats::median(each).map(Estimate::point),
        Fold::Peak => each.reduce(f64::max).map(Estimate::point),
        Fold::Mean => stats::mean(each).map(Estimate::point),
    }
}

fn figures(samples: &[&Metrics]) -> Figures {
    let figure = |&metric: &Metric| {
        Some((metric, fold(metric, &samples.iter().filter_map(|sample| sample.get(metric)).collect::<Vec<_>>())?))
    };
    Metric::ALL.iter().filter_map(figure).collect()
}

/// The medians of two arms in each stretch of `step` repeats that both have.
fn pairs(run: &Run, metric: Metric, arms: [&str; 2], step: usize) -> Vec<(f64, f64)> {
    let median = |arm, stretch| {
        let samples = run.samples_of(arm).filter(|sample| sample.repeat / step.max(1) == stretch);
        stats::median(samples.filter_map(|sample| sample.metrics.get(metric)))
    };
    let stretches: std::collections::BTreeSet<_> =
        run.samples_of(arms[0]).map(|sample| sample.repeat / step.max(1)).collect();
    stretches.into_iter().filter_map(|stretch| median(arms[0], stretch).zip(median(arms[1], stretch))).collect()
}

fn ratio(run: &Run, metric: Metric, arms: [&str; 2]) -> Option<Estimate> {
    if metric.fold() == Fold::Timed {
        return stats::paired_ratio(&pairs(run, metric, arms, 1), LEVEL);
    }
    let [a, b] = arms.map(|arm| fold(metric, &run.values(arm, metric)));
    quotient(a?.value, b?.value)
}

fn arm_result(run: &Run, arm: &Arm, checks: &[CheckResult]) -> ArmResult {
    let samples: Vec<_> = run.samples_of(&arm.name).collect();
    let turn = |turn| figures(&samples.iter().filter_map(|sample| sample.turns.get(turn)).collect::<Vec<_>>());
    let of_baseline = |metric| Some((metric, ratio(run, metric, [&arm.name, arm.baseline.as_ref()?])?));
    let outcomes = checks.iter().filter(|check| check.arms.contains(&arm.name)).map(|check| check.outcome);
    ArmResult {
        arm: arm.name.clone(),
        stop: run.stops.get(&arm.name).cloned(),
        oracle: outcomes.max().unwrap_or(Outcome::NoReference),
        samples: samples.len(),
        figures: figures(&samples.iter().map(|sample| &sample.metrics).collect::<Vec<_>>()),
        of_baseline: RELATIVE.into_iter().filter_map(of_baseline).collect(),
        turns: (0..samples.iter().map(|sample| sample.turns.len()).max().unwrap_or(0)).map(turn).collect(),
    }
}

fn checks(experiment: &Experiment, run: &Run) -> Vec<CheckResult> {
    let mut results: Vec<((usize, usize), CheckResult)> = Vec::new();
    for check in experiment.checks.iter().filter(|check| run.covers(&check.arm)) {
        let (Some(arm), Some(oracle)) = (experiment.arm(&check.arm), experiment.oracles.get(check.oracle)) else {
            continue;
        };
        let (key, (outcome, detail)) = ((check.oracle, arm.setup), oracle::judge(experiment, run, check));
        match results.iter_mut().find(|(known, result)| *known == key && result.detail == detail) {
            Some((_, result)) => result.arms.push(arm.name.clone()),
            None => {
                let (arms, against) = (vec![arm.name.clone()], check.against.arm().cloned());
                results.push((key, CheckResult { oracle: oracle.kind, arms, against, outcome, detail }));
            }
        }
    }
    results.into_iter().map(|(_, result)| result).collect()
}

fn bound(run: &Run, Bound { metric, arm, against, limits }: &Bound) -> BoundResult {
    let within = |value: Option<Estimate>, least: Option<f64>, most: Option<f64>, of: String| {
        let limits = [("at least", least), ("at most", most)];
        let limits: Vec<_> =
            limits.iter().filter_map(|(words, limit)| Some(format!("{words} {}", (*limit)?))).collect();
        let value = value.map(|estimate| estimate.value);
        let holds = value.is_some_and(|x| least.is_none_or(|least| x >= least) && most.is_none_or(|most| x <= most));
        let shown = value.map_or("not measured".to_owned(), |value| number(value) + &of);
        (!limits.is_empty()).then(|| (Outcome::of(holds), format!("{shown}, must be {}", limits.join(" and "))))
    };
    let absolute = within(fold(*metric, &run.values(arm, *metric)), limits.min, limits.max, String::new());
    let relative = match against {
        Some(other) => {
            within(ratio(run, *metric, [arm, other]), limits.min_ratio, limits.max_ratio, format!(" of `{other}`"))
        }
        None => limits.is_relative().then(|| (Outcome::NoReference, "there is no arm to compare it with".to_owned())),
    };
    let (outcomes, details): (Vec<_>, Vec<_>) = absolute.into_iter().chain(relative).unzip();
    let outcome = outcomes.into_iter().max().unwrap_or(Outcome::NoReference);
    BoundResult { metric: *metric, arm: arm.clone(), outcome, detail: details.join("; ") }
}

/// Head against base. The samples of one load share its luck, so a round is one pair.
pub fn comparisons(experiment: &Experiment, run: &Run) -> Vec<Comparison> {
    let heads: Vec<_> = experiment.arms.iter().filter(|arm| arm.base.is_some() && run.covers(&arm.name)).collect();
    // The gate looks again after every round, at every comparison, and each look is a chance of a false alarm.
    let looks = heads.len() * experiment.tolerances.keys().filter(|metric| metric.is_noisy()).count();
    let level = 1.0 - 0.02 / looks.max(2) as f64;
    let mut comparisons = Vec::new();
    for arm in heads.iter().filter(|arm| !run.stops.contains_key(&arm.name)) {
        let Some(against) = opponent(run, arm) else { continue };
        for (&metric, &tolerance) in &experiment.tolerances {
            let names = [arm.name.as_str(), against];
            let ratio = stats::paired_ratio(&pairs(run, metric, names, experiment.schedule.samples_per_load), level);
            let [head, base] = names.map(|name| run.values(name, metric));
            if !head.is_empty() || !base.is_empty() {
                comparisons.push(Comparison::new(metric, names, [&head, &base], ratio, level, tolerance));
            }
        }
    }
    comparisons
}

/// The same arm on the base or, if the base refuses its options, the head's own baseline.
fn opponent<'a>(run: &Run, arm: &'a Arm) -> Option<&'a str> {
    let base = arm.base.as_ref()?;
    let opponent = if let Some(Stop::Refused(_)) = run.stops.get(base) { arm.baseline.as_ref()? } else { base };
    (!run.stops.contains_key(opponent)).then_some(opponent)
}

pub fn assess(experiment: &Experiment, runs: &[Run]) -> Assessment {
    let mut assessment = Assessment::default();
    for run in runs {
        assessment.checks.extend(checks(experiment, run));
        assessment
            .bounds
            .extend(experiment.bounds.iter().filter(|rule| run.covers(&rule.arm)).map(|rule| bound(run, rule)));
        assessment.comparisons.extend(comparisons(experiment, run));
    }
    for arm in &experiment.arms {
        let Some(run) = runs.iter().find(|run| run.covers(&arm.name)) else { continue };
        let base_runs = arm.base.as_ref().is_some_and(|base| !run.stops.contains_key(base));
        match run.stops.get(&arm.name) {
            Some(Stop::Failed(why)) => assessment.failures.push(format!("`{}` failed: {why}", arm.name)),
            Some(Stop::Refused(why)) if base_runs => {
                assessment.failures.push(format!("`{}` is refused, though the base runs it: {why}", arm.name));
            }
            None if arm.base.is_some() && opponent(run, arm).is_none() => {
                assessment
                    .failures
                    .push(format!("`{}` has neither a base nor a baseline to be judged against", arm.name));
            }
            _ => {}
        }
        assessment.results.push(arm_result(run, arm, &assessment.checks));
    }
    let is_ours = |result: &&ArmResult| experiment.arm(&result.arm).is_some_and(|arm| arm.program == Program::Head);
    let mut ours = assessment.results.iter().filter(is_ours).peekable();
    if ours.peek().is_some() && ours.all(|result| result.status() == "refused") {
        assessment.failures.push("every arm was refused".to_owned());
    }
    let failures = verdict_failures(&assessment.checks, &assessment.bounds, &assessment.comparisons);
    assessment.failures.extend(failures);
    assessment
}

pub fn verdict_failures(checks: &[CheckResult], bounds: &[BoundResult], comparisons: &[Comparison]) -> Vec<String> {
    let checks = checks.iter().filter(|check| check.outcome == Outcome::Fail);
    let bounds = bounds.iter().filter(|bound| bound.outcome == Outcome::Fail);
    let regressions = comparisons.iter().filter(|comparison| comparison.change == Change::Regressed);
    (checks.map(|check| format!("`{}` fails the {} oracle", check.arms.join("`, `"), check.oracle)))
        .chain(
            bounds.map(|bound| format!("`{}` fails the gate on {}: {}", bound.arm, bound.metric.name(), bound.detail)),
        )
        .chain(regressions.map(|comparison| format!("`{}` regressed in {}", comparison.arm, comparison.metric.name())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::Sample;
    use strata_gguf::Rng;

    /// The gate's rounds, on a machine that drifts, has 5% of noise, and halves one sample in ten.
    fn gate(speed: f64, seed: u64) -> Change {
        let names = ["base", "head"].map(str::to_owned);
        let head = Arm { name: names[1].clone(), base: Some(names[0].clone()), ..Arm::default() };
        let experiment =
            Experiment { arms: vec![head], tolerances: [(Metric::Decode, 0.05)].into(), ..Experiment::default() };
        let (mut run, mut rng, mut drift) = (Run::default(), Rng::new(seed), 100.0);
        run.provenance.arms = names.to_vec();
        let verdicts = (0..40).map(|repeat| {
            drift *= 1.0 + 0.05 * f64::from(rng.normal());
            for (arm, speed) in names.iter().zip([1.0, speed]) {
                let luck = (1.0 + 0.05 * f64::from(rng.normal())) * if rng.below(10) == 0 { 0.5 } else { 1.0 };
                let mut sample = Sample { arm: arm.clone(), repeat, ..Sample::default() };
                sample.metrics.set(Metric::Decode, drift * speed * luck);
                run.samples.push(sample);
            }
            comparisons(&experiment, &run)[0].change
        });
        { verdicts }.find(|&change| change != Change::Inconclusive).unwrap_or(Change::Inconclusive)
    }

    #[test]
    fn the_gate_tells_a_slowdown_from_noise() {
        let count = |speed, change| (0..100).filter(|&seed| gate(speed, seed) == change).count();
        assert!(count(1.0, Change::Regressed) + count(1.0, Change::Improved) <= 5);
        assert!(count(0.8, Change::Regressed) >= 95);
        assert!(count(1.25, Change::Improved) >= 95);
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
