//! A manifest with nothing left open: every arm, and every comparison between two of them.

mod oracle;
mod workload;

pub use oracle::{Kind, Oracle};
pub use workload::{MOST_TOKENS, PageCache, Prompt, Sampling, Workload};

use crate::indexed::{Indexed, keyed};
use crate::metric::Metric;
use crate::table::Table;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

/// What is to be measured and judged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Experiment {
    pub name: String,
    pub hypothesis: String,
    pub manifest_sha256: String,
    /// The arguments that changed the manifest.
    pub overrides: Vec<String>,
    pub schedule: Schedule,
    pub arms: Indexed<Arm>,
    pub peers: Vec<Peer>,
    pub oracles: Vec<Oracle>,
    pub checks: Indexed<Check>,
    pub bounds: Vec<Bound>,
    /// The metrics on which two builds are compared, each with the change that counts as none.
    pub tolerances: BTreeMap<Metric, f64>,
    /// The folder to which the manifest's paths are relative.
    #[serde(skip)]
    pub root: PathBuf,
    /// The folder of recorded references.
    #[serde(skip)]
    pub references: PathBuf,
    /// Whether the built-in references count too, as they do unless the manifest names its folder.
    #[serde(skip)]
    pub stock_references: bool,
    /// Whether a selector asks for the largest model, which is known only once the models are fetched.
    #[serde(skip)]
    pub asks_for_largest: bool,
}

keyed!(Arm, String, |it| it.name.clone());
keyed!(Check, String, |it| it.arm.clone());

impl Experiment {
    pub fn arm(&self, name: &str) -> Option<&Arm> {
        self.arms.with(name).next()
    }

    /// The arms that have these names.
    pub fn named<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a Arm> {
        names.iter().filter_map(|name| self.arm(name))
    }

    /// The keys that vary between arms.
    pub fn keys(&self) -> Vec<&str> {
        let mut keys = Vec::new();
        for key in self.arms.iter().flat_map(|arm| arm.settings.keys()) {
            if !keys.contains(&key.as_str()) {
                keys.push(key.as_str());
            }
        }
        keys
    }

    /// Whether both are the same experiment, wherever their manifests lay.
    pub fn same_as(&self, other: &Self) -> bool {
        serde_json::to_value(self).ok() == serde_json::to_value(other).ok()
    }

    /// The arms of one of `count` shards, counted from 0. Arms that are compared stay together.
    pub fn shard(&self, shard: usize, count: usize) -> Vec<String> {
        let mut ties: Vec<(&String, &String)> = Vec::new();
        for arm in &self.arms {
            ties.extend(arm.baseline.iter().chain(&arm.base).map(|other| (&arm.name, other)));
        }
        ties.extend(self.checks.iter().filter_map(|check| Some((&check.arm, check.against.arm()?))));
        ties.extend(self.bounds.iter().filter_map(|bound| Some((&bound.arm, bound.against.as_ref()?))));
        let places: HashMap<_, _> = self.arms.iter().map(|arm| &arm.name).zip(0..).collect();
        // Each arm points to an earlier one of its group, and the first to itself.
        let mut earlier: Vec<usize> = (0..self.arms.len()).collect();
        let first = |earlier: &mut [usize], mut at: usize| {
            while earlier[at] != at {
                (earlier[at], at) = (earlier[earlier[at]], earlier[at]);
            }
            at
        };
        for (&a, &b) in ties.into_iter().filter_map(|(a, b)| places.get(a).zip(places.get(b))) {
            let (a, b) = (first(&mut earlier, a), first(&mut earlier, b));
            earlier[a.max(b)] = a.min(b);
        }
        let groups: HashMap<_, _> = (0..earlier.len()).filter(|&at| earlier[at] == at).zip(0usize..).collect();
        let taken = (0..self.arms.len()).filter(|&at| groups[&first(&mut earlier, at)] % count == shard);
        taken.map(|at| self.arms[at].name.clone()).collect()
    }
}

/// How often and in what order arms run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Schedule {
    pub repeats: usize,
    /// How far a gate goes while it is unsure.
    pub max_repeats: usize,
    pub samples_per_load: usize,
    /// Whether arms that differ only in their workload run in one process.
    pub share_loads: bool,
    /// For one arm in one round, loading included.
    pub time_limit_s: f64,
    pub warmup_prompt_tokens: usize,
    pub warmup_new_tokens: usize,
    /// The most that the chance may be that a gate calls an equal build slower. A report without it had no such bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub false_alarms: Option<f64>,
}

impl Schedule {
    /// The numbers of rounds after which a gate judges. Each look is a chance of a false alarm, so they double.
    pub fn looks(&self) -> Vec<usize> {
        let first = self.repeats.div_ceil(self.samples_per_load.max(1)).max(1);
        let last = self.max_repeats / self.samples_per_load.max(1);
        std::iter::successors(Some(first), |&rounds| (rounds < last).then(|| last.min(2 * rounds))).collect()
    }
}

/// One combination of a program, a model, options and a workload.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arm {
    pub name: String,
    /// The values of the keys that vary.
    pub settings: Table,
    pub program: Program,
    pub model: String,
    /// Whether the weights are seeded rather than trained.
    pub stand_in: bool,
    /// The options that the manifest gives, and no defaults: an older build knows fewer.
    pub engine: Table,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    pub workload: Workload,
    /// Shared by arms that differ only in their workload.
    pub setup: usize,
    /// The arm of which its figures are shown as percentages.
    pub baseline: Option<String>,
    /// In a gate, the same arm on the base build.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
}

impl Arm {
    /// A text that is the same for arms that differ only in their workload.
    pub fn load(&self) -> String {
        format!("{:?}", (&self.program, &self.model, BTreeMap::from_iter(&self.engine), &self.env))
    }

    /// Whether the engine writes something when it shuts down. Otherwise killing it is quicker.
    pub fn saves_on_exit(&self) -> bool {
        ["expert_profile", "park_dir"].iter().any(|key| self.engine.contains_key(*key))
    }

    /// Whether its options give the model other positions than its file does, so that no recording fits.
    pub fn is_stretched(&self) -> bool {
        self.engine.contains_key("rope_scale")
    }

    /// The name of its KV format.
    pub fn kv(&self) -> &str {
        self.engine.get("kv").and_then(serde_json::Value::as_str).unwrap_or("f16")
    }
}

/// What runs an arm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    #[default]
    Head,
    Base,
    Peer(String),
}

/// Another engine: a llama-server that the harness starts, or an OpenAI-compatible server that is running.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Peer {
    pub name: String,
    pub server: Option<String>,
    /// Whether the arm's options become flags.
    pub map: bool,
    pub flags: Vec<String>,
    pub url: Option<String>,
    /// The model's name at `url`.
    pub model: Option<String>,
    /// The environment variable that holds the key for `url`.
    pub api_key_env: Option<String>,
}

impl Default for Peer {
    fn default() -> Self {
        let name = "llama.cpp".to_owned();
        Self { name, server: None, map: true, flags: Vec::new(), url: None, model: None, api_key_env: None }
    }
}

impl Peer {
    pub fn check(&self) -> Result<(), &'static str> {
        match &self.url {
            Some(url) if !url.starts_with("http://") && !url.starts_with("https://") => {
                Err("`url` must start with http:// or https://")
            }
            Some(url) if url.contains('@') => Err("`url` goes into the report, so give a key through `api_key_env`"),
            Some(_) if self.server.is_some() || !self.flags.is_empty() => {
                Err("a peer has either a `url`, or a `server` and its `flags`")
            }
            None if self.model.is_some() || self.api_key_env.is_some() => Err("`model` and `api_key_env` need a `url`"),
            _ => Ok(()),
        }
    }
}

/// One oracle on one arm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// The oracle's place in [`Experiment::oracles`].
    pub oracle: usize,
    pub arm: String,
    pub against: Against,
    pub required: bool,
}

/// What an oracle compares an arm with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Against {
    Recording,
    /// The naive operations.
    Truth,
    Arm(String),
    /// An arm that the experiment does not have.
    Absent,
}

impl Against {
    pub fn arm(&self) -> Option<&String> {
        match self {
            Self::Arm(name) => Some(name),
            _ => None,
        }
    }
}

/// One `[[gate]]` on one arm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bound {
    pub metric: Metric,
    pub arm: String,
    pub against: Option<String>,
    pub limits: Limits,
}

/// Limits on a figure, and on its ratio to another arm's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub min_ratio: Option<f64>,
    pub max_ratio: Option<f64>,
}

impl Limits {
    pub fn is_relative(&self) -> bool {
        self.min_ratio.is_some() || self.max_ratio.is_some()
    }
}
