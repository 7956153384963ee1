//! What a run shows, and what it leaves open. Nothing unchecked is called a pass.

use super::{Assessment, Change};
use crate::evidence::Run;
use crate::experiment::{Experiment, Program};
use crate::metric::Metric;
use crate::oracle::Outcome;
use crate::stats;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

/// A machine is noisy when other programs keep this share of its cores busy, and at least this many.
const NOISY_SHARE: f64 = 0.1;
const NOISY_CORES: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ruling {
    Pass,
    Fail,
    /// Nothing failed, but no oracle judged an answer, or a comparison with the base is inconclusive.
    #[default]
    #[serde(rename = "not checked")]
    NotChecked,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verdict {
    pub outcome: Ruling,
    /// The worst of the comparisons with the base.
    pub change: Option<Change>,
    /// The number of our arms whose answers an oracle judged.
    pub checked: usize,
    /// Those that ran and that none judged.
    pub unchecked: Vec<String>,
    pub refused: Vec<String>,
    /// The bounds on metrics that hold, and those that had no arm to compare with.
    pub held_bounds: usize,
    pub unjudged_bounds: usize,
    pub noise: Option<Noise>,
    pub base_is_the_same_binary: bool,
}

/// The cores that other programs kept busy during the arm that suffered most, and those of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Noise {
    pub busy_cores: f64,
    pub cores: usize,
}

impl Verdict {
    /// `runs` are all whose timings the assessment rests on.
    pub fn new(experiment: &Experiment, runs: &[&Run], assessment: &Assessment) -> Self {
        let judged = assessment.checks.iter().filter(|check| check.outcome != Outcome::NoReference);
        let judged: HashSet<_> = judged.flat_map(|check| &check.arms).collect();
        let bounds = |outcome| assessment.bounds.iter().filter(|bound| bound.outcome == outcome).count();
        let mut verdict = Self {
            change: assessment.worst_change(),
            held_bounds: bounds(Outcome::Pass),
            unjudged_bounds: bounds(Outcome::NoReference),
            noise: runs.iter().filter_map(|run| noise(run)).max_by(|a, b| a.busy_cores.total_cmp(&b.busy_cores)),
            base_is_the_same_binary: runs.first().is_some_and(|run| has_one_binary(run)),
            ..Self::default()
        };
        let is_ours = |arm: &str| experiment.arm(arm).is_some_and(|arm| arm.program == Program::Head);
        for result in assessment.results.iter().filter(|result| is_ours(&result.arm)) {
            if result.is_refused() {
                verdict.refused.push(result.arm.clone());
            } else if judged.contains(&result.arm) {
                verdict.checked += 1;
            } else {
                verdict.unchecked.push(result.arm.clone());
            }
        }
        if !assessment.failures.is_empty() {
            verdict.outcome = Ruling::Fail;
        } else if verdict.checked > 0 && verdict.change != Some(Change::Inconclusive) {
            verdict.outcome = Ruling::Pass;
        }
        verdict
    }
}

fn noise(run: &Run) -> Option<Noise> {
    let loads = run.provenance.arms.iter().filter_map(|arm| stats::mean(run.values(arm, Metric::OtherLoad)));
    let (busy_cores, cores) = (stats::tidy(loads.reduce(f64::max)?), run.provenance.machine.cores);
    (busy_cores >= NOISY_CORES.max(NOISY_SHARE * cores as f64)).then_some(Noise { busy_cores, cores })
}

fn has_one_binary(run: &Run) -> bool {
    let hash = |name: &str| run.provenance.programs.get(name)?.sha256.as_ref();
    hash("base").is_some() && hash("base") == hash("head")
}
