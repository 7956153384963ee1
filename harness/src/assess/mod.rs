//! Every statistic and verdict, as a pure function of an experiment and its evidence.

mod bounds;
mod change;
mod earlier;
mod figures;
mod quality;
mod tasks;
mod verdict;

pub use change::{Change, Comparison, comparisons, unsettled};
pub use earlier::Earlier;
pub use figures::LEVEL;
pub use quality::TextResult;
pub use tasks::TaskResult;
pub use verdict::{Noise, Ruling, Verdict};

use crate::error::Stop;
use crate::evidence::{Finding, Run};
use crate::experiment::{Against, Arm, Experiment, Kind, Program};
use crate::metric::{Figures, Metric};
use crate::oracle::{self, Outcome};
use bounds::BoundResult;
use figures::{Measured, figures};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// The metrics that are shown as a share of the baseline's.
pub const RELATIVE: [Metric; 7] =
    [Metric::Decode, Metric::Prefill, Metric::Ttft, Metric::Total, Metric::Kv, Metric::VramPeak, Metric::RssPeak];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    #[serde(default)]
    pub verdict: Verdict,
    /// What makes the run fail.
    pub failures: Vec<String>,
    pub results: Vec<ArmResult>,
    pub checks: Vec<CheckResult>,
    pub bounds: Vec<BoundResult>,
    pub comparisons: Vec<Comparison>,
    #[serde(default)]
    pub quality: Vec<TextResult>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskResult>,
}

impl Assessment {
    /// Whether there are arms, and none was taken up by its program.
    pub fn all_refused(&self) -> bool {
        !self.results.is_empty() && self.results.iter().all(ArmResult::is_refused)
    }

    /// Adds a failure for each failed oracle, broken bound and regression.
    fn count_failed_verdicts(&mut self) {
        for check in self.checks.iter().filter(|check| check.outcome == Outcome::Fail) {
            self.failures.push(format!("`{}` fails the {} oracle", check.arms.join("`, `"), check.oracle));
        }
        for bound in self.bounds.iter().filter(|bound| bound.outcome == Outcome::Fail) {
            self.failures.push(format!("`{}` fails the gate on {}: {}", bound.arm, bound.metric.name(), bound.detail));
        }
        for comparison in self.comparisons.iter().filter(|comparison| comparison.change == Change::Regressed) {
            self.failures.push(format!("`{}` regressed in {}", comparison.arm, comparison.metric.name()));
        }
    }

    pub fn has(&self, change: Change) -> bool {
        self.comparisons.iter().any(|comparison| comparison.change == change)
    }

    pub fn worst_change(&self) -> Option<Change> {
        let worst_first = [Change::Regressed, Change::Inconclusive, Change::Improved, Change::Unchanged];
        worst_first.into_iter().find(|&change| self.has(change))
    }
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
    /// Why the arm was refused, in a sentence that names it.
    pub fn refusal(&self) -> Option<String> {
        let why = self.stop.as_ref().filter(|_| self.is_refused())?;
        Some(format!("`{}` was refused: {why}", self.arm))
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.stop, Some(Stop::Refused(_)))
    }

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

/// `earlier` is the run that `compare` judges these against.
pub fn assess(experiment: &Experiment, runs: &[Run], earlier: Option<&Earlier>) -> Assessment {
    let mut assessment = Assessment::default();
    let shards: Vec<_> = runs.iter().map(|run| Measured::new(experiment, run)).collect();
    for shard @ Measured { run, .. } in &shards {
        let covered = experiment.bounds.iter().filter(|bound| run.covers(&bound.arm));
        assessment.checks.extend(checks(experiment, run));
        assessment.bounds.extend(covered.map(|bound| bounds::judge(shard, bound)));
        assessment.comparisons.extend(comparisons(experiment, run));
    }
    let mut outcomes = HashMap::new();
    for (arm, check) in assessment.checks.iter().flat_map(|check| check.arms.iter().map(move |arm| (arm, check))) {
        let worst = outcomes.entry(arm).or_insert(check.outcome);
        *worst = check.outcome.max(*worst);
    }
    for arm in &experiment.arms {
        let Some(shard) = shards.iter().find(|shard| shard.run.covers(&arm.name)) else { continue };
        assessment.failures.extend(arm_failure(shard.run, arm));
        assessment.results.push(arm_result(shard, arm, *outcomes.get(&arm.name).unwrap_or(&Outcome::NoReference)));
        assessment.quality.extend(shard.qualities.by_text(arm));
        assessment.tasks.extend(tasks::results(experiment, shard.run, arm));
    }
    let is_ours = |result: &&ArmResult| experiment.arm(&result.arm).is_some_and(|arm| arm.program == Program::Head);
    let mut ours = assessment.results.iter().filter(is_ours).peekable();
    if ours.peek().is_some() && ours.all(ArmResult::is_refused) {
        assessment.failures.push("every arm was refused".to_owned());
    }
    assessment.count_failed_verdicts();
    if let Some(earlier) = earlier {
        let added = earlier::judge(experiment, &shards, earlier);
        assessment.failures.extend(added.failures);
        assessment.checks.extend(added.checks);
        assessment.comparisons = added.comparisons;
    }
    let timed: Vec<_> = runs.iter().chain(earlier.into_iter().flat_map(|earlier| &earlier.runs)).collect();
    assessment.verdict = Verdict::new(experiment, &timed, &assessment);
    assessment
}

/// Why the way in which an arm ended fails the run, if it does.
fn arm_failure(run: &Run, arm: &Arm) -> Option<String> {
    let base_runs = arm.base.as_ref().is_some_and(|base| !run.stops.contains_key(base));
    let problem = match run.stops.get(&arm.name) {
        Some(Stop::Failed(why)) => format!("failed: {why}"),
        Some(Stop::Refused(why)) if base_runs => format!("is refused, though the base runs it: {why}"),
        None if arm.base.is_some() && change::opponent(run, arm).is_none() => {
            "has neither a base nor a baseline to be judged against".to_owned()
        }
        _ => return None,
    };
    Some(format!("`{}` {problem}", arm.name))
}

fn arm_result(shard: &Measured, arm: &Arm, oracle: Outcome) -> ArmResult {
    let run = shard.run;
    let samples: Vec<_> = run.samples_of(&arm.name).collect();
    let turn = |turn| figures(&samples.iter().filter_map(|sample| sample.turns.get(turn)).collect::<Vec<_>>());
    let of_baseline = |metric| Some((metric, shard.ratio(metric, [&arm.name, arm.baseline.as_ref()?])?));
    let mut all = figures(&samples.iter().map(|sample| &sample.metrics).collect::<Vec<_>>());
    all.extend(shard.unsampled(arm));
    ArmResult {
        arm: arm.name.clone(),
        stop: run.stops.get(&arm.name).cloned(),
        oracle,
        samples: samples.len(),
        figures: all,
        of_baseline: RELATIVE.into_iter().filter_map(of_baseline).collect(),
        turns: (0..samples.iter().map(|sample| sample.turns.len()).max().unwrap_or(0)).map(turn).collect(),
    }
}

fn checks(experiment: &Experiment, run: &Run) -> Vec<CheckResult> {
    let (mut results, mut places) = (Vec::new(), HashMap::new());
    for check in experiment.checks.iter().filter(|check| run.covers(&check.arm)) {
        let (Some(arm), Some(oracle)) = (experiment.arm(&check.arm), experiment.oracles.get(check.oracle)) else {
            continue;
        };
        let (outcome, detail) = oracle::judge(experiment, run, check);
        // An oracle without a bound passes nothing. It has a row only to say why it could not measure.
        let stands_alone = check.against == Against::Absent && !check.required;
        let has_measured =
            matches!(run.finding(check.oracle, arm.setup), Some(Finding::Quality(_) | Finding::Answers(_)));
        let has_no_bound =
            oracle.only_measures() || stands_alone && oracle.kind == Kind::Task && oracle.min_accuracy.is_none();
        if has_no_bound && (outcome == Outcome::Pass || stands_alone && has_measured) {
            continue;
        }
        let at = *places.entry((check.oracle, arm.setup, detail.clone())).or_insert(results.len());
        if at == results.len() {
            let against = check.against.arm().cloned();
            results.push(CheckResult { oracle: oracle.kind, arms: Vec::new(), against, outcome, detail });
        }
        results[at].arms.push(arm.name.clone());
    }
    results
}
