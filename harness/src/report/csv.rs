//! `samples.csv`, `results.csv` and `quality.csv`. What was not measured is an empty cell.

use super::Report;
use crate::assess::RELATIVE;
use crate::evidence::Sample;
use crate::experiment::{Arm, Experiment};
use crate::format::cell;
use crate::metric::{Figures, Fold, Metric};
use crate::table::shown;
use anyhow::Result;

fn figure(value: Option<f64>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn text(rows: impl IntoIterator<Item = Vec<String>>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A table as it was when `stored` was written: without the empty columns that have been added since.
pub fn as_of(table: &str, stored: &str) -> Result<String> {
    fn rows(text: &str) -> impl Iterator<Item = csv::Result<csv::StringRecord>> {
        csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes()).into_records()
    }
    let known = rows(stored).next().and_then(Result::ok).unwrap_or_default();
    let table = rows(table).collect::<Result<Vec<_>, _>>()?;
    let is_kept =
        |at: usize| known.iter().any(|name| name == &table[0][at]) || table[1..].iter().any(|row| !row[at].is_empty());
    let kept: Vec<_> = (0..table.first().map_or(0, csv::StringRecord::len)).filter(|&at| is_kept(at)).collect();
    text(table.iter().map(|row| kept.iter().map(|&at| row[at].to_owned()).collect()))
}

/// The names of the columns that tell arms apart, followed by `more`.
fn header(keys: &[&str], more: &[&str]) -> Vec<String> {
    [&["arm"], keys, more].concat().into_iter().map(cell).collect()
}

fn identity(keys: &[&str], arm: &Arm) -> Vec<String> {
    let setting = |key: &&str| arm.settings.get(*key).map(|value| cell(&shown(value))).unwrap_or_default();
    [cell(&arm.name)].into_iter().chain(keys.iter().map(setting)).collect()
}

/// The rows of `samples.csv`, one at a time.
pub struct Samples<'a> {
    experiment: &'a Experiment,
    keys: Vec<&'a str>,
}

fn sampled() -> impl Iterator<Item = Metric> {
    Metric::ALL.iter().copied().filter(|metric| metric.is_sampled())
}

impl<'a> Samples<'a> {
    pub fn new(experiment: &'a Experiment) -> Self {
        Self { experiment, keys: experiment.keys() }
    }

    /// The whole table.
    pub fn table<'s>(&self, samples: impl IntoIterator<Item = &'s Sample>) -> Result<String> {
        let names: Vec<_> = sampled().map(Metric::name).collect();
        let header =
            header(&self.keys, &[&["repeat"], &names[..], &["prompt_hash", "output_hash", "stand_in"]].concat());
        text([header].into_iter().chain(samples.into_iter().filter_map(|sample| self.cells(sample))))
    }

    /// One more line of it.
    pub fn line(&self, sample: &Sample) -> Result<String> {
        text(self.cells(sample))
    }

    fn cells(&self, sample: &Sample) -> Option<Vec<String>> {
        let arm = self.experiment.arm(&sample.arm)?;
        let mut row = identity(&self.keys, arm);
        row.push(sample.repeat.to_string());
        row.extend(sampled().map(|metric| figure(sample.metrics.get(metric))));
        row.extend([cell(&sample.prompt), cell(&sample.output), arm.stand_in.to_string()]);
        Some(row)
    }
}

/// The names of the columns of some metrics: of each one's figure, and of the ends of its interval if it has one.
fn figure_names(metrics: &[Metric]) -> impl Iterator<Item = String> {
    metrics.iter().flat_map(|metric| endings(*metric).iter().map(|ending| format!("{}{ending}", metric.name())))
}

fn endings(metric: Metric) -> &'static [&'static str] {
    match metric.fold() {
        Fold::Timed => &["_median", "_low", "_high"],
        Fold::Scored => &["", "_low", "_high"],
        _ => &[""],
    }
}

fn figure_cells(metrics: &[Metric], figures: &Figures) -> impl Iterator<Item = String> {
    metrics.iter().flat_map(|metric| {
        let (estimate, columns) = (figures.get(metric), endings(*metric).len());
        let interval = estimate.and_then(|estimate| estimate.interval);
        let parts = [estimate.map(|x| x.value), interval.map(|x| x.low), interval.map(|x| x.high)];
        parts.into_iter().take(columns).map(figure)
    })
}

pub fn results(report: &Report) -> Result<String> {
    let keys = report.experiment.keys();
    let mut header = header(&keys, &["status", "oracle", "samples"]);
    header.extend(figure_names(Metric::ALL));
    header.push("baseline".to_owned());
    header.extend(RELATIVE.map(|metric| format!("{}_of_baseline", metric.name())));
    header.extend(["stand_in", "note"].map(str::to_owned));
    let rows = report.assessment.results.iter().filter_map(|result| {
        let arm = report.experiment.arm(&result.arm)?;
        let mut row = identity(&keys, arm);
        row.extend([result.status().to_owned(), result.oracle.to_string(), result.samples.to_string()]);
        row.extend(figure_cells(Metric::ALL, &result.figures));
        row.push(cell(arm.baseline.as_deref().unwrap_or_default()));
        row.extend(RELATIVE.map(|metric| figure(result.of_baseline.get(&metric).map(|ratio| ratio.value))));
        row.extend([
            arm.stand_in.to_string(),
            result.stop.as_ref().map(|stop| cell(&stop.to_string())).unwrap_or_default(),
        ]);
        Some(row)
    });
    text([header].into_iter().chain(rows))
}

pub fn quality(report: &Report) -> Result<String> {
    let keys = report.experiment.keys();
    let mut header = header(&keys, &["text", "text_prompt_tokens", "against", "positions"]);
    header.extend(figure_names(&Metric::QUALITY).chain(["stand_in".to_owned()]));
    let rows = report.assessment.quality.iter().filter_map(|result| {
        let arm = report.experiment.arm(&result.arm)?;
        let mut row = identity(&keys, arm);
        let against = cell(result.against.as_deref().unwrap_or_default());
        row.extend([cell(&result.text), result.prompt_tokens.to_string(), against, result.positions.to_string()]);
        row.extend(figure_cells(&Metric::QUALITY, &result.figures).chain([arm.stand_in.to_string()]));
        Some(row)
    });
    text([header].into_iter().chain(rows))
}

pub fn requests(report: &Report) -> Result<String> {
    let keys = report.experiment.keys();
    let names = "repeat request sent_s tokens_prompt tokens_generated wait_ms ttft_ms itl_max_ms total_ms";
    let mut rows = vec![header(&keys, &names.split(' ').collect::<Vec<_>>())];
    for sample in report.runs.iter().flat_map(|run| &run.samples) {
        let Some(arm) = report.experiment.arm(&sample.arm) else { continue };
        for (index, it) in sample.requests.iter().enumerate() {
            let counts = [sample.repeat as f64, index as f64, it.sent_s, it.prompt_tokens as f64];
            let rest =
                [Some(it.tokens_generated as f64), it.wait_ms, Some(it.ttft_ms), it.itl_max_ms, Some(it.total_ms)];
            let figures = counts.map(Some).into_iter().chain(rest).map(figure);
            rows.push(identity(&keys, arm).into_iter().chain(figures).collect());
        }
    }
    text(rows)
}

pub fn answers(report: &Report) -> Result<String> {
    let (experiment, keys) = (&report.experiment, report.experiment.keys());
    let mut rows = vec![header(&keys, &["task", "question", "answer", "right", "against", "flipped", "logprobs"])];
    for result in &report.assessment.tasks {
        let Some((arm, run)) = experiment.arm(&result.arm).zip(report.run_of(&result.arm)) else { continue };
        let task = experiment.oracles.get(result.oracle).map_or("", |oracle| oracle.task_name());
        for (ours, theirs) in result.answers(experiment, run) {
            let mut row = identity(&keys, arm);
            row.extend([cell(task), cell(&ours.id), cell(&ours.given), ours.right.to_string()]);
            row.push(cell(result.against.as_deref().unwrap_or_default()));
            row.push(theirs.map(|theirs| (theirs.right != ours.right).to_string()).unwrap_or_default());
            row.push(if ours.logprobs.is_empty() { String::new() } else { serde_json::to_string(&ours.logprobs)? });
            rows.push(row);
        }
    }
    text(rows)
}
