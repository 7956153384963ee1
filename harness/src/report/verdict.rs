//! The verdict in words, which every report starts with.

use super::document::Block;
use crate::assess::{Assessment, Noise, Ruling, Verdict};
use crate::format::count;

/// The most arms that the line names. The table of results has them all.
const MOST_NAMED: usize = 24;

/// One line: the outcome, and all that a reader must know beside it.
pub fn line(verdict: &Verdict) -> String {
    let outcome = match verdict.outcome {
        Ruling::Pass => "pass",
        Ruling::Fail => "FAIL",
        Ruling::NotChecked => "not checked",
    };
    format!("Verdict: {outcome}. {}", remarks(verdict)).trim_end().to_owned()
}

pub fn remarks(verdict: &Verdict) -> String {
    let Verdict { change, checked, unchecked, refused, held_bounds, unjudged_bounds, .. } = verdict;
    let coverage = match (*checked, unchecked.len()) {
        (0, 0) => None,
        (0, _) => Some("No oracle judged any answer.".to_owned()),
        (_, 0) => Some(format!("Oracles judged the answers of every arm that ran ({checked}).")),
        (_, others) => Some(format!("Oracles judged the answers of {checked} of {} arms.", checked + others)),
    };
    let remarks = [
        change.map(|change| format!("Against the base: {change}.")),
        verdict.base_is_the_same_binary.then(|| "The base is the same binary as the head.".to_owned()),
        coverage,
        named("Without a check", unchecked),
        named("Refused", refused),
        (*held_bounds > 0).then(|| format!("{} held.", count(*held_bounds, "bound"))),
        (*unjudged_bounds > 0).then(|| format!("{} had no arm to compare with.", count(*unjudged_bounds, "bound"))),
        verdict.noise.map(noise),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn named(what: &str, arms: &[String]) -> Option<String> {
    let names: Vec<_> = arms.iter().take(MOST_NAMED).map(|arm| format!("`{arm}`")).collect();
    let more = if arms.len() > MOST_NAMED { format!(" and {} more", arms.len() - MOST_NAMED) } else { String::new() };
    (!arms.is_empty()).then(|| format!("{what}: {}{more}.", names.join(", ")))
}

fn noise(Noise { busy_cores, cores }: Noise) -> String {
    // A container sees the load of cores that it cannot use itself.
    let used = if busy_cores > cores as f64 {
        format!("{busy_cores:.1} cores, and the run had {cores}")
    } else {
        format!("{:.0}% of the cores", 100.0 * busy_cores / cores as f64)
    };
    format!("The machine was noisy: other programs used up to {used}.")
}

/// The line, and what failed.
pub fn blocks(assessment: &Assessment) -> [Block; 2] {
    [Block::Text(line(&assessment.verdict)), Block::List(assessment.failures.clone())]
}
