//! A reply as it grows, in no protocol's shape.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use serde_json::{Map, Value};
use strata_runtime::{Generated, Summary};
use strata_text::Delta;

#[derive(Default)]
pub struct Answer {
    /// Its place among the request's choices.
    pub index: usize,
    pub blocks: Vec<Block>,
    pub tokens: Vec<Generated>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The prompt's tokens but the first, if they were to be scored.
    pub scores: Vec<Generated>,
    calls: usize,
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

impl Change {
    pub fn index(&self) -> usize {
        let (Self::Open(index) | Self::Append(index, _) | Self::Close(index)) = *self;
        index
    }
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
    pub fn new(index: usize, prompt_tokens: usize) -> Self {
        Self { index, prompt_tokens, ..Self::default() }
    }

    /// Adds a token, and what it has made final.
    pub fn extend(&mut self, token: Generated, deltas: Vec<Delta>) -> Step {
        self.tokens.push(token);
        Step { changes: self.read(deltas), token: true, outcome: None }
    }

    /// Adds what was held back until the end.
    pub fn end(&mut self, mut outcome: Outcome, deltas: Vec<Delta>) -> Step {
        let mut changes = self.read(deltas);
        changes.extend(self.blocks.len().checked_sub(1).map(Change::Close));
        self.cached_tokens = outcome.summary.cached_tokens;
        if self.calls > 0 && matches!(outcome.ending, Ending::Turn | Ending::Stop(_)) {
            outcome.ending = if self.blocks.iter().any(Block::is_broken) { Ending::Length } else { Ending::Calls };
        }
        Step { changes, token: false, outcome: Some(outcome) }
    }

    fn read(&mut self, deltas: Vec<Delta>) -> Vec<Change> {
        let mut changes = Vec::new();
        deltas.into_iter().for_each(|delta| self.apply(delta, &mut changes));
        changes
    }

    fn apply(&mut self, delta: Delta, changes: &mut Vec<Change>) {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Some(Kind::Reasoning), Some(text)),
            Delta::Text(text) => (Some(Kind::Text), Some(text)),
            Delta::Call(name) => (Some(Kind::Call { id: new_id("call_"), name, number: self.calls }), None),
            Delta::Arguments(text) => (None, Some(text)),
            _ => return,
        };
        if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|last| last.kind != *kind)) {
            changes.extend(self.blocks.len().checked_sub(1).map(Change::Close));
            changes.push(Change::Open(self.blocks.len()));
            self.calls += usize::from(matches!(kind, Kind::Call { .. }));
            let start = self.blocks.last().map_or(0, |last| last.tokens.end);
            self.blocks.push(Block { kind, text: String::new(), tokens: start..start });
        }
        if let (Some(text), Some(block)) = (text, self.blocks.last_mut()) {
            block.text += &text;
            block.tokens.end = self.tokens.len();
            changes.push(Change::Append(self.blocks.len() - 1, text));
        }
    }

    /// The text of every block of a kind.
    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.blocks.iter().filter(|block| block.kind == Kind::Reasoning).map(|block| block.tokens.len()).sum()
    }
}

impl Block {
    /// A call's arguments, unless it was cut short.
    pub fn arguments(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(&self.text).ok()
    }

    /// Whether it is a call that was cut short, which no client may be left to run.
    pub fn is_broken(&self) -> bool {
        matches!(self.kind, Kind::Call { .. }) && self.arguments().is_none()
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
