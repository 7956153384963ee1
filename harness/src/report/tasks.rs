//! The sections of task oracles: accuracies, and the answers that flipped.

use super::Report;
use super::document::Block;
use super::sections::section;
use crate::format::{change, estimate, percent};
use std::collections::HashSet;

/// The most flips that are listed for an arm and a task. `answers.csv` has them all.
const MOST_LISTED: usize = 10;

pub fn blocks(report: &Report) -> Vec<Block> {
    let (experiment, mut shown) = (&report.experiment, HashSet::new());
    let (mut accuracies, mut flips) = (Vec::new(), Vec::new());
    for result in &report.assessment.tasks {
        // Arms that differ only in their workload have the same answers.
        let is_new = shown.insert((result.oracle, experiment.arm(&result.arm).map(|arm| arm.setup)));
        let found = experiment.oracles.get(result.oracle).zip(report.run_of(&result.arm));
        let Some((oracle, run)) = found.filter(|_| is_new) else { continue };
        let names = || vec![result.arm.clone(), oracle.task_name().to_owned()];
        let mut row = [names(), vec![result.questions.to_string(), estimate(&result.accuracy, percent)]].concat();
        if let Some((against, rise)) = result.against.clone().zip(result.rise) {
            let rise = estimate(&rise, |rise| change(1.0 + rise));
            row.extend([against, rise, result.lost.to_string(), result.gained.to_string()]);
        }
        accuracies.push(row);
        let pairs = result.answers(experiment, run).into_iter().filter_map(|(ours, theirs)| Some((ours, theirs?)));
        flips.extend(pairs.filter(|(ours, theirs)| ours.right != theirs.right).take(MOST_LISTED).map(
            |(ours, theirs)| {
                let [id, was, is] = [&ours.id, &theirs.given, &ours.given].map(|text| format!("{text:.60}"));
                [names(), vec![id, was, is, if ours.right { "gained" } else { "lost" }.to_owned()]].concat()
            },
        ));
    }
    let names = ["arm", "task", "questions", "accuracy", "against", "difference", "lost", "gained"];
    let mut blocks = section("Tasks", &names, &[], accuracies.into_iter());
    let names = ["arm", "task", "question", "the other's answer", "its answer", "flip"];
    blocks.extend(section("Answers that flipped", &names, &[], flips.into_iter()));
    if report.assessment.tasks.iter().any(|result| result.lost + result.gained > MOST_LISTED) {
        blocks.push(Block::Note(format!("Those are the first {MOST_LISTED} of each arm. {} has all.", super::ANSWERS)));
    }
    blocks
}
