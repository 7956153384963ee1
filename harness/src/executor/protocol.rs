//! What the harness and `strata-bench worker` say to each other, a line of JSON at a time.
//!
//! A gate talks to an older build, so a field may be added only with a default. Any other change needs a new version.

use super::inspect::Inspect;
use super::{Counters, Generation, Request};
use crate::error::Stop;
use crate::evidence::{Build, Profile};
use crate::table::Table;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use strata_text::Token;

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Load {
        options: Table,
    },
    /// With `stream`, each token is announced as it comes.
    Generate {
        requests: Vec<Request>,
        stream: bool,
    },
    Counters,
    Score(Score),
    /// Turns the timing of kernels on or off.
    Profile(bool),
    Inspect(Inspect),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The worker's first line.
    Hello {
        version: u32,
        build: Build,
        /// Whether it honours a request's `delay` and `sampling`. One that does not would pass over them.
        #[serde(default)]
        takes_load: bool,
    },
    Loaded {
        plan: serde_json::Value,
    },
    /// This request has one more token.
    Token(usize),
    Generated(Vec<Generation>),
    Counters(Counters),
    Scored(Vec<Scored>),
    Profile(Profile),
    Inspected(serde_json::Value),
    Stopped(Stop),
}

/// Asks what the model predicts after each of `tokens`, from position `first` on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Score {
    pub tokens: Vec<Token>,
    /// How many take the prompt kernels; the rest are decoded.
    pub prompt: usize,
    pub first: usize,
    /// For each position, the tokens whose log-probabilities are wanted.
    pub ids: Vec<Vec<Token>>,
    /// A file for sketches of the distributions.
    pub save: Option<PathBuf>,
    /// Such a file from another arm, to compare with.
    pub against: Option<PathBuf>,
}

/// One position of a [`Score`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Scored {
    pub best: Token,
    pub logprobs: Vec<f64>,
    /// The divergence from the other arm's distribution, in nats, and that arm's best token.
    pub against: Option<(f64, Token)>,
}
