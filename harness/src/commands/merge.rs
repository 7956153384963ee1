//! `strata-bench merge`.

use super::destination::Destination;
use super::run;
use crate::error::refuse;
use crate::evidence::Run;
use crate::host::files;
use crate::report::Report;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The folder of each shard
    #[arg(required = true, value_name = "DIR", value_parser = files::path_argument())]
    shards: Vec<PathBuf>,
    /// The folder for the whole [default: out/NAME, or the next free out/NAME-2, ...]
    #[arg(short, long, value_name = "DIR", value_parser = files::path_argument())]
    out: Option<PathBuf>,
    /// Replace the run that is in that folder
    #[arg(long)]
    force: bool,
}

pub fn merge(args: &Args) -> Result<bool> {
    let experiment = Report::read(&args.shards[0])?.experiment;
    let mut runs: Vec<Run> = Vec::new();
    for folder in &args.shards {
        let (shard, name) = (Report::read(folder)?, folder.display());
        if !shard.experiment.same_as(&experiment) {
            refuse!("{name} and {} differ in their manifest or arguments", args.shards[0].display());
        }
        for run in shard.runs.into_iter().filter(|run| !run.provenance.arms.is_empty()) {
            if let Some(problem) = runs.iter().find_map(|other| conflict(&run, other)) {
                refuse!("{name} cannot join the other shards: {problem}");
            }
            runs.push(run);
        }
    }
    if let Some(arm) = experiment.arms.iter().find(|arm| !runs.iter().any(|run| run.covers(&arm.name))) {
        refuse!("the shard with `{}` is missing", arm.name);
    }
    let folder = Destination { out: args.out.clone(), resume: false, force: args.force }
        .folder(&files::slug(&experiment.name))?;
    let report = Report::new(experiment, runs);
    report.write(&folder)?;
    run::conclude(&report, &folder)
}

fn conflict(run: &Run, other: &Run) -> Option<String> {
    let (ours, theirs) = (&run.provenance, &other.provenance);
    // Each job of a matrix builds for itself, so the commit decides where there is one.
    let source = |run: &Run| {
        let build = run.provenance.programs.get("head")?;
        build.commit.clone().filter(|_| build.dirty == Some(false)).or(build.sha256.clone())
    };
    let twice = ours.arms.iter().find(|arm| other.covers(arm)).map(|arm| format!("`{arm}` is in two of them"));
    let model = ours.models.iter().find(|(name, id)| theirs.models.get(*name).is_some_and(|other| other != *id));
    let input = ours.inputs.iter().find(|(name, id)| theirs.inputs.get(*name).is_some_and(|other| other != *id));
    let file = model.map(|(name, _)| name).or(input.map(|(name, _)| name));
    twice
        .or(file.map(|name| format!("their files of {name} differ")))
        .or((source(run) != source(other)).then(|| "they come from different builds".to_owned()))
}
