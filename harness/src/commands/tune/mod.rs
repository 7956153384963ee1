//! `strata-bench tune`: the fastest settings for this machine and model.

mod candidates;
mod race;
mod trials;

use super::destination::Destination;
use crate::console::{note, say};
use crate::error::{BadInput, refuse};
use crate::experiment::{Prompt, Workload};
use crate::format::{change, estimate, quoted};
use crate::host::files;
use crate::model::Model;
use crate::report::document::{self, Block};
use crate::table::{Table, flag, is_path};
use crate::workload::Library;
use anyhow::Result;
use race::{Entrant, LEAST_GAIN};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use strata_runtime::Options;
use trials::Trials;

#[derive(clap::Args)]
pub struct Args {
    /// The work to be fast at
    #[arg(long = "for", value_enum, ignore_case = true, default_value = "chat")]
    work: Work,
    /// The file for `strata serve --config`
    #[arg(short, long, value_name = "FILE.toml", value_parser = files::path_argument())]
    out: PathBuf,
    /// Replace that file
    #[arg(long)]
    force: bool,
    /// How long it may take, once the model is on disk
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: u32,
    /// The most that a lossy KV format may cost, as the mean KL divergence from f16; 0 keeps f16
    #[arg(long, value_name = "NATS", default_value_t = 0.01)]
    max_kl: f64,
    /// Text like your prompts, in place of the built-in prose and code
    #[arg(long, value_name = "FILE", value_parser = files::path_argument())]
    file: Option<PathBuf>,
    /// The length of a first prompt, in place of the work's own
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// The length of a reply, in place of the work's own
    #[arg(long, value_name = "N")]
    new_tokens: Option<usize>,
    /// Options that are given are kept, and not searched.
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Work {
    /// Short prompts and long replies
    Chat,
    /// A long prompt, then turns that add to it
    Agent,
    /// Many requests at once
    Batch,
}

impl Args {
    /// The options that differ from the defaults, with every path absolute.
    fn given(&self) -> Result<Table> {
        self.options.check().map_err(|error| BadInput(error.to_string()))?;
        let [Value::Object(mut given), defaults] = [&self.options, &Options::default()].map(|it| serde_json::json!(it))
        else {
            unreachable!("options are a table")
        };
        given.retain(|key, value| *value != defaults[key]);
        for (key, value) in &mut given {
            if let Some(path) = value.as_str().filter(|text| is_path(key, text)) {
                *value = std::path::absolute(files::resolve(Path::new(""), path))?.display().to_string().into();
            }
        }
        if self.work == Work::Batch {
            given.entry("parallel").or_insert(8.into());
        }
        Ok(given)
    }

    fn workload(&self, text: &str) -> Result<Workload> {
        let (prompt_tokens, new_tokens, turns, turn_tokens, streams) = match self.work {
            Work::Chat => (512, 256, 2, 64, 1),
            Work::Agent => (4096, 128, 3, 512, 1),
            Work::Batch => (256, 128, 1, 1, self.options.parallel.unwrap_or(8)),
        };
        let mut workload = Workload {
            prompt_tokens: self.prompt_tokens.unwrap_or(prompt_tokens),
            new_tokens: self.new_tokens.unwrap_or(new_tokens),
            turns,
            turn_tokens,
            streams,
            ..Workload::default()
        };
        // Only runs of ids give a stand-in the routing and the drafts of a trained model.
        if self.file.is_some() || !self.options.model.starts_with("synth:") {
            (workload.prompt, workload.file) = (Prompt::Text, Some(text.to_owned()));
            // Greedy text loops, which would flatter drafts and the expert cache.
            (workload.temperature, workload.top_k) = (0.7, 40);
        }
        workload.check().map_err(|(_, problem)| BadInput(problem))?;
        Ok(workload)
    }

    fn check(&self) -> Result<()> {
        if self.max_kl.is_nan() || self.max_kl < 0.0 {
            refuse!("--max-kl is {}, but must be a number from 0 up", self.max_kl);
        }
        if self.out.is_dir() {
            refuse!("{} is a folder; give --out the name of a file, such as tuned.toml", self.out.display());
        }
        if self.out.symlink_metadata().is_ok() && !self.force {
            refuse!("{} exists; choose another --out, or replace it with --force", self.out.display());
        }
        let folder = std::path::absolute(&self.out)?.parent().map(Path::to_owned).unwrap_or_default();
        let writable = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        writable.map_err(|error| BadInput(format!("cannot write {}: {error}", self.out.display())))?;
        Ok(())
    }
}

pub fn tune(args: &Args) -> Result<bool> {
    args.check()?;
    let (mut given, scratch) = (args.given()?, tempfile::tempdir()?);
    let text = std::path::absolute(args.file.clone().map_or_else(crate::stock::all_texts, Ok)?)?.display().to_string();
    let workload = args.workload(&text)?;
    let model = Model::open(given["model"].as_str().unwrap_or_default())?;
    // The reports need its hash, which is cached from here on.
    model.id()?;
    let reports = Destination::default().folder("tune")?;
    let mut trials = Trials {
        model: &model,
        given: given.clone(),
        workload,
        library: Library::new(Path::new("")),
        scratch: scratch.path(),
        reports: &reports,
        deadline: Instant::now() + Duration::from_secs(args.time_limit.into()),
        limit: args.time_limit.into(),
        bound: (text, args.max_kl),
        defaults: Default::default(),
    };
    let plan = trials.probe(args.prompt_tokens.is_none() && args.new_tokens.is_none())?;
    let dimensions = candidates::dimensions(&trials.options(&Table::new()), &plan, args.max_kl > 0.0);
    let entrants = race::run(dimensions, &mut trials)?;

    let mut outcome = "Nothing that was tried beats the defaults.".to_owned();
    if let Some(winner) = entrants.first().filter(|entrant| entrant.dropped.is_none()) {
        let ratio = trials.confirm(&winner.changes)?;
        let (name, time) = (winner.name(), estimate(&ratio, change));
        outcome = if ratio.value <= 1.0 - LEAST_GAIN && ratio.interval.is_some_and(|interval| interval.high < 1.0) {
            given.extend(winner.changes.clone());
            format!("`{name}` beats the defaults: on fresh prompts its time is {time}.")
        } else {
            format!("{outcome} `{name}` led the search, but on fresh prompts its time is {time}.")
        };
    }
    let header = format!("# By `strata-bench tune --for {}`, on {}.\n# {outcome}\n", args.work, trials.device());
    files::write(&args.out, header + &toml::to_string(&given)?)?;
    let work = format!("Each sample had {}.", trials.describe());
    document::print(&[Block::Text(work), ranking(&entrants), Block::Text(outcome)]);
    let flags: Vec<_> = given.iter().filter_map(|(key, value)| Some(quoted(&flag(key, value)?))).collect();
    say!("\nstrata serve {}", flags.join(" "));
    say!("strata serve --config {}", quoted(&args.out.display().to_string()));
    if reports.exists() {
        note!("\nThe evidence is in {}", reports.display());
    }
    Ok(true)
}

fn ranking(entrants: &[Entrant]) -> Block {
    let header = ["setting", "time against the defaults", "rounds", "outcome"].map(str::to_owned).to_vec();
    let rows = entrants.iter().map(|entrant| {
        let outcome = [entrant.dropped.as_deref().or(Some("led the search")), entrant.remark.as_deref()];
        vec![
            entrant.name(),
            entrant.ratio().map(change).unwrap_or_default(),
            entrant.ratios.len().to_string(),
            format!("{:.120}", outcome.into_iter().flatten().collect::<Vec<_>>().join("; ")),
        ]
    });
    Block::Table([header].into_iter().chain(rows).collect())
}
