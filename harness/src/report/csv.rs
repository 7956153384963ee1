//! `samples.csv` and `results.csv`. What was not measured is an empty cell.

use super::Report;
use super::format::cell;
use crate::assess::RELATIVE;
use crate::evidence::Run;
use crate::experiment::{Arm, Experiment};
use crate::manifest::shown;
use crate::metric::{Fold, Metric};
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

pub fn samples(experiment: &Experiment, runs: &[Run]) -> Result<String> {
    let keys = experiment.keys();
    let names: Vec<_> = Metric::ALL.iter().map(|metric| metric.name()).collect();
    let header = header(&keys, &[&["repeat"], &names[..], &["prompt_hash", "output_hash", "stand_in"]].concat());
    let rows = runs.iter().flat_map(|run| &run.samples).filter_map(|sample| {
        let arm = experiment.arm(&sample.arm)?;
        let mut row = identity(&keys, arm);
        row.push(sample.repeat.to_string());
        row.extend(Metric::ALL.iter().map(|&metric| figure(sample.metrics.get(metric))));
        row.extend([cell(&sample.prompt), cell(&sample.output), arm.stand_in.to_string()]);
        Some(row)
    });
    text([header].into_iter().chain(rows))
}

pub fn results(report: &Report) -> Result<String> {
    let keys = report.experiment.keys();
    let mut header = header(&keys, &["status", "oracle", "samples"]);
    for metric in Metric::ALL {
        let endings: &[_] = if metric.fold() == Fold::Timed { &["_median", "_low", "_high"] } else { &[""] };
        header.extend(endings.iter().map(|ending| format!("{}{ending}", metric.name())));
    }
    header.push("baseline".to_owned());
    header.extend(RELATIVE.map(|metric| format!("{}_of_baseline", metric.name())));
    header.extend(["stand_in", "note"].map(str::to_owned));
    let rows = report.assessment.results.iter().filter_map(|result| {
        let arm = report.experiment.arm(&result.arm)?;
        let mut row = identity(&keys, arm);
        row.extend([result.status().to_owned(), result.oracle.to_string(), result.samples.to_string()]);
        for metric in Metric::ALL {
            let estimate = result.figures.get(metric);
            row.push(figure(estimate.map(|estimate| estimate.value)));
            if metric.fold() == Fold::Timed {
                let interval = estimate.and_then(|estimate| estimate.interval);
                row.extend([interval.map(|interval| interval.low), interval.map(|interval| interval.high)].map(figure));
            }
        }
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
