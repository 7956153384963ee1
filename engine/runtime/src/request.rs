//! A request, and what comes back.

use crate::{Error, Picture, Sampling, Token};
use serde::Serialize;
use std::fmt::{self, Debug, Formatter};

/// A prompt to continue. It is always the whole conversation: the engine finds what it has read before.
#[non_exhaustive]
pub struct Request {
    /// The prompt: at least one token, unless there is an image.
    pub tokens: Vec<Token>,
    /// Pictures, in order, each at an offset in `tokens`. The engine adds the tokens that they take.
    pub pictures: Vec<Picture>,
    /// The most tokens to generate. With 0, the prompt is only read.
    pub max_tokens: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Treats end tokens as any others. They can still be chosen: a logit bias prevents that.
    pub ignore_eos: bool,
    /// Whether to reuse earlier work, and to keep this request's for later ones.
    pub cache_prompt: bool,
    /// Offsets in `tokens` up to which a later prompt is likely to be the same, such as the ends of messages.
    pub boundaries: Vec<usize>,
    /// Reports each token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Reports the same of the prompt's own tokens, in [`Event::Progress`].
    pub prompt_logprobs: Option<usize>,
    /// Reports a hash of the logits from which each token was chosen, to compare runs of one version of Strata.
    pub digests: bool,
    /// Limits which tokens may be chosen.
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// A greedy request that reuses what it can.
    pub fn new(tokens: impl Into<Vec<Token>>, max_tokens: usize) -> Self {
        Self {
            tokens: tokens.into(),
            pictures: Vec::new(),
            max_tokens,
            sampling: Sampling::default(),
            ignore_eos: false,
            cache_prompt: true,
            boundaries: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            digests: false,
            constraint: None,
        }
    }
}

impl Debug for Request {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Request");
        fields.field("tokens", &self.tokens).field("max_tokens", &self.max_tokens).field("sampling", &self.sampling);
        fields.finish_non_exhaustive()
    }
}

/// A rule for which tokens may come next, such as a grammar. An error fails its own request and no other.
pub trait Constraint: Send {
    /// The tokens allowed now: token `t` is bit `t mod 32` of word `t div 32`, and those beyond the last word are not
    /// allowed. `None` allows all.
    fn mask(&mut self) -> Result<Option<&[u32]>, String>;

    /// Takes the token that was chosen. It is never taken back.
    fn accept(&mut self, token: Token) -> Result<(), String>;
}

/// What happens to a request. The last event is `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The request has left the queue, or has read a part of its prompt and has more to read. One that asks
    /// for [`Request::prompt_logprobs`] also reports when it has read all.
    #[non_exhaustive]
    Progress {
        /// The tokens that were reused.
        cached: usize,
        /// The tokens known so far, the reused ones included.
        read: usize,
        /// In the last report, each of the prompt's tokens but the first, which nothing predicts.
        scores: Vec<Generated>,
    },
    /// The next token. An end token is reported and counted like any other.
    Token(Generated),
    /// The request has ended.
    Done(Summary),
    /// The request cannot go on.
    Failed(Error),
}

/// One generated token, or one of a prompt that is scored.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The token.
    pub id: Token,
    /// Its log-probability under the model, before any bias, penalty, mask or temperature; see [`Request::logprobs`].
    pub logprob: Option<f32>,
    /// The likeliest tokens with their log-probabilities, the best first.
    pub top: Vec<(Token, f32)>,
    /// A hash of every bit of the logits; see [`Request::digests`].
    pub digest: Option<u64>,
    /// Seconds since the request was submitted. Accepted drafts arrive together.
    pub seconds: f64,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finish {
    /// The model gave an end token.
    End,
    /// It has [`Request::max_tokens`] tokens.
    Length,
    /// The context is full.
    Context,
    /// The caller asked for no more.
    Cancelled,
}

/// The counts and times of a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that were reused, and not read again.
    pub cached_tokens: usize,
    /// Tokens generated.
    pub generated_tokens: usize,
    /// Drafts that were verified.
    pub drafted: usize,
    /// Those of them that were right.
    pub accepted: usize,
    /// The wait before the engine took it up.
    pub queue_seconds: f64,
    /// From then until the first token.
    pub prompt_seconds: f64,
    /// From the first token to the last.
    pub decode_seconds: f64,
}

impl Summary {
    /// Seconds from submission to the first token.
    pub fn ttft_seconds(&self) -> f64 {
        self.queue_seconds + self.prompt_seconds
    }

    /// Tokens of the prompt read in a second. Reused ones do not count.
    pub fn prompt_rate(&self) -> Option<f64> {
        rate(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)
    }

    /// Tokens decoded in a second. The first token comes from the prompt, and does not count.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.generated_tokens.saturating_sub(1), self.decode_seconds)
    }
}

fn rate(tokens: usize, seconds: f64) -> Option<f64> {
    (tokens > 0 && seconds > 0.0).then(|| tokens as f64 / seconds)
}

/// The whole answer to a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// What was generated.
    pub tokens: Vec<Generated>,
    /// The counts and times.
    pub summary: Summary,
}

impl Completion {
    /// The generated tokens alone.
    pub fn ids(&self) -> Vec<Token> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}
