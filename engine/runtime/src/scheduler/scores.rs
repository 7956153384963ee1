//! The log-probabilities of a prompt's own tokens.
//!
//! A reused token has no logits, so the scores of recent prompts are kept, and a prompt reuses no more than those cover.

use super::Scheduler;
use super::task::{Task, check_finite, scored};
use crate::{Generated, Result, Token};
use std::collections::VecDeque;
use std::ops::Range;

const MAX_PROMPTS: usize = 256;
const MAX_BYTES: usize = 32 << 20;

/// The prompts that were scored last, the oldest first.
#[derive(Default)]
pub(super) struct ScoreCache(VecDeque<Scored>);

struct Scored {
    prompt: Vec<Token>,
    alternatives: usize,
    /// One for each token but the first.
    scores: Vec<Generated>,
}

impl Scored {
    fn bytes(&self) -> usize {
        self.prompt.len() * (size_of::<Generated>() + (self.alternatives + 1) * size_of::<(Token, f32)>())
    }
}

pub(super) fn shared(ours: &[Token], theirs: &[Token]) -> usize {
    ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
}

impl ScoreCache {
    /// The scores of the longest start of `prompt` that is known.
    pub(super) fn known(&self, prompt: &[Token], alternatives: usize) -> Vec<Generated> {
        let alike = self.0.iter().filter(|scored| scored.alternatives == alternatives);
        let starts = alike.map(|scored| &scored.scores[..shared(&scored.prompt, prompt).saturating_sub(1)]);
        starts.max_by_key(|scores| scores.len()).unwrap_or_default().to_vec()
    }

    pub(super) fn keep(&mut self, prompt: Vec<Token>, alternatives: usize, scores: &[Generated]) {
        self.0.retain(|scored| scored.alternatives != alternatives || !prompt.starts_with(&scored.prompt));
        self.0.push_back(Scored { prompt, alternatives, scores: scores.to_vec() });
        while self.0.len() > MAX_PROMPTS || self.0.iter().map(Scored::bytes).sum::<usize>() > MAX_BYTES {
            self.0.pop_front();
        }
    }
}

impl Scheduler {
    /// Scores the tokens that follow the rows of the last batch, which were the prompt's positions `batch`.
    pub(super) fn score(&mut self, task: &mut Task, batch: &Range<usize>, alternatives: usize) -> Result<()> {
        let (tokens, scores, rows) = (&task.request.tokens, &mut task.scores, self.layout.limits.decode_rows);
        let end = batch.end.min(tokens.len() - 1);
        for first in (scores.len()..end).step_by(rows) {
            let choices = self.head(first - batch.start..end.min(first + rows) - batch.start)?;
            for (position, choice) in (first..).zip(choices) {
                check_finite(choice, position)?;
                scores.push(scored(&mut *self.backend, position - batch.start, tokens[position + 1], alternatives)?);
            }
        }
        if batch.end == tokens.len() && task.request.cache_prompt {
            self.scores.keep(task.images.marked(tokens), alternatives, scores);
        }
        Ok(())
    }
}
