//! A reply as it grows, in no protocol's shape.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use strata_runtime::{Finish, Generated, Summary};
use strata_text::Delta;

use crate::error::{ApiError, Result};
use crate::job::{Running, Update};

#[derive(Default)]
pub struct Answer {
    pub blocks: Vec<Block>,
    pub tokens: Vec<Generated>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The model began a second call where only one is allowed.
    cut: bool,
}

/// A stretch of one kind of output.
pub struct Block {
    pub kind: Kind,
    /// For a call, its JSON arguments.
    pub text: String,
    /// Its place in [`Answer::tokens`].
    pub tokens: Range<usize>,
}

#[derive(PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    /// `number` counts the calls from 0.
    Call {
        id: String,
        name: String,
        number: usize,
    },
}

/// What happened to the block with this index.
pub enum Change {
    Open(usize),
    Append(usize, String),
    Close(usize),
}

/// What one update from the engine did.
#[derive(Default)]
pub struct Step {
    pub changes: Vec<Change>,
    /// It added the last of [`Answer::tokens`].
    pub token: bool,
    pub outcome: Option<Outcome>,
}

pub struct Outcome {
    pub ending: Ending,
    pub summary: Summary,
}

#[derive(PartialEq, Eq)]
pub enum Ending {
    /// The model ended its turn.
    Turn,
    /// It did so after calling tools.
    Calls,
    Stop(String),
    Length,
    Context,
}

impl Answer {
    pub fn new(running: &Running) -> Self {
        Self { prompt_tokens: running.prompt_tokens, ..Self::default() }
    }

    /// Waits for the engine's next update. Dropping the future loses nothing.
    pub async fn advance(&mut self, running: &mut Running) -> Result<Step> {
        let mut step = Step::default();
        match running.updates.recv().await.ok_or_else(|| ApiError::internal("the engine has stopped"))? {
            Update::Failed(error) => return Err(error),
            Update::Progress { cached } => self.cached_tokens = cached,
            Update::Token(..) if self.cut => {}
            Update::Token(token, text) => {
                self.tokens.push(token);
                step.token = true;
                self.read(running, text, false, &mut step.changes);
            }
            Update::Done { summary, text, stop } => {
                self.read(running, text, true, &mut step.changes);
                step.changes.extend(self.blocks.len().checked_sub(1).map(Change::Close));
                self.cached_tokens = summary.cached_tokens;
                let ending = match (stop, summary.finish) {
                    _ if self.cut => Ending::Calls,
                    (Some(stop), _) => Ending::Stop(stop),
                    (None, Finish::Length) => Ending::Length,
                    (None, Finish::Context) => Ending::Context,
                    (None, Finish::End) if self.calls().next().is_some() => Ending::Calls,
                    (None, Finish::End) => Ending::Turn,
                    (None, _) => return Err(ApiError::internal("the engine cancelled the request")),
                };
                step.outcome = Some(Outcome { ending, summary });
            }
        }
        Ok(step)
    }

    fn read(&mut self, running: &mut Running, text: String, last: bool, changes: &mut Vec<Change>) {
        let deltas = match &mut running.parser {
            Some(parser) if last => [parser.push(&text), parser.finish()].concat(),
            Some(parser) => parser.push(&text),
            None if text.is_empty() => Vec::new(),
            None => vec![Delta::Text(text)],
        };
        for delta in deltas {
            self.cut |= matches!(delta, Delta::Call(_)) && !running.parallel_calls && self.calls().next().is_some();
            if self.cut {
                running.ticket = None;
                return;
            }
            self.apply(delta, changes);
        }
    }

    fn apply(&mut self, delta: Delta, changes: &mut Vec<Change>) {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Some(Kind::Reasoning), Some(text)),
            Delta::Text(text) => (Some(Kind::Text), Some(text)),
            Delta::Call(name) => (Some(Kind::Call { id: new_id("call_"), name, number: self.calls().count() }), None),
            Delta::Arguments(text) => (None, Some(text)),
            _ => return,
        };
        if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|last| last.kind != *kind)) {
            changes.extend(self.blocks.len().checked_sub(1).map(Change::Close));
            changes.push(Change::Open(self.blocks.len()));
            let start = self.blocks.last().map_or(0, |last| last.tokens.end);
            self.blocks.push(Block { kind, text: String::new(), tokens: start..start });
        }
        if let (Some(text), Some(block)) = (text, self.blocks.last_mut()) {
            block.text += &text;
            block.tokens.end = self.tokens.len();
            changes.push(Change::Append(self.blocks.len() - 1, text));
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| matches!(block.kind, Kind::Call { .. }))
    }

    /// The text of every block of a kind.
    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.blocks.iter().filter(|block| block.kind == Kind::Reasoning).map(|block| block.tokens.len()).sum()
    }
}

impl Step {
    /// All the text that it added.
    pub fn text(&self) -> String {
        let appended = self.changes.iter().filter_map(|change| match change {
            Change::Append(_, text) => Some(text.as_str()),
            _ => None,
        });
        appended.collect()
    }
}

/// An id that no conversation has seen, even from an earlier process.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(prefix))
}
