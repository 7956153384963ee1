//! Choosing a token from a row of logits.

use crate::Token;
use serde::{Deserialize, Serialize};

/// How tokens are chosen. The steps apply in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature.
/// The default is greedy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    /// Divides the logits; 0 takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the best one's probability.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// Is taken once from the logit of each recent token.
    pub presence_penalty: f32,
    /// Is taken from the logit of a recent token for each time that it came.
    pub frequency_penalty: f32,
    /// How many of the last tokens, of the prompt too, are recent.
    pub penalty_window: usize,
    /// Is added to the logits of these tokens; `-∞` bans one.
    pub logit_bias: Vec<(Token, f32)>,
    /// The same seed and request give the same tokens, with or without drafts. `None` takes a new seed each time.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_window: 64,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}
