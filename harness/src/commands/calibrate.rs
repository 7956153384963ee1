//! `strata-bench calibrate`: a gate's error rates on one machine, from the rounds of a build against itself.
//!
//! Each simulated gate draws stretches of those rounds, and is judged by the gate's own code.

use crate::assess::{self, Assessment, Change};
use crate::error::refuse;
use crate::evidence::{Run, Sample};
use crate::experiment::Experiment;
use crate::format::{count, number, percent};
use crate::host::files;
use crate::manifest::{self, Builds};
use crate::metric::{Better, Fold, Metric};
use crate::progress::Progress;
use crate::report::Report;
use crate::report::document::{self, Block};
use crate::stats;
use anyhow::Result;
use std::path::{Path, PathBuf};
use strata_gguf::Rng;

/// Rounds are drawn this many in a row, since noise comes in bursts.
const STRETCH: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// The manifest whose rounds and tolerances are judged
    #[command(flatten)]
    request: manifest::Request,
    /// Reports of gates whose base is their head, with many rounds in all
    #[arg(required = true, value_name = "DIR", value_parser = files::path_argument())]
    folders: Vec<PathBuf>,
    /// How much slower the head is made, in percent
    #[arg(long, value_name = "P%", default_value = "3%", value_parser = percentage)]
    loss: f64,
    /// The gates that are simulated of each kind
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    gates: u64,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number.filter(|&share| share > 0.0 && share < 100.0).map(|share| share / 100.0).ok_or("expected a share such as 3%")
}

pub fn calibrate(args: &Args) -> Result<bool> {
    let experiment = manifest::load(&args.request, Builds::BaseWithAnyTokens)?;
    let runs = args.folders.iter().map(|folder| recording(&experiment, folder)).collect::<Result<Vec<_>>>()?;
    let (run, rounds) = (&runs[0], runs.iter().flat_map(|run| rounds(&experiment, run)).collect::<Vec<_>>());
    if rounds.len() < 4 * STRETCH {
        refuse!("it needs {} rounds of each arm of {}, and there are {}", 4 * STRETCH, experiment.name, rounds.len());
    }

    let verdicts = [Change::Regressed, Change::Improved, Change::Unchanged, Change::Inconclusive];
    let header = ["head", "regressed", "improved", "no change", "inconclusive", "median rounds"];
    let (mut rows, progress) = (vec![header.map(str::to_owned).to_vec()], Progress::new());
    progress.expect(2 * args.gates as usize);
    for (head, loss) in [("identical".to_owned(), 0.0), (format!("{} slower", percent(args.loss)), args.loss)] {
        let gate = |seed| {
            progress.step(1, &head);
            simulate(&experiment, run, &rounds, loss, Rng::new(seed))
        };
        let gates: Vec<_> = (0..args.gates).map(gate).collect();
        let counts = verdicts.map(|verdict| gates.iter().filter(|gate| gate.0 == Some(verdict)).count().to_string());
        let length = stats::median(gates.iter().map(|gate| gate.1 as f64)).map(number);
        rows.push([head].into_iter().chain(counts).chain(length).collect());
    }
    drop(progress);
    let source = format!("From {} on {}.", count(rounds.len(), "round"), run.provenance.machine);
    let longest = experiment.schedule.looks().last().copied().unwrap_or_default();
    let caveat = (rounds.len() < 2 * longest).then(|| {
        let effect = "so their own chance lean counts as false alarms";
        Block::Note(format!("That is few for a gate of up to {longest}, {effect}. Record {} or more.", 2 * longest))
    });
    document::print(&[Block::Table(rows), Block::Text(source)].into_iter().chain(caveat).collect::<Vec<_>>());
    Ok(true)
}

fn recording(experiment: &Experiment, folder: &Path) -> Result<Run> {
    let (mut report, name) = (Report::read(folder)?.recomputed(), folder.display());
    if !report.assessment.verdict.base_is_the_same_binary {
        refuse!("{name} is no gate of a build against itself; give `gate` that build as its --base");
    }
    if report.experiment.schedule.samples_per_load != experiment.schedule.samples_per_load {
        refuse!("{name} and {} differ in samples_per_load", experiment.name);
    }
    Ok(report.runs.swap_remove(0))
}

/// The samples of each round that all arms have.
fn rounds<'a>(experiment: &Experiment, run: &'a Run) -> Vec<Vec<&'a Sample>> {
    let per_load = experiment.schedule.samples_per_load;
    let whole = experiment.arms.iter().map(|arm| run.samples_of(&arm.name).count() / per_load).min().unwrap_or(0);
    let mut rounds = vec![Vec::new(); whole];
    for sample in run.samples.iter().filter(|sample| sample.repeat / per_load < whole) {
        rounds[sample.repeat / per_load].push(sample);
    }
    rounds
}

/// The verdict of one gate, and the rounds that it took.
fn simulate(
    experiment: &Experiment,
    real: &Run,
    rounds: &[Vec<&Sample>],
    loss: f64,
    mut rng: Rng,
) -> (Option<Change>, usize) {
    let mut run = Run { provenance: real.provenance.clone(), profiles: real.profiles.clone(), ..Run::default() };
    let (per_load, mut assessment, mut done) = (experiment.schedule.samples_per_load, Assessment::default(), 0);
    let (mut open, mut source): (Vec<_>, _) = (experiment.arms.iter().map(|arm| arm.name.clone()).collect(), 0);
    for look in experiment.schedule.looks() {
        for round in done..look {
            source = if round % STRETCH == 0 { rng.below(rounds.len()) } else { (source + 1) % rounds.len() };
            for &recorded in rounds[source].iter().filter(|sample| open.contains(&sample.arm)) {
                let is_head = experiment.arm(&recorded.arm).is_some_and(|arm| arm.base.is_some());
                let repeat = round * per_load + recorded.repeat % per_load;
                let mut sample = Sample { arm: recorded.arm.clone(), repeat, ..Sample::default() };
                for &metric in experiment.tolerances.keys() {
                    let factor = if is_head { slowing(metric, loss) } else { 1.0 };
                    sample.metrics.set(metric, recorded.metrics.get(metric).map(|value| value * factor));
                }
                run.samples.push(sample);
            }
        }
        (assessment.comparisons, done) = (assess::comparisons(experiment, &run), look);
        open = assess::unsettled(&assessment.comparisons).cloned().collect();
        if open.is_empty() {
            break;
        }
    }
    (assessment.worst_change(), done)
}

/// What losing this share of the speed multiplies a metric by.
fn slowing(metric: Metric, loss: f64) -> f64 {
    match (metric.fold(), metric.better()) {
        (Fold::Timed, Better::Higher) => 1.0 - loss,
        (Fold::Timed, Better::Lower) => 1.0 / (1.0 - loss),
        _ => 1.0,
    }
}
