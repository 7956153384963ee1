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
    /// Requests a second. They come at random times, and wait for no reply.
    pub request_rate: Option<f64>,
    /// How many of them a sample has.
    pub requests: Option<usize>,
    /// A request is within the limits if its first token, and each later one, comes this soon.
    pub ttft_limit_ms: Option<f64>,
    pub itl_limit_ms: Option<f64>,
    pub temperature: f64,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub repeat_penalty: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
}

/// How a request's tokens are chosen. The names are those of llama-server's requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub repeat_penalty: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub seed: u32,
}

impl From<Sampling> for strata_runtime::Sampling {
    fn from(given: Sampling) -> Self {
        let mut own = Self::default();
        (own.temperature, own.top_p, own.min_p) = (given.temperature as f32, given.top_p as f32, given.min_p as f32);
        (own.top_k, own.seed) = (Some(given.top_k).filter(|&count| count > 0), Some(given.seed.into()));
        own.repeat_penalty = given.repeat_penalty as f32;
        (own.presence_penalty, own.frequency_penalty) = (given.presence_penalty as f32, given.frequency_penalty as f32);
        own
    }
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
            request_rate: None,
            requests: None,
            ttft_limit_ms: None,
            itl_limit_ms: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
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
    /// The conversations of one sample.
    pub fn conversations(&self) -> usize {
        if self.request_rate.is_some() { self.requests.unwrap_or(32) } else { self.streams }
    }

    /// `None` is greedy.
    pub fn sampling(&self) -> Option<Sampling> {
        let of = |workload: &Self| {
            let Self { temperature, top_k, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty, .. } =
                *workload;
            Sampling { temperature, top_k, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty, seed: 0 }
        };
        Some(of(self)).filter(|sampling| *sampling != of(&Self::default()))
    }

    fn check_load(&self) -> Result<(), (&'static str, String)> {
        let ranges = [
            ("request_rate", self.request_rate, 1e-3..=1e6),
            ("ttft_limit_ms", self.ttft_limit_ms, 0.0..=1e9),
            ("itl_limit_ms", self.itl_limit_ms, 0.0..=1e9),
            ("temperature", Some(self.temperature), 0.0..=1e3),
            ("top_p", Some(self.top_p), 0.0..=1.0),
            ("min_p", Some(self.min_p), 0.0..=1.0),
            ("repeat_penalty", Some(self.repeat_penalty), 1e-3..=1e3),
            ("presence_penalty", Some(self.presence_penalty), -1e3..=1e3),
            ("frequency_penalty", Some(self.frequency_penalty), -1e3..=1e3),
        ];
        for (key, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err((key, format!("{key} is {value}, but must be from {} to {}", range.start(), range.end())));
            }
        }
        let (key, problem) = match self.request_rate {
            None if self.requests.is_some() => ("requests", "`requests` needs a `request_rate`"),
            Some(_) if self.streams > 1 => ("streams", "with a `request_rate`, give `requests` in place of `streams`"),
            Some(_) if self.turns > 1 || self.prompt == Prompt::Conversations => {
                ("request_rate", "requests at a `request_rate` wait for no reply, so each has one turn")
            }
            Some(_) if self.conversations() * (self.prefix_tokens + self.prompt_tokens) > 16 * MOST_TOKENS => {
                ("requests", "the prompts of a sample may have 256M tokens in all")
            }
            _ => return Ok(()),
        };
        Err((key, problem.to_owned()))
    }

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
            ("requests", self.requests.unwrap_or(1), 1..=1000),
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
            _ => return self.check_load(),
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
            streams: if self.request_rate.is_some() { self.conversations().min(8) } else { self.streams },
            temperature: self.temperature,
            top_k: self.top_k,
            seed: !self.seed,
            ..Self::default()
        }
    }
}
