//! What a sequence has read, and how much of that a new prompt can use.

use crate::Token;
use std::sync::Arc;
use strata_ops::kv::PAGE_CELLS;

/// The tokens in a sequence's cache.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    pub(crate) tokens: Vec<Token>,
    /// How many of them were the last request's prompt. The rest were decoded.
    pub(crate) prompt: usize,
}

/// The recurrent state after some tokens.
#[derive(Clone)]
pub(super) struct Checkpoint {
    pub(super) position: usize,
    pub(super) state: Arc<Vec<u8>>,
}

impl History {
    pub(super) fn shared(&self, prompt: &[Token]) -> usize {
        self.tokens.iter().zip(prompt).take_while(|(ours, theirs)| ours == theirs).count()
    }

    pub(super) fn pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_CELLS)
    }

    /// Where reading `prompt` can start. A model with recurrent state can start only at one of its `states`.
    pub(super) fn resume(&self, prompt: &[Token], states: Option<impl Iterator<Item = usize>>) -> usize {
        let most = self.shared(prompt).min(prompt.len() - 1);
        states.map_or(most, |states| states.filter(|&position| position <= most).max().unwrap_or(0))
    }

    /// The start that a next turn or an edit of this conversation has.
    pub(super) fn stem(&self) -> &[Token] {
        &self.tokens[..(self.tokens.len() + 1).saturating_sub(PAGE_CELLS).min(self.prompt - self.prompt / 8)]
    }

    /// Whether `prompt` is another conversation, so that this one is worth keeping.
    pub(super) fn outlives(&self, prompt: &[Token]) -> bool {
        !prompt.starts_with(self.stem())
    }
}

/// Drops the checkpoint that saves least: the one nearest to the one before. The newest goes last.
pub(super) fn thin(checkpoints: &mut Vec<Checkpoint>) {
    let gap = |index: usize| checkpoints[index].position - index.checked_sub(1).map_or(0, |i| checkpoints[i].position);
    let nearest = (0..checkpoints.len().saturating_sub(1)).min_by_key(|&index| gap(index));
    checkpoints.remove(nearest.unwrap_or(0));
}
