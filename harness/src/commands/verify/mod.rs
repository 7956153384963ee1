//! `strata-bench verify`.

mod version_1;

use crate::console::say;
use crate::evidence::{Run, Sample};
use crate::experiment::{Arm, Experiment};
use crate::host::files;
use crate::metric::Metric;
use crate::report::{self, Report, plots};
use crate::version;
use crate::workload::requests;
use anyhow::Result;
use serde_json::Value;
use std::path::{Path, PathBuf};

pub fn verify(folders: &[PathBuf]) -> Result<bool> {
    let mut all_add_up = true;
    for root in folders {
        for folder in report::all_under(root)? {
            let report = Report::read(&folder)?;
            let problems = problems(&report, &folder)?;
            if problems.is_empty() {
                say!("{}: adds up. {}", folder.display(), report.recomputed().verdict());
            }
            problems.iter().for_each(|problem| say!("{}: does not add up: {problem}", folder.display()));
            all_add_up &= problems.is_empty();
        }
    }
    Ok(all_add_up)
}

/// What in a report and its folder is not what its samples give.
pub fn problems(stored: &Report, folder: &Path) -> Result<Vec<String>> {
    let (mut again, is_version_1) = (stored.clone().recomputed(), version::REPORT.is_first(&stored.format));
    if is_version_1 {
        version_1::restrict(&mut again.assessment, &stored.assessment);
    }
    let [claimed, computed] = [stored, &again].map(|report| serde_json::to_value(&report.assessment));
    let mut problems = Vec::from_iter(difference("assessment", &claimed?, &computed?));
    let earlier = stored.earlier.iter().map(|earlier| (&earlier.experiment, &earlier.runs));
    for (experiment, runs) in [(&stored.experiment, &stored.runs)].into_iter().chain(earlier) {
        problems.extend(runs.iter().flat_map(|run| gaps(experiment, run)));
    }
    if is_version_1 {
        again.assessment.verdict = version_1::verdict(&again.assessment);
    }
    // Version 1 was whole without its plots.
    let lacks_plots = is_version_1 && !folder.join(plots::FOLDER).exists();
    for (name, expected) in again.files()?.into_iter().filter(|(name, _)| !(lacks_plots && name.ends_with(".svg"))) {
        problems.extend(match files::read_text(&folder.join(&name)) {
            Err(error) => Some(error.to_string()),
            Ok(text) if name.ends_with(".csv") => unequal(&name, &text, &report::csv::as_of(&expected, &text)?),
            Ok(text) if is_version_1 => version_1::problem(&again, &name, &text, &expected),
            Ok(text) => unequal(&name, &text, &expected),
        });
    }
    Ok(problems)
}

fn unequal(name: &str, text: &str, expected: &str) -> Option<String> {
    let same = text.lines().zip(expected.lines()).take_while(|(a, b)| a == b).count();
    (text != expected).then(|| wrong_line(name, same + 1))
}

fn wrong_line(name: &str, line: usize) -> String {
    format!("line {line} of {name} is not what the samples give")
}

/// Samples that a run lacks, or should not have.
fn gaps(experiment: &Experiment, run: &Run) -> Vec<String> {
    let arms = experiment.named(&run.provenance.arms);
    let stray = run.samples.iter().find(|sample| !run.covers(&sample.arm) || experiment.arm(&sample.arm).is_none());
    let stray = stray.map(|sample| format!("there are samples of `{}`, which the run does not cover", sample.arm));
    arms.filter_map(|arm| incomplete(run, arm, experiment.schedule.repeats)).chain(stray).collect()
}

/// An arm has each repeat once, unless it stopped; and a sample's figures agree with each other.
fn incomplete(run: &Run, arm: &Arm, repeats: usize) -> Option<String> {
    let count = |repeat| run.samples_of(&arm.name).filter(|sample| sample.repeat == repeat).count();
    let missing = (0..repeats).find(|&repeat| count(repeat) == 0 && !run.stops.contains_key(&arm.name));
    let twice = run.samples_of(&arm.name).map(|sample| sample.repeat).find(|&repeat| count(repeat) > 1);
    let is_at_odds = |sample: &&Sample| {
        let [rate, wait, read] =
            [Metric::Prefill, Metric::Ttft, Metric::TokensRead].map(|metric| sample.metrics.get(metric));
        let implied = rate.zip(wait).map(|(rate, wait)| rate * wait / 1e3 * sample.turns.len().max(1) as f64);
        (arm.workload.streams == 1 && arm.workload.request_rate.is_none())
            && implied.zip(read).is_some_and(|(implied, read)| (implied / read - 1.0).abs() > 1e-4)
    };
    let leaves_its_requests = |sample: &&Sample| {
        let mut figures = requests::spread(&sample.requests, [arm.workload.ttft_limit_ms, arm.workload.itl_limit_ms]);
        figures.extend(&requests::under_load(&sample.requests));
        sample.requests.len() != arm.workload.conversations()
            || figures.iter().any(|(metric, value)| sample.metrics.get(metric) != Some(value))
    };
    let loaded = run.samples_of(&arm.name).filter(|_| arm.workload.request_rate.is_some());
    let astray = { loaded }.find(leaves_its_requests).map(|sample| sample.repeat);
    let at_odds = run.samples_of(&arm.name).find(is_at_odds).map(|sample| sample.repeat);
    [(missing, "is missing"), (twice, "is there twice"), (at_odds, "has a prompt speed that its TTFT does not give")]
        .into_iter()
        .chain([(astray, "has figures that its requests do not give")])
        .find_map(|(repeat, problem)| Some(format!("repeat {} of `{}` {problem}", repeat?, arm.name)))
}

/// The first place at which two trees differ.
fn difference(path: &str, claimed: &Value, computed: &Value) -> Option<String> {
    let inner = match (claimed, computed) {
        _ if claimed == computed => return None,
        (Value::Object(table), Value::Object(_)) => {
            table.iter().find_map(|(key, value)| difference(&format!("{path}.{key}"), value, &computed[key]))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().find_map(|(at, (a, b))| difference(&format!("{path}[{at}]"), a, b))
        }
        _ => None,
    };
    inner.or_else(|| {
        Some(format!("{path} is {:.200}, but the samples give {:.200}", claimed.to_string(), computed.to_string()))
    })
}
