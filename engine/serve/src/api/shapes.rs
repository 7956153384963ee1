//! The parts of replies that several protocols share.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use strata_runtime::{Generated, Summary};
use strata_text::{Token, Tokenizer};

use crate::answer::{Answer, Step};
use crate::service::Service;

/// JSON has no infinity; OpenAI writes this for a token that cannot come.
const IMPOSSIBLE: f32 = -9999.0;

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Adds the fields of `more` to `object`.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// Describes tokens with their log-probabilities, for a request that asked.
pub struct Logprobs(Arc<Tokenizer>);

impl Logprobs {
    pub fn new(service: &Service, asked: Option<usize>) -> Option<Self> {
        asked.map(|_| Self(Arc::clone(service.tokenizer())))
    }

    pub fn text(&self, token: Token) -> String {
        self.0.decode(&[token])
    }

    /// The characters that start in a token.
    pub fn characters(&self, token: Token) -> usize {
        self.0.token_bytes(token).iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
    }

    pub fn entry(&self, token: &Generated) -> Value {
        let one = |&(id, logprob): &(Token, f32)| {
            let (text, bytes) = (self.text(id), self.0.token_bytes(id));
            json!({ "id": id, "token": text, "bytes": bytes, "logprob": finite(logprob) })
        };
        let top: Value = token.top.iter().map(one).collect();
        merged(one(&(token.id, token.logprob.unwrap_or(IMPOSSIBLE))), json!({ "top_logprobs": top }))
    }

    /// OpenAI does not list the end token.
    pub fn shown<'a>(&self, tokens: &'a [Generated]) -> impl Iterator<Item = &'a Generated> {
        tokens.iter().filter(|token| !self.0.is_end(token.id))
    }

    pub fn entries(&self, tokens: &[Generated]) -> Value {
        self.shown(tokens).map(|token| self.entry(token)).collect()
    }
}

pub fn finite(logprob: f32) -> f32 {
    logprob.max(IMPOSSIBLE)
}

/// The token that a step added, if any.
pub fn added<'a>(answer: &'a Answer, step: &Step) -> &'a [Generated] {
    &answer.tokens[answer.tokens.len() - usize::from(step.token)..]
}

/// llama.cpp's `timings`.
pub fn timings(summary: &Summary) -> Value {
    let per_token_ms = |rate: Option<f64>| rate.map_or(0.0, |rate| 1e3 / rate);
    json!({
        "cache_n": summary.cached_tokens,
        "prompt_n": summary.prompt_tokens - summary.cached_tokens,
        "prompt_ms": summary.prompt_seconds * 1e3,
        "prompt_per_token_ms": per_token_ms(summary.prompt_rate()),
        "prompt_per_second": summary.prompt_rate().unwrap_or(0.0),
        "predicted_n": summary.generated_tokens,
        "predicted_ms": summary.decode_seconds * 1e3,
        "predicted_per_token_ms": per_token_ms(summary.decode_rate()),
        "predicted_per_second": summary.decode_rate().unwrap_or(0.0),
        "draft_n": summary.drafted,
        "draft_n_accepted": summary.accepted,
    })
}
