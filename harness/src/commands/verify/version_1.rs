//! Verifies a report of version 1 with today's renderer.
//!
//! That version had no figures of quality or of a model's size. Its verdict was a pass whenever nothing failed, and did
//! not come first. It wrote very small and large numbers with an exponent, and shares of the bandwidth above 100%.
//! A check's detail or a bar's label may have grown at its end since, and with it the plot's scale. All else is the
//! same, to the letter.

use crate::assess::{Assessment, Change, Ruling, Verdict};
use crate::format::{number, percent};
use crate::report::document::{self, Block};
use crate::report::{self, Report, sections};

/// Takes from a fresh assessment what version 1 lacked, and gives it the stored wording wherever that agrees.
pub fn restrict(fresh: &mut Assessment, stored: &Assessment) {
    fresh.verdict = Verdict::default();
    fresh.quality.clear();
    for result in &mut fresh.results {
        result.figures.retain(|metric, _| metric.is_sampled());
    }
    let checks = fresh.checks.iter_mut().zip(&stored.checks).map(|(now, then)| (&mut now.detail, &then.detail));
    let bounds = fresh.bounds.iter_mut().zip(&stored.bounds).map(|(now, then)| (&mut now.detail, &then.detail));
    for (now, then) in checks.chain(bounds).chain(fresh.failures.iter_mut().zip(&stored.failures)) {
        if words(then).next().is_some() && starts_with(now, then) {
            now.clone_from(then);
        }
    }
}

/// The verdict that its `junit.xml` has.
pub fn verdict(assessment: &Assessment) -> Verdict {
    Verdict { outcome: if assessment.failures.is_empty() { Ruling::Pass } else { Ruling::Fail }, ..Verdict::default() }
}

/// What is wrong with a stored file, given the text that the restricted report has for it.
pub fn problem(report: &Report, name: &str, stored: &str, expected: &str) -> Option<String> {
    let body = match name {
        report::WHOLE => sections::whole(report),
        report::SUMMARY => sections::brief(report),
        _ if name.ends_with(".svg") => {
            let agrees = labels(stored).zip(labels(expected)).is_some_and(|(then, now)| {
                then.len() == now.len() && then.iter().zip(now).all(|(then, now)| starts_with(now, then))
            });
            return (!agrees).then(|| format!("the figures in {name} are not what the samples give"));
        }
        _ => return first_difference(name, stored.lines().zip(1..).collect(), expected),
    };
    let stored = with_cached_rows(report, stored);
    let mut lines: Vec<_> = stored.lines().zip(1..).collect();
    let closing = [Block::List(report.assessment.failures.clone()), Block::Text(verdict_line(&report.assessment))];
    for line in document::markdown(&closing).lines().filter(|line| !line.is_empty()) {
        let Some(at) = lines.iter().position(|(stored, _)| *stored == line) else {
            return Some(format!("{name} does not say what the samples give: {line}"));
        };
        lines.remove(at);
    }
    let body: Vec<_> = body.into_iter().filter(|block| !matches!(block, Block::Note(_))).collect();
    first_difference(name, lines, &document::markdown(&body))
}

/// The texts of a bar chart but for the numbers on its axis, which rise evenly from 0.
fn labels(svg: &str) -> Option<Vec<&str>> {
    const TITLES: usize = 3;
    let mut texts: Vec<_> = svg.lines().filter(|line| !line.starts_with('<')).collect();
    let ticks: Vec<f64> = texts.get(TITLES..)?.iter().map_while(|text| text.parse().ok()).collect();
    let step = ticks.get(1).copied().unwrap_or_default();
    // An arm's name may be a number too.
    let even = ticks.iter().zip(0..).take_while(|&(tick, at)| (tick - step * f64::from(at)).abs() <= 1e-6 * step);
    texts.drain(TITLES..TITLES + even.count());
    Some(texts)
}

fn verdict_line(assessment: &Assessment) -> String {
    match (assessment.failures.is_empty(), assessment.worst_change()) {
        (true, None) => "Verdict: pass.".to_owned(),
        (true, Some(change)) => format!("Verdict: {change}."),
        (false, Some(Change::Regressed)) => "Verdict: FAIL, regressed.".to_owned(),
        (false, _) => "Verdict: FAIL.".to_owned(),
    }
}

/// A document with today's word in place of each true share of the bandwidth that is above 100%.
fn with_cached_rows(report: &Report, stored: &str) -> String {
    let mut text = stored.to_owned();
    for profile in report.runs.iter().flat_map(|run| run.profiles.values()) {
        for rate in profile.operations.iter().filter_map(|row| row.rate()).filter(|&rate| rate > profile.bytes_per_s) {
            let cells = |share: &str| format!("| {} | {share} |\n", number(rate / 1e9));
            text = text.replacen(&cells(&percent(rate / profile.bytes_per_s)), &cells(sections::CACHED), 1);
        }
    }
    text
}

fn first_difference(name: &str, mut stored: Vec<(&str, usize)>, expected: &str) -> Option<String> {
    // Blank lines and the rules of tables say nothing.
    let has_content = |line: &str| !line.chars().all(|c| " |-:".contains(c));
    stored.retain(|(line, _)| has_content(line));
    let expected: Vec<_> = expected.lines().filter(|line| has_content(line)).collect();
    let agrees = |then: &str, now: &str| words(then).count() == words(now).count() && starts_with(now, then);
    let same = stored.iter().zip(&expected).take_while(|((then, _), now)| agrees(then, now)).count();
    let line = stored.get(same).or(stored.last()).map_or(1, |(_, number)| *number);
    (same < stored.len().max(expected.len())).then(|| super::wrong_line(name, line))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "[],;".contains(c)).filter(|word| !word.is_empty())
}

/// Whether today's text starts with the words of the stored one.
fn starts_with(now: &str, then: &str) -> bool {
    let mut today = words(now);
    words(then).all(|then| {
        today.next().is_some_and(|now| {
            let is_same_number = now.parse::<f64>().is_ok_and(|value| format!("{value:.2e}") == then);
            now == then || now.strip_suffix('.') == Some(then) || is_same_number
        })
    })
}
