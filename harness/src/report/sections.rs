//! What a report says, section by section, below its verdict.

use super::document::Block;
use super::plots::Plot;
use super::{Report, slower, tasks};
use crate::assess::{ArmResult, RELATIVE};
use crate::evidence::{Build, Profile, Provenance};
use crate::format::{change, estimate, fraction, number, percent};
use crate::metric::{Figures, MIB, Metric};
use crate::stats::Estimate;
use std::collections::HashSet;

/// Stands for the share of the bandwidth where an operation's bytes cannot all have come from memory.
pub const CACHED: &str = "cached";

/// The columns of the main table. The hit rate stands beside the speed, because a workload that loops flatters it.
const MAIN: [Metric; 12] = {
    use Metric::*;
    [Decode, DecodeBandwidth, HitRate, Acceptance, Total, Prefill, Wait, Ttft, Needle, Kv, VramPeak, RssPeak]
};

const TIERS: [Metric; 7] = {
    use Metric::*;
    [VramSlots, RamSlots, Replacements, Bus, CpuPool, Disk, DiskRate]
};

const LATENCY: [Metric; 5] = [Metric::GapP50, Metric::GapP90, Metric::GapP99, Metric::Load, Metric::FirstToken];

const LOAD: [Metric; 11] = {
    use Metric::*;
    [Requests, Total, WithinLimits, TtftP50, TtftP90, TtftP99, Wait, WaitP99, GapP50, GapP99, GapMax]
};

/// For the terminal, and for a pull request.
pub fn brief(report: &Report) -> Vec<Block> {
    let mut blocks = opening(report);
    let comparisons = comparisons(report);
    blocks.extend(if comparisons.is_empty() { results(report) } else { comparisons });
    blocks.extend(judged(report));
    if !report.is_gate() {
        blocks.extend(profiles(report));
    }
    blocks
}

pub fn whole(report: &Report) -> Vec<Block> {
    let mut blocks = opening(report);
    blocks.extend(comparisons(report).into_iter().chain(results(report)));
    blocks
        .push(Block::Text("Timings are medians, with 95% intervals; under six samples, with their range.".to_owned()));
    blocks.extend(relative(report).into_iter().chain(judged(report)));
    blocks.extend(Plot::all(report).map(|plot| Block::Image(plot.title().to_owned(), plot.file())));
    let load = if report.has_load() { &LOAD[..] } else { &[] };
    let shown = [&MAIN[..], &TIERS, &LATENCY, &Metric::QUALITY, &[Metric::TaskAccuracy], load].concat();
    let rest: Vec<_> = Metric::ALL.iter().filter(|metric| !shown.contains(metric)).copied().collect();
    for (heading, metrics) in [("Expert tiers", &TIERS[..]), ("Latency", &LATENCY), ("Sizes and conditions", &rest)] {
        let measured = |result: &&ArmResult| metrics.iter().any(|metric| result.figures.contains_key(metric));
        let rows = report.assessment.results.iter().filter(measured);
        blocks.extend(section(
            heading,
            &["arm"],
            metrics,
            rows.map(|result| row([&result.arm], &result.figures, metrics)),
        ));
    }
    blocks.extend(turns(report).into_iter().chain(profiles(report)));
    blocks.push(Block::Heading("Provenance".to_owned()));
    let experiment = &report.experiment;
    blocks.push(Block::Text(format!("Manifest sha256:{}", experiment.manifest_sha256)));
    blocks.extend(report.runs.iter().map(|run| Block::List(provenance(&run.provenance))));
    blocks
}

fn judged(report: &Report) -> impl Iterator<Item = Block> {
    [slower::blocks, load, quality, tasks::blocks, checks, bounds].into_iter().flat_map(|blocks| blocks(report))
}

/// A heading and a table, or nothing if there are no rows.
pub(super) fn section(
    heading: &str,
    names: &[&str],
    metrics: &[Metric],
    rows: impl Iterator<Item = Vec<String>>,
) -> Vec<Block> {
    let header = names.iter().copied().chain(metrics.iter().map(|metric| metric.title())).map(str::to_owned).collect();
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    if rows.len() > 1 { vec![Block::Heading(heading.to_owned()), Block::Table(rows)] } else { Vec::new() }
}

fn row<const N: usize>(names: [&str; N], figures: &Figures, metrics: &[Metric]) -> Vec<String> {
    let shown = |metric: Metric, figure: &Estimate| match metric {
        Metric::DecodeBandwidth => number(figure.value),
        Metric::KlMean | Metric::KlTail => estimate(figure, fraction),
        Metric::Top1 | Metric::WithinLimits => estimate(figure, percent),
        Metric::PerplexityRatio => estimate(figure, change),
        _ => estimate(figure, number),
    };
    let cell = |metric: &Metric| figures.get(metric).map(|figure| shown(*metric, figure)).unwrap_or_default();
    names.into_iter().map(str::to_owned).chain(metrics.iter().map(cell)).collect()
}

fn distinct(items: impl Iterator<Item = String>) -> String {
    let mut seen = Vec::new();
    items.for_each(|item| seen.extend((!seen.contains(&item)).then_some(item)));
    seen.join("; ")
}

fn build(name: &str, build: &Build) -> String {
    let dirty = if build.dirty == Some(true) { " with uncommitted changes" } else { "" };
    let source = build.commit.as_ref().map_or(build.version.clone(), |commit| format!("{commit:.12}"));
    format!("{name} {source}{dirty}")
}

fn opening(report: &Report) -> Vec<Block> {
    let experiment = &report.experiment;
    let provenances = || report.runs.iter().map(|run| &run.provenance);
    let note = report.stand_in_note().map(|note| format!(" ({note})")).unwrap_or_default();
    let devices = distinct(
        report
            .runs
            .iter()
            .flat_map(|run| &run.setups)
            .map(|setup| setup.device.clone())
            .filter(|device| device != "peer"),
    );
    let facts = [
        ("Hypothesis", experiment.hypothesis.clone()),
        ("Model", distinct(experiment.arms.iter().map(|arm| arm.model.clone())) + &note),
        ("Machine", distinct(provenances().map(|provenance| provenance.machine.to_string()))),
        ("Device", devices),
        ("Builds", distinct(provenances().flat_map(|run| &run.programs).map(|(name, program)| build(name, program)))),
        ("Arguments", experiment.overrides.join(" ")),
    ];
    let facts = facts.into_iter().filter(|(_, fact)| !fact.is_empty()).map(|(name, fact)| format!("{name}: {fact}"));
    vec![Block::Title(experiment.name.clone()), Block::List(facts.collect())]
}

fn results(report: &Report) -> Vec<Block> {
    let results = &report.assessment.results;
    let metrics: Vec<_> = MAIN.into_iter().filter(|&metric| report.shows(metric)).collect();
    let rows = results
        .iter()
        .map(|result| row([&result.arm, result.status(), &result.oracle.to_string()], &result.figures, &metrics));
    let mut blocks = section("Results", &["arm", "status", "oracle"], &metrics, rows);
    blocks.push(Block::List(results.iter().filter_map(|result| result.refusal()).collect()));
    if report.runs.iter().any(|run| report.experiment.arms.iter().any(|arm| run.counts_the_wait(arm))) {
        let note = "In this run, prompt speed counts the time that streams waited for each other.";
        blocks.push(Block::Note(note.to_owned()));
    }
    blocks
}

fn load(report: &Report) -> Vec<Block> {
    let loaded = report.assessment.results.iter().filter(|result| result.figures.contains_key(&Metric::Requests));
    let rows = loaded.map(|result| {
        // Intervals would make the table too wide. They are in results.csv.
        let medians = result.figures.iter().map(|(&metric, figure)| (metric, Estimate::point(figure.value)));
        row([&result.arm], &medians.collect(), &LOAD)
    });
    section("Under load", &["arm"], &LOAD, rows)
}

fn quality(report: &Report) -> Vec<Block> {
    // Arms that differ only in their workload have the same figures.
    let (mut shown, setup) = (HashSet::new(), |name: &str| report.experiment.arm(name).map(|arm| arm.setup));
    let results = report.assessment.quality.iter().filter(|result| {
        shown.insert((setup(&result.arm), result.against.as_deref().map(setup), &result.text, result.positions))
    });
    let rows = results.map(|result| {
        let against = result.against.as_deref().map(|other| if other == result.arm { "itself" } else { other });
        let names = [&*result.arm, &result.text, against.unwrap_or_default(), &result.positions.to_string()];
        row(names, &result.figures, &Metric::QUALITY)
    });
    let mut blocks = section("Quality", &["arm", "text", "against", "positions"], &Metric::QUALITY, rows);
    blocks.extend(least_loss(report).map(Block::Note));
    blocks
}

/// Names the arm that is nearest to the one that it answers to, and says whether the figures can tell it from the next.
fn least_loss(report: &Report) -> Option<String> {
    let mut losses: Vec<_> = (report.assessment.results.iter())
        .filter_map(|result| {
            let kl = result.figures.get(&Metric::KlMean)?;
            Some((&result.arm, report.experiment.arm(&result.arm)?.setup, kl.value, kl.interval?))
        })
        .collect();
    losses.sort_by(|a, b| a.2.total_cmp(&b.2));
    let (least, setup, _, interval) = losses.first()?;
    let (next, .., other) = losses.iter().find(|other| other.1 != *setup)?;
    let sureness = if other.low <= interval.high { ", but their intervals overlap" } else { "" };
    Some(format!("By mean KL over all texts, `{least}` loses least, and then `{next}`{sureness}."))
}

fn relative(report: &Report) -> Vec<Block> {
    let metrics: Vec<_> = RELATIVE.into_iter().filter(|&metric| report.shows(metric)).collect();
    let rows = report.assessment.results.iter().filter(|result| !result.of_baseline.is_empty()).map(|result| {
        let baseline = report.experiment.arm(&result.arm).and_then(|arm| arm.baseline.clone()).unwrap_or_default();
        let cell = |metric| result.of_baseline.get(metric).map(|ratio| estimate(ratio, percent)).unwrap_or_default();
        [result.arm.clone(), baseline].into_iter().chain(metrics.iter().map(cell)).collect()
    });
    section("As a share of the baseline", &["arm", "baseline"], &metrics, rows)
}

fn comparisons(report: &Report) -> Vec<Block> {
    let rows = report.assessment.comparisons.iter().map(|comparison| {
        let base = report.experiment.arm(&comparison.arm).and_then(|arm| arm.base.as_deref()).unwrap_or("base");
        let confidence = comparison.ratio.and_then(|ratio| ratio.interval).map(|interval| percent(interval.confidence));
        vec![
            comparison.arm.clone(),
            if comparison.against == base { "base".to_owned() } else { comparison.against.clone() },
            comparison.metric.title().to_owned(),
            comparison.base.map(number).unwrap_or_default(),
            comparison.head.map(number).unwrap_or_default(),
            comparison.ratio.map(|ratio| estimate(&ratio, change)).unwrap_or_default(),
            confidence.unwrap_or_default(),
            comparison.samples.to_string(),
            percent(comparison.tolerance),
            comparison.change.to_string(),
        ]
    });
    let names = ["arm", "against", "metric", "base", "head", "change", "confidence", "samples", "tolerance", "verdict"];
    section("Head against base", &names, &[], rows)
}

fn checks(report: &Report) -> Vec<Block> {
    let rows = report.assessment.checks.iter().map(|check| {
        let more = if check.arms.len() > 1 { format!(" +{}", check.arms.len() - 1) } else { String::new() };
        let arms = check.arms.first().cloned().unwrap_or_default() + &more;
        let against = check.against.as_ref().map(|other| format!("against `{other}`: ")).unwrap_or_default();
        vec![check.oracle.to_string(), arms, check.outcome.to_string(), against + &check.detail]
    });
    section("Oracles", &["oracle", "arms", "outcome", "evidence"], &[], rows)
}

fn bounds(report: &Report) -> Vec<Block> {
    let bounds = report.assessment.bounds.iter();
    let rows = bounds.map(|bound| {
        vec![bound.metric.name().to_owned(), bound.arm.clone(), bound.outcome.to_string(), bound.detail.clone()]
    });
    section("Gates", &["metric", "arm", "outcome", "evidence"], &[], rows)
}

fn turns(report: &Report) -> Vec<Block> {
    let metrics =
        [Metric::TokensCached, Metric::TokensRead, Metric::Ttft, Metric::Prefill, Metric::Decode, Metric::Acceptance];
    let rows = report.assessment.results.iter().flat_map(|result| {
        result
            .turns
            .iter()
            .zip(1..)
            .map(move |(figures, turn): (_, usize)| row([&result.arm, &turn.to_string()], figures, &metrics))
    });
    section("Turns", &["arm", "turn"], &metrics, rows)
}

fn profiles(report: &Report) -> Vec<Block> {
    report.runs.iter().flat_map(|run| &run.profiles).flat_map(|(arm, timed)| profile(arm, timed)).collect()
}

fn profile(arm: &str, profile: &Profile) -> Vec<Block> {
    let mut operations: Vec<_> = profile.operations.iter().collect();
    operations.sort_by(|a, b| a.phase.cmp(&b.phase).then(b.seconds.total_cmp(&a.seconds)));
    let is_cached = |rate: f64| rate > profile.bytes_per_s;
    let rows = operations.iter().map(|operation| {
        let phase: f64 =
            operations.iter().filter(|other| other.phase == operation.phase).map(|other| other.seconds).sum();
        let rate = operation.rate();
        vec![
            operation.phase.clone(),
            operation.name.clone(),
            operation.calls.to_string(),
            number(1e3 * operation.seconds),
            percent(operation.seconds / phase),
            number(1e6 * operation.seconds / operation.calls as f64),
            number(operation.bytes as f64 / MIB),
            rate.map(|rate| number(rate / 1e9)).unwrap_or_default(),
            rate.map(|rate| if is_cached(rate) { CACHED.to_owned() } else { percent(rate / profile.bytes_per_s) })
                .unwrap_or_default(),
        ]
    });
    let heading = format!("Profile of `{arm}`, on a device that reads {} GB/s", number(profile.bytes_per_s / 1e9));
    let names = ["phase", "operation", "calls", "ms", "of phase", "us a call", "MiB", "GB/s", "of bandwidth"];
    let mut blocks = section(&heading, &names, &[], rows);
    if operations.iter().filter_map(|operation| operation.rate()).any(is_cached) {
        let why = "ran faster than the device reads its memory, so some of its bytes were in a cache or fetched ahead";
        blocks.push(Block::Note(format!("A row marked {CACHED} {why}.")));
    }
    blocks
}

fn provenance(provenance: &Provenance) -> Vec<String> {
    let machine = &provenance.machine;
    let load = machine.load_average.map(|load| format!(", at a load average of {load}")).unwrap_or_default();
    let programs = provenance.programs.iter().map(|(name, program)| {
        format!("{}: sha256:{}", build(name, program), program.sha256.as_deref().unwrap_or("unknown"))
    });
    let models =
        provenance.models.iter().map(|(name, model)| format!("{name}: {} bytes, {}", model.bytes, model.digest));
    let start = format!("Started {} on {machine}, {}{load}", provenance.started, machine.os);
    let inputs = provenance.inputs.iter().map(|(name, digest)| format!("{name}: {digest}"));
    let variables = provenance.environment.iter().map(|(name, value)| format!("{name}={value}"));
    [start].into_iter().chain(programs).chain(models).chain(inputs).chain(variables).collect()
}
