//! What an oracle is asked to check.

use super::workload::{Prompt, Workload};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    /// Log-probabilities against those recorded from llama.cpp.
    #[default]
    Reference,
    /// Greedy tokens against a recording or another arm.
    Exact,
    /// Every bit of the logits against another arm.
    Invariance,
    /// Distributions on real text against the f16 arm.
    Quality,
    /// Every operation, and the logits, against the naive operations in f64.
    Truth,
    /// Answers to questions against the right ones, and against another arm's.
    Task,
}

impl Kind {
    /// The keys that it takes, beside those that pick its arms.
    pub fn keys(self) -> Vec<&'static str> {
        let own: &[_] = match self {
            Self::Reference => &["bound", "margin", "new_tokens", "seconds"],
            Self::Exact => &["share", "new_tokens"],
            Self::Invariance => &["new_tokens"],
            Self::Quality => &["max_kl", "min_top1", "max_perplexity_ratio"],
            Self::Truth => &["new_tokens", "seconds"],
            Self::Task => &["questions", "new_tokens", "stop", "pattern", "min_accuracy", "max_accuracy_loss"],
        };
        let prompts: &[_] = if self == Self::Task { &[] } else { &["prompt", "prompts", "prompt_tokens"] };
        [&["file", "seed"], prompts, own].concat()
    }
}

/// An `[[oracle]]` table, without the keys that pick its arms.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Oracle {
    pub kind: Kind,
    /// What its own prompts are made of; by default text for quality and truth, and scattered ids otherwise.
    pub prompt: Option<Prompt>,
    pub file: Option<String>,
    pub prompts: usize,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub seed: u64,
    /// About how long the naive operations may take for one arm.
    pub seconds: f64,
    /// The most that the median distance may be; by default a multiple of llama.cpp's own.
    pub bound: Option<f64>,
    /// What a recording calls a near tie; by default what llama.cpp's own errors call for.
    pub margin: Option<f64>,
    /// The share of prompts that must match to the end.
    pub share: f64,
    pub max_kl: Option<f64>,
    pub min_top1: Option<f64>,
    pub max_perplexity_ratio: Option<f64>,
    /// How many of a task's first questions are asked.
    pub questions: Option<usize>,
    /// The text at which a generated answer ends; by default the end of the line.
    pub stop: Option<String>,
    /// Finds the answer in a reply, for questions without a pattern of their own.
    pub pattern: Option<String>,
    pub min_accuracy: Option<f64>,
    pub max_accuracy_loss: Option<f64>,
}

impl Default for Oracle {
    fn default() -> Self {
        Self {
            kind: Kind::Reference,
            prompt: None,
            file: None,
            prompts: 3,
            prompt_tokens: 200,
            new_tokens: 24,
            seed: 0,
            seconds: 60.0,
            bound: None,
            margin: None,
            share: 1.0,
            max_kl: None,
            min_top1: None,
            max_perplexity_ratio: None,
            questions: None,
            stop: None,
            pattern: None,
            min_accuracy: None,
            max_accuracy_loss: None,
        }
    }
}

impl Oracle {
    pub fn check(&self) -> Result<(), String> {
        self.workload(self.prompt_tokens).check().map_err(|(_, problem)| problem)?;
        self.pattern
            .as_deref()
            .map(regex_lite::Regex::new)
            .transpose()
            .map_err(|error| format!("`pattern`: {error}"))?;
        let shares = [self.min_top1, self.min_accuracy, self.max_accuracy_loss];
        let limits = [self.max_kl, self.max_perplexity_ratio, self.bound, self.margin];
        let problem = if !(1..=1000).contains(&self.prompts) || self.prompt_tokens < 4 {
            "an oracle needs 1 to 1000 `prompts` of at least 4 tokens"
        } else if self.questions.is_some_and(|count| !(1..=100_000).contains(&count)) {
            "`questions` must be from 1 to 100000"
        } else if self.share <= 0.0 || self.share > 1.0 || shares.iter().flatten().any(|&share| share > 1.0) {
            "a share is above 0 and at most 1, or a percentage such as \"90%\""
        } else if limits.iter().chain(&shares).flatten().any(|&limit| limit < 0.0) {
            "a limit cannot be negative"
        } else if self.seconds.is_nan() || self.seconds <= 0.0 || self.seconds > 1e6 {
            "`seconds` must be above 0, and at most 1000000"
        } else {
            return Ok(());
        };
        Err(problem.to_owned())
    }

    pub fn workload(&self, prompt_tokens: usize) -> Workload {
        let is_text = matches!(self.kind, Kind::Quality | Kind::Truth) || self.file.is_some();
        let prompt = self.prompt.unwrap_or(if is_text { Prompt::Text } else { Prompt::Scattered });
        let Self { new_tokens, seed, .. } = *self;
        Workload { prompt, file: self.file.clone(), prompt_tokens, new_tokens, seed, ..Workload::default() }
    }
}
