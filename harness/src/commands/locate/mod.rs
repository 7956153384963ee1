//! `strata-bench locate`: the first operation that leaves the truth, or that differs between two settings.

mod plot;

use super::destination::{Destination, check_free};
use crate::console::note;
use crate::error::{BadInput, Stop, refuse};
use crate::executor::inspect::{Inspect, Sequence};
use crate::executor::worker_client::Worker;
use crate::executor::{Executor, Request};
use crate::experiment::{Kind, Oracle, Prompt};
use crate::format::{cell, fraction};
use crate::host::files;
use crate::model::Model;
use crate::oracle::truth;
use crate::report::document::{self, Block};
use crate::table::Table;
use crate::workload::Library;
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use strata_oracles::truth::{Difference, Place, Role};
use strata_runtime::Options;
use strata_text::Token;

const TABLE: &str = "operations.csv";
const PLOT: &str = "layers.svg";

/// The user is there to interrupt a worker that takes too long.
const NO_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    /// Compare with the same settings but for this option, or `env.NAME`, and not with the truth; no value is the default
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    against: Vec<(String, String)>,
    /// An environment variable for the engine
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// What the prompts are made of [default: text]
    #[arg(long, value_name = "text|scattered|runs", value_parser = |name: &str| serde_json::from_value::<Prompt>(name.into()))]
    prompt: Option<Prompt>,
    /// The text, in place of the built-in one
    #[arg(long, value_name = "FILE")]
    file: Option<String>,
    /// How many prompts
    #[arg(long, value_name = "N", default_value_t = Oracle::default().prompts)]
    prompts: usize,
    /// The length of the longest
    #[arg(long, value_name = "N", default_value_t = Oracle::default().prompt_tokens)]
    prompt_tokens: usize,
    /// The tokens decoded after each
    #[arg(long, value_name = "N", default_value_t = Oracle::default().new_tokens)]
    new_tokens: usize,
    /// Picks other prompts
    #[arg(long, value_name = "N", default_value_t)]
    seed: u64,
    /// About how long the naive operations may take; with too little, only some blocks are judged
    #[arg(long, value_name = "S", default_value_t = Oracle::default().seconds)]
    seconds: f64,
    /// The folder for the plot and the table [default: out/locate, or the next free out/locate-2, ...]
    #[arg(short, long, value_name = "DIR", value_parser = files::path_argument())]
    out: Option<PathBuf>,
    /// Replace the plot and the table in the folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    options: Options,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    pair.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).ok_or("expected a name, `=` and a value")
}

/// An engine's options and environment.
#[derive(Clone)]
struct Setting {
    options: Table,
    env: BTreeMap<String, String>,
}

impl Setting {
    fn changed(&self, changes: &[(String, String)]) -> Result<Self> {
        let mut other = self.clone();
        for (key, value) in changes {
            match (key.strip_prefix("env."), key.trim_start_matches('-').replace('-', "_")) {
                (Some(name), _) if value.is_empty() => drop(other.env.remove(name)),
                (Some(name), _) => drop(other.env.insert(name.to_owned(), value.clone())),
                (None, key) if key == "model" || !self.options.contains_key(&key) => {
                    refuse!(
                        "--against takes an option of the engine other than the model, such as threads=1, and not `{key}`"
                    )
                }
                (None, key) if value.is_empty() => drop(other.options.remove(&key)),
                (None, key) => drop(other.options.insert(key, value.parse().unwrap_or_else(|_| Value::from(&**value)))),
            }
        }
        let options = serde_json::from_value::<Options>(other.options.clone().into()).map_err(|it| it.to_string());
        options
            .and_then(|it| it.check().map_err(|it| it.to_string()))
            .map_err(|why| BadInput(format!("--against: {why}")))?;
        Ok(other)
    }

    fn start(&self, scratch: &Path) -> Result<Worker, Stop> {
        let mut command = Command::new(std::env::current_exe().map_err(Stop::failed)?);
        command.envs(&self.env);
        let mut worker = Worker::start(command, &scratch.join("log"), Instant::now() + NO_LIMIT)?;
        worker.load(self.options.clone()).map(|_| worker)
    }
}

/// What was measured of one operation.
struct Measured {
    place: Place,
    /// Its worst row's error, as a share of that row's root mean square.
    error: f64,
    /// What the plot shows: its share of its allowance, or between two settings the error.
    height: f64,
    is_wrong: bool,
    position: Option<usize>,
}

struct Located {
    passes: bool,
    words: Vec<String>,
    operations: Vec<Measured>,
}

pub fn locate(args: &Args) -> Result<bool> {
    let Args { prompt, prompts, prompt_tokens, new_tokens, seed, seconds, force, .. } = *args;
    let (file, kind) = (args.file.clone(), Kind::Truth);
    let oracle = Oracle { kind, prompt, file, prompts, prompt_tokens, new_tokens, seed, seconds, ..Oracle::default() };
    oracle.check().map_err(BadInput)?;
    args.options.check().map_err(|error| BadInput(error.to_string()))?;
    let folder = Destination { out: args.out.clone(), resume: false, force }.folder("locate")?;
    if !force {
        check_free(&folder, &[TABLE, PLOT])?;
    }
    let mut ours = Setting {
        options: serde_json::from_value(serde_json::to_value(&args.options)?)?,
        env: args.env.iter().cloned().collect(),
    };
    let mut theirs = ours.changed(&args.against)?;
    let (model, mut library) = (Model::open(&args.options.model)?, Library::new(Path::new("")));
    for setting in [&mut ours, &mut theirs] {
        setting.options.insert("model".to_owned(), model.paths[0].display().to_string().into());
    }
    let prompts = (0..prompts).map(|index| oracle.prompt(&mut library, &model, index)).collect::<Result<_>>()?;

    // The results of one setting are far larger than a temporary folder in RAM may be.
    std::fs::create_dir_all(files::cache())?;
    let scratch = tempfile::Builder::new().prefix("locate-").tempdir_in(files::cache())?;
    let located = match args.against.is_empty() {
        true => against_truth(&ours, &oracle, prompts, scratch.path()),
        false => between([&ours, &theirs], &oracle, prompts, scratch.path()),
    };
    let located = match located {
        Err(Stop::Refused(why)) => refuse!("{why}"),
        located => located?,
    };
    let plot = plot::by_layer(&located.operations, args.against.is_empty(), &args.options.model)?;
    files::write_together(&[
        (folder.join(TABLE), table(&located.operations)?),
        (folder.join(PLOT), plot.into_bytes()),
    ])?;
    let verdict = if located.passes { "Nothing found." } else { "Found:" };
    document::print(&[Block::Text(verdict.to_owned()), Block::List(located.words)]);
    note!("The plot is {}, beside {TABLE}", folder.join(PLOT).display());
    Ok(located.passes)
}

fn against_truth(
    setting: &Setting,
    oracle: &Oracle,
    prompts: Vec<Vec<Token>>,
    scratch: &Path,
) -> Result<Located, Stop> {
    note!("Judging each operation by its naive form, for up to about {} seconds.", oracle.seconds);
    let findings = truth::examine(&mut setting.start(scratch)?, oracle, prompts)?;
    let operations = findings.operations.iter().map(|it| Measured {
        place: it.place.clone(),
        error: it.error.worst,
        height: it.share(),
        is_wrong: !it.passes(),
        position: (!it.passes()).then_some(it.position),
    });
    Ok(Located { passes: findings.passes(), words: truth::describe(&findings), operations: operations.collect() })
}

/// The two engines are never loaded at once, since each may want all the memory.
fn between(
    [ours, theirs]: [&Setting; 2],
    oracle: &Oracle,
    prompts: Vec<Vec<Token>>,
    scratch: &Path,
) -> Result<Located, Stop> {
    let request = |prompt: &Vec<Token>| Request { digests: true, ..Request::new(prompt.clone(), oracle.new_tokens) };
    let trace = |worker: &mut Worker, number: usize, sequence: Sequence, role| {
        worker.inspect::<Vec<Difference>>(Inspect::Differences {
            sequence,
            path: scratch.join(number.to_string()),
            role,
        })
    };
    note!("Tracing the first setting.");
    let (mut worker, mut firsts) = (ours.start(scratch)?, Vec::new());
    for (prompt, number) in prompts.iter().zip(1..) {
        let reply = worker.generate(&[request(prompt)])?.swap_remove(0);
        let sequence = Sequence { tokens: [&prompt[..], &reply.tokens].concat(), prompt: prompt.len() };
        trace(&mut worker, number, sequence.clone(), Role::Save)?;
        firsts.push((sequence, reply.digests));
    }
    drop(worker);

    note!("Tracing the second setting.");
    let (mut worker, mut operations, mut untraced) = (theirs.start(scratch)?, Vec::new(), None);
    for ((prompt, (sequence, digests)), number) in prompts.iter().zip(firsts).zip(1..) {
        let reply = worker.generate(&[request(prompt)])?.swap_remove(0);
        let step = digests.iter().zip(&reply.digests).position(|(a, b)| a != b);
        untraced = untraced.or(step.map(|step| (step, number)));
        operations = trace(&mut worker, number, sequence, Role::Compare)?;
        // All that follows the first difference differs, even in an earlier block: decode reads what the prompt left.
        let first = operations.iter().filter(|it| it.position.is_some()).min_by_key(|it| (it.position, it.place.index));
        if let Some(Difference { place, position: Some(position), worst }) = first {
            let size = if *worst == f64::MAX {
                "by no finite amount".to_owned()
            } else {
                format!("by up to {}%", fraction(100.0 * worst))
            };
            let words = vec![format!("{place}, differs from position {position} of prompt {number}: {size}")];
            return Ok(Located {
                passes: false,
                words,
                operations: operations.into_iter().map(Measured::from).collect(),
            });
        }
    }
    let mut words = vec![format!("{} operations have the same bits in both settings", operations.len())];
    words.extend(untraced.map(|(step, number)| {
        format!("but the logits differ from step {step} of prompt {number} when nothing is traced: look at drafts, sampling or kernels that overlap")
    }));
    Ok(Located { passes: untraced.is_none(), words, operations: operations.into_iter().map(Measured::from).collect() })
}

impl From<Difference> for Measured {
    fn from(Difference { place, position, worst }: Difference) -> Self {
        Self { place, error: worst, height: worst, is_wrong: position.is_some(), position }
    }
}

fn table(operations: &[Measured]) -> Result<Vec<u8>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["block", "operation", "tensor", "kernels", "error", "wrong", "position"])?;
    for Measured { place, error, is_wrong, position, .. } in operations {
        let (tensor, kernels) =
            (cell(place.tensor.as_deref().unwrap_or_default()), ["prompt", "decode"][usize::from(place.decode)]);
        table.serialize((place.layer, &place.name, tensor, kernels, error, is_wrong, position))?;
    }
    Ok(table.into_inner()?)
}
