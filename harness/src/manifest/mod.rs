//! Reads a manifest into an [`Experiment`].

mod arms;
mod commas;
mod counterparts;
mod overrides;
mod rules;
mod selector;
mod source;

pub use rules::TOLERANCE;

use crate::error::{BadInput, refuse};
use crate::experiment::{Experiment, Peer, Schedule};
use crate::host::{files, hash};
use crate::table::{Table, is_path};
use crate::{stock, version};
use anyhow::Result;
use selector::Selector;
use serde::Deserialize;
use serde_json::Value;
use source::{Source, join};
use std::path::{Path, PathBuf};

/// A manifest, and what the command line changes in it.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Request {
    #[arg(help = format!("A manifest's file, or the name of a stock one: {}", stock::names().collect::<Vec<_>>().join(", ")))]
    pub manifest: PathBuf,
    /// Use this model in every arm; given several times, the models are swept
    #[arg(short, long)]
    pub model: Vec<String>,
    /// Change a key, as in `repeats=3`, `kv=q8_0` or `prompt_tokens=512,4K` (a list is swept)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Keep only the arms of this name, or with KEY=VALUE[,VALUE]; names add up, and keys narrow
    #[arg(long, value_name = "NAME|KEY=VALUE")]
    pub only: Vec<String>,
}

/// Whether an experiment has a base build beside the head, and what it asks of their tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builds {
    Head,
    BaseWithSameTokens,
    BaseWithAnyTokens,
}

/// The top level as it is typed. Each table is checked where it is used.
#[derive(Default, Deserialize, serde::Serialize)]
#[serde(default, deny_unknown_fields)]
struct Manifest {
    /// Without it, the version is 1.
    format: Option<String>,
    name: Option<String>,
    hypothesis: String,
    model: Option<String>,
    stand_in: Option<bool>,
    repeats: Option<usize>,
    max_repeats: Option<usize>,
    samples_per_load: Option<usize>,
    share_loads: bool,
    time_limit: Option<f64>,
    warmup_prompt_tokens: Option<usize>,
    warmup_new_tokens: Option<usize>,
    references: Option<String>,
    baseline: Option<Value>,
    engine: Table,
    workload: Table,
    env: Table,
    sweep: Table,
    arm: Vec<Table>,
    oracle: Vec<Table>,
    gate: Vec<Table>,
    peer: Vec<Table>,
}

const MOST_REPEATS: usize = 1000;
const FALSE_ALARMS: f64 = 0.01;

pub fn load(request: &Request, builds: Builds) -> Result<Experiment> {
    load_with_largest(request, builds, None)
}

/// `largest` is the model that `{ model = "largest" }` picks. Until that is known, it picks the first.
pub fn load_with_largest(request: &Request, builds: Builds, largest: Option<&str>) -> Result<Experiment> {
    let path = stock::locate(&request.manifest)?;
    let text = files::read_text(&path)?;
    let (mut source, mut table) = Source::parse(&path.display().to_string(), &text)?;
    if let Some(format) = table.get("format") {
        version::MANIFEST.check(format).map_err(|problem| source.error("format", problem))?;
    }
    let overrides = overrides::apply(request, &mut source, &mut table)?;
    let manifest: Manifest = source.typed("", &table)?;
    let root = std::path::absolute(&path)?.parent().map(Path::to_owned).unwrap_or_default();

    let peers = peers(&manifest, &source)?;
    let mut grid = arms::expand(&manifest, &source, &peers, builds)?;
    let mut rules = rules::Rules::read(&manifest, &source, &grid, overrides.is_empty(), builds)?;
    grid.keep(&overrides::filter(&request.only, &grid.views)?)?;
    let asks_for_largest = rules.name_the_largest(largest.unwrap_or(&grid.arms[0].model));
    let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let mut experiment = Experiment {
        name: manifest.name.clone().unwrap_or_else(stem),
        hypothesis: manifest.hypothesis.clone(),
        manifest_sha256: hash::of_bytes(text.as_bytes()),
        overrides,
        schedule: schedule(&manifest, &source)?,
        peers: peers.into_iter().map(|(peer, _)| peer).collect(),
        references: references(&manifest, &root),
        stock_references: manifest.references.is_none(),
        root,
        asks_for_largest,
        ..Experiment::default()
    };
    rules.bind(grid, &mut experiment);
    Ok(experiment)
}

/// The folder that is named, or that of a checkout or of `init`, or else one beside the manifest.
fn references(manifest: &Manifest, root: &Path) -> PathBuf {
    let shared = root.join("../oracles/references");
    match &manifest.references {
        Some(folder) => files::resolve(root, folder),
        None if shared.is_dir() => shared,
        None => root.join("references"),
    }
}

fn schedule(manifest: &Manifest, source: &Source) -> Result<Schedule, BadInput> {
    let count = |key, given: Option<usize>, default, most| match given.unwrap_or(default) {
        count if (1..=most).contains(&count) => Ok(count),
        count => Err(source.error(key, format!("{key} = {count}: it must be from 1 to {most}"))),
    };
    let repeats = count("repeats", manifest.repeats, 5, MOST_REPEATS)?;
    let samples_per_load = count("samples_per_load", manifest.samples_per_load, 1, MOST_REPEATS)?.min(repeats);
    let limit = (40 * samples_per_load).min(MOST_REPEATS);
    let time_limit_s = manifest.time_limit.unwrap_or(3600.0);
    if !(time_limit_s > 0.0 && time_limit_s < 1e9) {
        return Err(source.error("time_limit", format!("time_limit = {time_limit_s}: give seconds, above zero")));
    }
    Ok(Schedule {
        repeats,
        max_repeats: count("max_repeats", manifest.max_repeats, limit, MOST_REPEATS)?.max(repeats),
        samples_per_load,
        share_loads: manifest.share_loads,
        time_limit_s,
        warmup_prompt_tokens: count("warmup_prompt_tokens", manifest.warmup_prompt_tokens, 128, 1 << 20)?,
        warmup_new_tokens: count("warmup_new_tokens", manifest.warmup_new_tokens, 8, 1 << 20)?,
        false_alarms: Some(FALSE_ALARMS),
    })
}

/// Each peer, with the arms that it runs.
fn peers(manifest: &Manifest, source: &Source) -> Result<Vec<(Peer, Selector)>> {
    let mut peers: Vec<(Peer, Selector)> = Vec::new();
    for (index, table) in manifest.peer.iter().enumerate() {
        let path = join("peer", index);
        let mut table = table.clone();
        let arms = selector(source, &join(&path, "arms"), table.remove("arms").as_ref())?.unwrap_or_default();
        let peer: Peer = source.typed(&path, &table)?;
        if peer.name == arms::OURS || peers.iter().any(|(other, _)| other.name == peer.name) {
            refuse!("{}", source.error(&path, format!("the name `{}` is taken; give the peer its own", peer.name)));
        }
        peer.check().map_err(|problem| source.error(&path, problem))?;
        peers.push((peer, arms));
    }
    Ok(peers)
}

fn selector(source: &Source, path: &str, value: Option<&Value>) -> Result<Option<Selector>, BadInput> {
    value.map(|value| Selector::try_from(value.clone()).map_err(|problem| source.error(path, problem))).transpose()
}

/// The keys of a table type, with their defaults.
fn defaults<T: Default + serde::Serialize>() -> Table {
    match serde_json::to_value(T::default()) {
        Ok(Value::Object(table)) => table,
        _ => Table::new(),
    }
}
