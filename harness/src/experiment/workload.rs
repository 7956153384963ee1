//! What an arm is asked to do in one sample.

use serde::{Deserialize, Serialize};

/// The most that any length may be.
pub const MOST_TOKENS: usize = 1 << 24;

/// A manifest's `[workload]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub prompt: Prompt,
    /// The text, or the conversations. Text defaults to the built-in prose and code.
    pub file: Option<String>,
    pub prompt_tokens: usize,
    /// Makes the prompts differ in length, from this up to `prompt_tokens`.
    pub min_prompt_tokens: Option<usize>,
    pub new_tokens: usize,
    /// Tokens before the prompt that were read beforehand, untimed.
    pub prefix_tokens: usize,
    pub turns: usize,
    /// The tokens that each later turn adds, after the reply.
    pub turn_tokens: usize,
    /// Conversations at once.
    pub streams: usize,
    /// Whether every repeat has the first one's prompt.
    pub same_prompt: bool,
    /// Whether the engine may reuse what it has read; by default only for a prefix and between turns.
    pub reuse: Option<bool>,
    pub page_cache: PageCache,
    pub seed: u64,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            prompt: Prompt::Runs,
            file: None,
            prompt_tokens: 512,
            min_prompt_tokens: None,
            new_tokens: 64,
            prefix_tokens: 0,
            turns: 1,
            turn_tokens: 200,
            streams: 1,
            same_prompt: false,
            reuse: None,
            page_cache: PageCache::Any,
            seed: 0,
        }
    }
}

/// What prompts are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// Consecutive ids, from a start that moves over the vocabulary.
    Runs,
    /// Ids drawn at random.
    Scattered,
    /// A stretch of a text.
    Text,
    /// The turns of conversations in a JSONL file.
    Conversations,
    /// Filler with a number hidden in it, and a question for that number.
    Needle,
}

/// The state of the model's file before each load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PageCache {
    /// As it is found.
    Any,
    Warm,
    Cold,
}

impl Workload {
    /// The key that is wrong, and why.
    pub fn check(&self) -> Result<(), (&'static str, String)> {
        let ranges = [
            ("prompt_tokens", self.prompt_tokens, 1..=MOST_TOKENS),
            ("min_prompt_tokens", self.min_prompt_tokens.unwrap_or(1), 1..=self.prompt_tokens),
            ("new_tokens", self.new_tokens, 1..=MOST_TOKENS),
            ("prefix_tokens", self.prefix_tokens, 0..=MOST_TOKENS),
            ("turns", self.turns, 1..=1000),
            ("turn_tokens", self.turn_tokens, 1..=MOST_TOKENS / self.turns.max(1)),
            ("streams", self.streams, 1..=256),
        ];
        if let Some((key, value, range)) = ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            return Err((key, format!("{key} is {value}, but must be from {} to {}", range.start(), range.end())));
        }
        let (key, problem) = match self.prompt {
            Prompt::Runs | Prompt::Scattered if self.file.is_some() => {
                ("file", "`file` needs prompt = \"text\", \"conversations\" or \"needle\"")
            }
            Prompt::Conversations if self.file.is_none() => ("prompt", "conversations need a JSONL `file`"),
            Prompt::Conversations | Prompt::Needle
                if self.turns > 1 || self.prefix_tokens > 0 || self.min_prompt_tokens.is_some() =>
            {
                ("prompt", "`turns`, `prefix_tokens` and `min_prompt_tokens` are for runs, scattered ids and text")
            }
            Prompt::Needle if self.prompt_tokens < 128 => ("prompt_tokens", "a needle needs at least 128 tokens"),
            _ if self.reuse == Some(false) && self.prefix_tokens > 0 => ("reuse", "`prefix_tokens` needs reuse"),
            _ => return Ok(()),
        };
        Err((key, problem.to_owned()))
    }

    /// A short workload of the same kind, whose prompt no sample has.
    pub fn warm_up(&self, prompt_tokens: usize, new_tokens: usize) -> Self {
        let is_ids = matches!(self.prompt, Prompt::Runs | Prompt::Scattered);
        Self {
            prompt: if is_ids { self.prompt } else { Prompt::Runs },
            prompt_tokens: prompt_tokens.min(self.prompt_tokens),
            new_tokens: new_tokens.min(self.new_tokens),
            streams: self.streams,
            seed: !self.seed,
            ..Self::default()
        }
    }
}
