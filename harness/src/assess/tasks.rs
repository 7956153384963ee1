//! Turns the answers that task oracles kept into accuracies, and compares arms question by question.

use crate::evidence::{Answer, Finding, Run};
use crate::experiment::{Arm, Experiment};
use crate::oracle::task::{accuracy, flips};
use crate::stats::{Estimate, shares};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// One arm on one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskResult {
    pub arm: String,
    /// The oracle's place in the experiment.
    pub oracle: usize,
    pub questions: usize,
    pub accuracy: Estimate,
    pub against: Option<String>,
    /// Its accuracy less that arm's.
    pub rise: Option<Estimate>,
    /// The questions that only the other arm has right, and those that only this one has.
    pub lost: usize,
    pub gained: usize,
}

fn answers<'a>(experiment: &Experiment, run: &'a Run, oracle: usize, arm: &str) -> Option<&'a [Answer]> {
    match run.finding(oracle, experiment.arm(arm)?.setup)? {
        Finding::Answers(answers) if !answers.is_empty() => Some(answers),
        _ => None,
    }
}

impl TaskResult {
    /// Each answer, with the other arm's.
    pub fn answers<'a>(&self, experiment: &Experiment, run: &'a Run) -> Vec<(&'a Answer, Option<&'a Answer>)> {
        let of = |arm: &str| answers(experiment, run, self.oracle, arm).unwrap_or_default();
        let theirs = self.against.as_deref().map(of).unwrap_or_default();
        of(&self.arm).iter().enumerate().map(|(at, ours)| (ours, theirs.get(at))).collect()
    }
}

/// A result for each oracle that has the arm's answers, whether it judges the arm or compares another with it.
pub fn results(experiment: &Experiment, run: &Run, arm: &Arm) -> Vec<TaskResult> {
    let result = |oracle: usize| {
        let ours = answers(experiment, run, oracle, &arm.name)?;
        let check = experiment.checks.with(&arm.name).find(|check| check.oracle == oracle);
        let other = check.and_then(|check| check.against.arm());
        let theirs = other.and_then(|other| answers(experiment, run, oracle, other));
        let [lost, gained] = theirs.map(|theirs| flips(ours, theirs)).unwrap_or_default();
        Some(TaskResult {
            arm: arm.name.clone(),
            oracle,
            questions: ours.len(),
            accuracy: accuracy(ours),
            against: theirs.and(other.cloned()),
            rise: theirs.map(|_| shares::paired_rise(gained, lost, ours.len())),
            lost,
            gained,
        })
    };
    (0..experiment.oracles.len()).filter_map(result).collect()
}

/// The accuracy over all of an arm's tasks. Of oracles with the same task, the one with most questions counts.
pub fn overall(experiment: &Experiment, run: &Run, arm: &Arm) -> Option<Estimate> {
    let mut tasks = BTreeMap::<_, &[Answer]>::new();
    for (number, oracle) in experiment.oracles.iter().enumerate() {
        if let Some(answers) = answers(experiment, run, number, &arm.name) {
            let longest = tasks.entry((&oracle.file, oracle.seed)).or_default();
            *longest = if answers.len() > longest.len() { answers } else { longest };
        }
    }
    (!tasks.is_empty()).then(|| accuracy(&tasks.into_values().collect::<Vec<_>>().concat()))
}
