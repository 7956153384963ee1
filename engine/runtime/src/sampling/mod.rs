//! Choosing a token from a row of logits.

mod penalties;
mod sampler;

pub(crate) use self::sampler::Sampler;
use crate::error::refuse;
use crate::{Result, Token};
use strata_gguf::Metadata;

/// How tokens are chosen. The steps apply in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature.
///
/// The default is greedy. Change its fields, or those of [`Engine::default_sampling`](crate::Engine::default_sampling):
///
/// ```no_run
/// let mut sampling = strata_runtime::Sampling::default();
/// sampling.temperature = 0.7;
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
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
    /// If set, the presence and frequency penalties count this many of the reply's last tokens instead, and none of the
    /// prompt's. With `usize::MAX` they are OpenAI's.
    pub reply_window: Option<usize>,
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
            reply_window: None,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl Sampling {
    /// What the file recommends. A value that is missing or out of range gives way to llama.cpp's default.
    pub(crate) fn of_model(metadata: &Metadata) -> Self {
        let value = |name| metadata.get(&format!("general.sampling.{name}"));
        let number = |name, most, default| {
            value(name).and_then(|value| value.as_f32()).filter(|x| (0.0..=most).contains(x)).unwrap_or(default)
        };
        let top_k = value("top_k").and_then(|value| value.as_int()).unwrap_or(40);
        Self {
            temperature: number("temp", f32::MAX, 0.8),
            top_k: usize::try_from(top_k).ok().filter(|&k| k > 0),
            top_p: number("top_p", 1.0, 0.95),
            min_p: number("min_p", 1.0, 0.05),
            repeat_penalty: Some(number("penalty_repeat", f32::MAX, 1.0)).filter(|&x| x > 0.0).unwrap_or(1.0),
            ..Self::default()
        }
    }

    /// Refuses a value that is out of its range, as [`Engine::submit`](crate::Engine::submit) does.
    pub fn check(&self, vocabulary: usize) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "a number from 0 up"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repeat_penalty", self.repeat_penalty, 1e-3..=1e3, "from 0.001 to 1000"),
            ("presence_penalty", self.presence_penalty, -1e3..=1e3, "from -1000 to 1000"),
            ("frequency_penalty", self.frequency_penalty, -1e3..=1e3, "from -1000 to 1000"),
        ];
        if let Some((name, value, _, rule)) = ranges.iter().find(|(_, value, range, _)| !range.contains(value)) {
            refuse!("{name} is {value}, but must be {rule}");
        }
        if self.top_k == Some(0) {
            refuse!("top_k is 0, which keeps no token; leave it out to keep all");
        }
        for &(token, bias) in &self.logit_bias {
            if token as usize >= vocabulary {
                refuse!("logit_bias names token {token}, but the vocabulary has {vocabulary} tokens");
            }
            if !(f32::NEG_INFINITY..=1e9).contains(&bias) {
                refuse!("the logit_bias of token {token} is {bias}, but must be a number up to 1e9");
            }
        }
        Ok(())
    }
}
