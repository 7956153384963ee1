//! The programs that answer prompts: a build of our engine in a child process, or a peer over HTTP.

pub mod child;
mod heap;
pub mod http;
pub mod inspect;
pub mod llama;
pub mod protocol;
mod sketch;
pub mod worker;
pub mod worker_client;

use crate::error::Stop;
use crate::experiment::Sampling;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use strata_text::Token;

/// Something that continues prompts, past any end token.
pub trait Executor {
    /// Sends each request when it is due, and waits for every reply.
    fn generate(&mut self, requests: &[Request]) -> Result<Vec<Generation>, Stop>;

    /// Calls that are not done by then fail.
    fn set_deadline(&mut self, deadline: Instant);

    /// The work of the expert tiers so far, if the program tells.
    fn counters(&mut self) -> Result<Option<Counters>, Stop> {
        Ok(None)
    }

    /// Our own engine, which oracles can question.
    fn as_worker(&mut self) -> Option<&mut worker_client::Worker> {
        None
    }

    /// The process, if the harness started it.
    fn child(&self) -> Option<&child::Child> {
        None
    }
}

/// A prompt to continue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub tokens: Vec<Token>,
    pub new_tokens: usize,
    pub reuse: bool,
    /// Offsets up to which a later prompt will be the same.
    pub boundaries: Vec<usize>,
    /// Whether to hash each step's logits.
    pub digests: bool,
    /// The seconds after the first request at which it is due. Requests are in that order.
    pub delay: f64,
    /// By default it is greedy.
    pub sampling: Option<Sampling>,
}

impl Request {
    pub fn new(tokens: Vec<Token>, new_tokens: usize) -> Self {
        Self { tokens, new_tokens, ..Self::default() }
    }

    /// Sleeps until it is due, and returns that time. A reply is timed from then, so a late sender hides no delay.
    fn wait_until_due(&self, start: Instant) -> Instant {
        let due = start + Duration::from_secs_f64(self.delay);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        due
    }
}

/// A reply, as a client saw it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Generation {
    pub tokens: Vec<Token>,
    /// For each piece of the reply, the seconds since the request was due.
    pub arrivals: Vec<f64>,
    /// The seconds before the program took it up, if the program tells.
    pub queued: Option<f64>,
    pub digests: Vec<u64>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated: usize,
    pub drafted: usize,
    pub accepted: usize,
}

/// Running totals of the expert tiers and the heap, and the tiers' present sizes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub lookups: f64,
    pub hits: f64,
    pub replacements: f64,
    pub cpu_seconds: f64,
    pub bus_bytes: f64,
    pub disk_bytes: f64,
    pub disk_seconds: f64,
    pub vram_slots: f64,
    pub ram_slots: f64,
    pub heap: Option<heap::Totals>,
}

fn out_of_time() -> Stop {
    Stop::Failed("it ran past the time limit; raise `time_limit` if it needs longer".to_owned())
}
