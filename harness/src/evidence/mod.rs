//! What a run observes, before anything is computed from it.

mod finding;

pub use finding::{Answer, Continuation, Digests, Finding, Judged, Quality, Stretch};

use crate::error::Stop;
use crate::experiment::Arm;
use crate::host::machine::Machine;
use crate::indexed::{Indexed, keyed};
use crate::metric::{MIB, Metric, Metrics};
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
    /// The hashes of the other files that it reads.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<String, String>,
    /// The engine's variables that were set outside the manifest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub environment: BTreeMap<String, String>,
    /// The arms that it covers: all of them, unless it is a shard.
    pub arms: Indexed<String>,
}

impl Provenance {
    /// What differs from an earlier start, so that the two cannot be one run.
    pub fn change_since(&self, then: &Self) -> Option<String> {
        let differing = |now: &BTreeMap<String, String>, then: &BTreeMap<String, String>| {
            now.keys().chain(then.keys()).find(|&name| now.get(name) != then.get(name)).cloned()
        };
        let changes = [
            (then.programs != self.programs, "the program"),
            (then.arms != self.arms, "the manifest or the arguments"),
            (then.models != self.models, "the model"),
            (then.machine.to_string() != self.machine.to_string(), "the machine"),
        ];
        let change = changes.into_iter().find_map(|(changed, what)| changed.then(|| what.to_owned()));
        let variable = differing(&self.environment, &then.environment).map(|name| format!("the variable {name}"));
        change.or(differing(&self.inputs, &then.inputs)).or(variable)
    }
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
    /// Under load, each request's own times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<Timing>,
}

/// One request. The times in milliseconds count from when it was due, which was `sent_s` into its sample.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub sent_s: f64,
    pub prompt_tokens: usize,
    pub tokens_generated: usize,
    pub wait_ms: Option<f64>,
    pub ttft_ms: f64,
    pub itl_max_ms: Option<f64>,
    pub total_ms: f64,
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
    /// The totals that are metrics of the arm.
    #[serde(default, skip_serializing_if = "Metrics::is_empty")]
    pub counts: Metrics,
}

impl Profile {
    pub fn with_counts(mut self) -> Self {
        let total = |part: fn(&Operation) -> u64| self.operations.iter().map(part).sum::<u64>() as f64;
        let (launches, bytes) = (total(|operation| operation.calls), total(|operation| operation.bytes));
        self.counts.set(Metric::Launches, launches);
        self.counts.set(Metric::KernelRead, bytes / MIB);
        self
    }

    /// The row of the same operation as one of another profile.
    pub fn row_of(&self, other: &Operation) -> Option<&Operation> {
        self.operations.iter().find(|own| (&own.phase, &own.name) == (&other.phase, &other.name))
    }

    /// Takes the times of another profile of the same sample where they are shorter, as noise only adds time.
    fn take_faster(&mut self, other: &Self) {
        for own in &mut self.operations {
            if let Some(other) = other.row_of(own).filter(|other| other.calls == own.calls) {
                own.seconds = own.seconds.min(other.seconds);
            }
        }
    }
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

impl Operation {
    /// Its bytes a second, if it reads any.
    pub fn rate(&self) -> Option<f64> {
        Some(self.bytes as f64 / self.seconds).filter(|rate| rate.is_finite() && *rate > 0.0)
    }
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
    pub setups: Indexed<Setup>,
    pub samples: Indexed<Sample>,
    pub observations: Indexed<Observation>,
    pub profiles: BTreeMap<String, Profile>,
    pub stops: BTreeMap<String, Stop>,
}

keyed!(Setup, usize, |it| it.setup);
keyed!(Sample, String, |it| it.arm.clone());
keyed!(Observation, (usize, usize), |it| (it.oracle, it.setup));

impl Run {
    pub fn add(&mut self, entry: Entry) {
        match entry {
            Entry::Setup(setup) => self.setups.push(setup),
            Entry::Sample(sample) => self.samples.push(sample),
            Entry::Observation(observation) => self.observations.push(observation),
            Entry::Profile(arm, profile) => {
                self.profiles.entry(arm).and_modify(|first| first.take_faster(&profile)).or_insert(profile);
            }
            Entry::Stop(arm, stop) => self.stops.extend([(arm, stop)]),
        }
    }

    pub fn covers(&self, arm: &str) -> bool {
        self.provenance.arms.with(arm).next().is_some()
    }

    pub fn samples_of<'a>(&'a self, arm: &'a str) -> impl Iterator<Item = &'a Sample> {
        self.samples.with(arm)
    }

    pub fn values(&self, arm: &str, metric: Metric) -> Vec<f64> {
        self.samples_of(arm).filter_map(|sample| sample.metrics.get(metric)).collect()
    }

    /// Whether the arm's prompt speed counts the time that its streams waited for each other, as version 1's does.
    pub fn counts_the_wait(&self, arm: &Arm) -> bool {
        arm.workload.streams > 1 && self.samples_of(&arm.name).any(|sample| sample.metrics.get(Metric::Wait).is_none())
    }

    pub fn setup(&self, setup: usize) -> Option<&Setup> {
        self.setups.with(&setup).next()
    }

    pub fn finding(&self, oracle: usize, setup: usize) -> Option<&Finding> {
        self.observations.with(&(oracle, setup)).next().map(|seen| &seen.finding)
    }
}
