//! `strata-bench run`.

use super::destination::Destination;
use crate::console::note;
use crate::error::{BadInput, refuse};
use crate::evidence::Provenance;
use crate::experiment::{Against, Experiment, Kind, Program};
use crate::format::{count, number};
use crate::host::files;
use crate::host::machine::{self, Machine};
use crate::journal::{self, Journal};
use crate::manifest::{self, Builds};
use crate::model::{self, Models};
use crate::oracle::locate_commands;
use crate::oracle::reference::References;
use crate::programs::{self, Programs};
use crate::progress::Progress;
use crate::report::document::{self, Block};
use crate::report::{self, Report};
use crate::runner::Runner;
use crate::table::is_path;
use crate::workload::Library;
use crate::{inputs, interrupt};
use anyhow::{Result, anyhow};
use serde_json::json;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use strata_runtime::{Options, Plan};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: manifest::Request,
    #[command(flatten)]
    destination: Destination,
    /// Run one part of N, counted from 1; `merge` joins them
    #[arg(long, value_name = "I/N", value_parser = parse_shard)]
    shard: Option<(usize, usize)>,
    /// List the arms, and which will not fit, without running any
    #[arg(long)]
    dry_run: bool,
    /// Also time each kind of kernel, in one more sample of each arm
    #[arg(long)]
    profile: bool,
    /// The llama-server program for the manifest's peers
    #[arg(long, env = "LLAMA_SERVER", value_name = "PATH", value_parser = files::path_argument())]
    llama_server: Option<PathBuf>,
}

fn parse_shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(i, n)| i.trim().parse().ok().zip(n.trim().parse().ok()));
    numbers.filter(|(shard, count)| (1..=*count).contains(shard)).ok_or("expected I/N with I from 1 to N, such as 2/4")
}

pub fn run(args: &Args) -> Result<bool> {
    let experiment = manifest::load(&args.request, Builds::Head)?;
    let suffix = args.shard.map(|(shard, count)| format!("-shard-{shard}-of-{count}")).unwrap_or_default();
    let name = files::slug(&experiment.name) + &suffix;
    let folder = (!args.dry_run).then(|| args.destination.folder(&name)).transpose()?;
    let experiment = with_sizes(experiment, &args.request, Builds::Head)?;
    let (shard, count) = args.shard.unwrap_or((1, 1));
    let arms = experiment.shard(shard - 1, count);
    if arms.is_empty() {
        note!("Shard {shard} of {count} has no arms, as those that are compared stay together.");
    }
    let Some(folder) = folder else { return dry_run(&experiment, &arms).map(|()| true) };
    let mut programs = Programs::default();
    programs.add_build("head", &std::env::current_exe()?)?;
    programs.add_peers(&experiment, &arms, args.llama_server.as_deref())?;
    let report = execute(experiment, arms, &programs, &folder, args.destination.resume, args.profile)?;
    conclude(&report, &folder).inspect(|_| advise(&report))
}

/// The experiment again, if it asks for the largest model. That takes fetching them all.
pub fn with_sizes(experiment: Experiment, request: &manifest::Request, builds: Builds) -> Result<Experiment> {
    if !experiment.asks_for_largest {
        return Ok(experiment);
    }
    let models = model::open_all(&experiment, &experiment.shard(0, 1))?;
    let largest = experiment.arms.iter().rev().max_by_key(|arm| models[&arm.model].bytes);
    manifest::load_with_largest(request, builds, largest.map(|arm| &*arm.model))
}

/// Runs some arms of an experiment to the end, and writes the report.
pub fn execute(
    experiment: Experiment,
    arms: Vec<String>,
    programs: &Programs,
    folder: &Path,
    resume: bool,
    profile: bool,
) -> Result<Report> {
    let machine = Machine::describe();
    check_gpu(&experiment, &arms, &machine)?;
    let references = References::of(&experiment)?;
    let models = model::open_all(&experiment, &arms)?;
    let library = rehearse(&experiment, &arms, &models)?;
    let ids = models.iter().map(|(name, model)| Ok((name.clone(), model.id()?))).collect::<Result<_>>()?;
    let provenance = Provenance {
        started: machine::now(),
        machine,
        programs: programs.builds.clone(),
        models: ids,
        inputs: inputs::digests(&experiment, &arms, &library)?,
        environment: inputs::environment(),
        arms: arms.into_iter().collect(),
    };
    if resume && journal::is_finished(folder) {
        return finished(folder, &experiment, &provenance);
    }
    let mut journal = Journal::open(folder, &experiment, provenance, resume)?;
    let advice = format!("What was measured is kept in {}; to go on, run the command with --resume.", folder.display());
    interrupt::watch(format!("Interrupted. {advice}"))?;
    let (models, references, progress) = (&models, &references, Progress::new());
    Runner { experiment: &experiment, models, programs, references, library, journal: &mut journal, progress, profile }
        .run()
        .and_then(|()| journal.finish())
        .map_err(|error| if error.is::<BadInput>() { error } else { anyhow!("{error:#}\n{advice}") })
}

/// The report of a run that is resumed after its end.
fn finished(folder: &Path, experiment: &Experiment, now: &Provenance) -> Result<Report> {
    let (report, name) = (Report::read(folder)?, folder.display());
    if !report.experiment.same_as(experiment) || report.earlier.is_some() {
        refuse!("{name} holds a finished run of another experiment; choose another --out");
    }
    if let Some(what) = report.runs.iter().find_map(|run| now.change_since(&run.provenance)) {
        refuse!("{name} holds a finished run, and {what} changed since; choose another --out, or use --force");
    }
    Ok(Report { experiment: experiment.clone(), ..report })
}

/// Refuses a run that is all for a GPU on a machine with none, before a model of many GiB is fetched for it.
fn check_gpu(experiment: &Experiment, arms: &[String], machine: &Machine) -> Result<()> {
    let mut arms = experiment.named(arms).peekable();
    if arms.peek().is_none_or(|first| is_path("model", &first.model)) {
        return Ok(());
    }
    let driver = |names: &str| ["cuda", "vulkan"].into_iter().find(|driver| names.contains(driver));
    let drivers: Option<Vec<_>> = arms.map(|arm| driver(arm.engine.get("device")?.as_str()?)).collect();
    if let Some(drivers) = drivers.filter(|_| machine.gpus.is_empty()) {
        // NVML may be missing where CUDA works, so the engine has the last word. A preset's plan fetches nothing.
        let options: Options = serde_json::from_value(json!({ "model": "synth:llama-small", "device": drivers[0] }))?;
        if let Err(error) = Plan::new(&options) {
            refuse!("{} runs on a GPU, and cannot start: {error}", experiment.name);
        }
    }
    Ok(())
}

/// Prints a report's tables and verdict.
pub fn conclude(report: &Report, folder: &Path) -> Result<bool> {
    report.print();
    note!("The report is {}", folder.join(report::WHOLE).display());
    if report.assessment.all_refused() {
        refuse!("every arm was refused");
    }
    Ok(report.assessment.failures.is_empty())
}

/// Prints the commands that locate what the oracles of a run saw. A stored report lacks the folder of its paths.
pub fn advise(report: &Report) {
    let commands: Vec<_> = report.runs.iter().flat_map(|run| locate_commands(&report.experiment, run)).collect();
    if !commands.is_empty() {
        note!("To locate what failed:\n  {}", commands.join("\n  "));
    }
}

/// Makes a prompt of every workload and oracle, so that a missing or short file is found before anything runs.
fn rehearse(experiment: &Experiment, arms: &[String], models: &Models) -> Result<Library> {
    let mut library = Library::new(&experiment.root);
    let mut tried = HashSet::new();
    for arm in experiment.named(arms) {
        library.script(&models[&arm.model], &arm.workload, 0)?;
        for check in experiment.checks.with(&arm.name).filter(|check| check.against != Against::Recording) {
            let oracle = &experiment.oracles[check.oracle];
            if !tried.insert((check.oracle, &arm.model)) {
                continue;
            } else if oracle.kind == Kind::Task {
                oracle.task(&mut library)?;
            } else {
                oracle.prompt(&mut library, &models[&arm.model], oracle.prompts - 1)?;
            }
        }
    }
    Ok(library)
}

fn dry_run(experiment: &Experiment, arms: &[String]) -> Result<()> {
    let models = model::open_all(experiment, arms)?;
    let mut library = rehearse(experiment, arms, &models)?;
    let mut rows =
        vec![["arm", "fits", "device", "context", "VRAM MiB", "RAM MiB", "KV MiB"].map(str::to_owned).to_vec()];
    let (mut reasons, mut plans) = (Vec::new(), HashMap::new());
    for arm in experiment.named(arms) {
        let (model, mut row) = (&models[&arm.model], vec![arm.name.clone()]);
        let needed = library.script(model, &arm.workload, 0)?.context();
        let options: Options = serde_json::from_value(programs::options(experiment, arm, model).into())
            .map_err(|error| BadInput(format!("{}: {error}", arm.name)))?;
        let plan = (arm.program == Program::Head).then(|| {
            match &*plans.entry(arm.setup).or_insert_with(|| Plan::new(&options)) {
                Ok(plan) if plan.max_context < needed => {
                    Err(format!("the workload needs a context of {needed}, and it has {}", plan.max_context))
                }
                plan => plan.clone().map_err(|error| error.to_string()),
            }
        });
        match plan {
            None => row.push("unknown".to_owned()),
            Some(Ok(plan)) => {
                row.extend(["yes".to_owned(), plan.device.to_string(), plan.max_context.to_string()]);
                row.extend([plan.vram_mib, plan.ram_mib, plan.kv_mib].map(number));
            }
            Some(Err(why)) => {
                row.push("no".to_owned());
                reasons.push(format!("`{}`: {why}", arm.name));
            }
        }
        rows.push(row);
    }
    let size = format!("{}, with {} of each.", count(arms.len(), "arm"), count(experiment.schedule.repeats, "repeat"));
    document::print(&[Block::Table(rows), Block::List(reasons), Block::Text(size)]);
    Ok(())
}
