//! What a run observes, before anything is computed from it.

use crate::error::Stop;
use crate::host::machine::Machine;
use crate::metric::{Metric, Metrics};
use crate::oracle::Finding;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Where a run came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// In UTC.
    pub started: String,
    pub machine: Machine,
    /// By `head`, `base` or a peer's name.
    pub programs: BTreeMap<String, Build>,
    /// By the name in the manifest.
    pub models: BTreeMap<String, ModelId>,
    /// The arms that it covers: all of them, unless it is a shard.
    pub arms: Vec<String>,
}

/// One build of a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub version: String,
    /// Absent from a program that was built outside a checkout.
    pub commit: Option<String>,
    /// Whether the checkout had changes that were not committed.
    pub dirty: Option<bool>,
    pub sha256: Option<String>,
}

/// Tells model files apart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelId {
    pub bytes: u64,
    /// See [`crate::host::hash::identity`].
    pub digest: String,
}

/// One repeat of one arm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub arm: String,
    pub repeat: usize,
    /// Short hashes of the tokens that went in and of those that came out.
    pub prompt: String,
    pub output: String,
    pub metrics: Metrics,
    /// Each turn's own figures, if there were several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<Metrics>,
}

/// How a program came up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub setup: usize,
    pub device: String,
    /// The engine's plan, which holds no "auto", or a peer's flags.
    pub resolved: serde_json::Value,
}

/// Where one sample's time went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// What the device reads from its own memory, as measured.
    pub bytes_per_s: f64,
    pub operations: Vec<Operation>,
}

/// All calls of one kind of kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub phase: String,
    pub name: String,
    pub calls: u64,
    pub seconds: f64,
    pub bytes: u64,
}

/// An oracle's observation of one setup, and so of all its arms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub oracle: usize,
    pub setup: usize,
    pub finding: Finding,
}

/// One step of a run, as it is written to the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Setup(Setup),
    Sample(Sample),
    Observation(Observation),
    Profile(String, Profile),
    Stop(String, Stop),
}

/// Everything that one machine observed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub provenance: Provenance,
    pub setups: Vec<Setup>,
    pub samples: Vec<Sample>,
    pub observations: Vec<Observation>,
    pub profiles: BTreeMap<String, Profile>,
    pub stops: BTreeMap<String, Stop>,
}

impl Run {
    pub fn add(&mut self, entry: Entry) {
        match entry {
            Entry::Setup(setup) => self.setups.push(setup),
            Entry::Sample(sample) => self.samples.push(sample),
            Entry::Observation(observation) => self.observations.push(observation),
            Entry::Profile(arm, profile) => self.profiles.extend([(arm, profile)]),
            Entry::Stop(arm, stop) => self.stops.extend([(arm, stop)]),
        }
    }

    pub fn covers(&self, arm: &str) -> bool {
        self.provenance.arms.iter().any(|name| name == arm)
    }

    pub fn samples_of<'a>(&'a self, arm: &'a str) -> impl Iterator<Item = &'a Sample> {
        self.samples.iter().filter(move |sample| sample.arm == arm)
    }

    pub fn values(&self, arm: &str, metric: Metric) -> Vec<f64> {
        self.samples_of(arm).filter_map(|sample| sample.metrics.get(metric)).collect()
    }

    pub fn setup(&self, setup: usize) -> Option<&Setup> {
        self.setups.iter().find(|known| known.setup == setup)
    }

    pub fn finding(&self, oracle: usize, setup: usize) -> Option<&Finding> {
        self.observations.iter().find(|seen| (seen.oracle, seen.setup) == (oracle, setup)).map(|seen| &seen.finding)
    }
}
