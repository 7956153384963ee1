//! What oracles see.

use serde::{Deserialize, Serialize};
use strata_oracles::agreement::{Agreement, Distance};
use strata_oracles::recording::FixedAgreement;
use strata_oracles::truth::Findings;
use strata_text::Token;

/// What an oracle saw in one setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// Against a recording of version 1, which has fixed bounds.
    Reference {
        file: String,
        bound: f64,
        margin: f64,
        prompt: FixedAgreement,
        decode: FixedAgreement,
    },
    Continuations {
        ours: Vec<Continuation>,
        recorded: Option<Vec<Continuation>>,
    },
    Digests(Vec<Digests>),
    Quality(Quality),
    /// Against the truth, which is computed or recorded.
    Truth(Judged),
    Answers(Vec<Answer>),
    /// Why there was nothing to compare.
    Missing(String),
}

/// What an arm made of one question of a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub id: String,
    pub given: String,
    pub right: bool,
    /// That of each choice, if the question has choices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<f64>,
}

/// Hashes of the logits of one reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredDigests")]
pub struct Digests {
    pub steps: Vec<u32>,
    /// The last step's again, with all that came before it read as a prompt.
    pub read: Option<u32>,
}

/// Version 1 of a report has only the steps.
#[derive(Deserialize)]
#[serde(untagged)]
enum StoredDigests {
    Steps(Vec<u32>),
    Whole { steps: Vec<u32>, read: Option<u32> },
}

impl From<StoredDigests> for Digests {
    fn from(stored: StoredDigests) -> Self {
        match stored {
            StoredDigests::Steps(steps) => Self { steps, read: None },
            StoredDigests::Whole { steps, read } => Self { steps, read },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Continuation {
    pub tokens: Vec<Token>,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Judged {
    /// By the naive operations. Of the operations, only the decisive one is kept.
    Computed(Findings),
    /// By llama.cpp on the weights expanded to F32.
    Recorded {
        file: String,
        prompt: Agreement,
        decode: Agreement,
        /// How far our own truth is from that one, if there was time to compute it.
        program: Option<Distance>,
    },
}

/// What one arm made of one text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub struct Quality {
    pub stretches: Vec<Stretch>,
}

/// Means over positions that follow each other. The arm that others answer to has no `kl` or `top1`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub positions: usize,
    /// The negative log-probability of the text's next token.
    pub surprise: f64,
    pub kl: Option<f64>,
    pub top1: Option<f64>,
    /// Each position's KL, to three digits, for its tail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub each_kl: Vec<f64>,
}

/// Version 1 of a report has only totals, which are one stretch.
#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Stretches { stretches: Vec<Stretch> },
    Totals { positions: usize, perplexity: f64, kl: Option<f64>, top1: Option<f64> },
}

impl From<Stored> for Quality {
    fn from(stored: Stored) -> Self {
        let stretches = match stored {
            Stored::Stretches { stretches } => stretches,
            Stored::Totals { positions, perplexity, kl, top1 } => {
                vec![Stretch { positions, surprise: perplexity.ln(), kl, top1, each_kl: Vec::new() }]
            }
        };
        Self { stretches }
    }
}
