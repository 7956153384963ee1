//! Batches, and the series of them that most tests share.

use crate::weights::TOKENS;
use strata_gguf::Rng;
use strata_ops::{Batch, BatchKind, RingSpec, Segment};

/// A batch that owns its parts.
#[derive(Clone)]
pub struct Pass {
    pub kind: BatchKind,
    pub segments: Vec<Segment>,
    pub tokens: Vec<u32>,
}

impl std::fmt::Debug for Pass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let segments =
            self.segments.iter().map(|s| format!("slot {} at {}..{}", s.slot, s.position, s.position + s.rows));
        write!(f, "{:?} of {}", self.kind, segments.collect::<Vec<_>>().join(", "))
    }
}

impl Pass {
    /// Segments given as `(slot, position, rows)`. A token depends on its slot and position alone.
    fn new(kind: BatchKind, segments: &[(usize, usize, usize)]) -> Self {
        let segments = segments.iter().map(|&(slot, position, rows)| Segment { slot, position, rows, tentative: 0 });
        let token = |slot: usize, position: usize| Rng::new(slot as u64).fork(position as u64).below(TOKENS) as u32;
        let tokens = segments.clone().flat_map(|s| (s.position..s.position + s.rows).map(move |at| token(s.slot, at)));
        Self { kind, tokens: tokens.collect(), segments: segments.collect() }
    }

    pub fn prompt(slot: usize, position: usize, rows: usize) -> Self {
        Self::new(BatchKind::Prompt, &[(slot, position, rows)])
    }

    pub fn decode(segments: &[(usize, usize, usize)]) -> Self {
        Self::new(BatchKind::Decode, segments)
    }

    /// Makes all rows but each segment's first tentative.
    pub fn drafted(mut self) -> Self {
        self.segments.iter_mut().for_each(|segment| segment.tentative = segment.rows - 1);
        self
    }

    /// Changes the tokens from a row on, as if those drafts were wrong.
    pub fn wrong_from(mut self, row: usize) -> Self {
        self.tokens[row..].iter_mut().for_each(|token| *token = (*token + 1) % TOKENS as u32);
        self
    }

    /// Gives the first segment's tokens to another slot.
    pub fn moved_to(mut self, slot: usize) -> Self {
        self.segments[0].slot = slot;
        self
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { kind: self.kind, segments: &self.segments, tokens: &self.tokens, feed: None }
    }

    /// The slot and the position of each row.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.segments.iter().flat_map(|s| (s.position..s.position + s.rows).map(|position| (s.slot, position)))
    }
}

/// For operations with no memory: 1, 4 and 32 rows, or a prompt of two chunks and a tiny one.
pub fn row_counts(kind: BatchKind) -> Vec<Pass> {
    match kind {
        BatchKind::Decode => vec![
            Pass::decode(&[(0, 0, 1)]),
            Pass::decode(&[(0, 1, 4)]),
            Pass::decode(&[(2, 0, 8), (0, 5, 8), (3, 0, 8), (1, 0, 8)]),
        ],
        BatchKind::Prompt => vec![Pass::prompt(0, 0, 141), Pass::prompt(0, 141, 3)],
    }
}

/// Uneven batches, the fullest among them. Each prompt fits a chunk, so that local buffers can be read.
pub fn awkward_counts(kind: BatchKind) -> Vec<Pass> {
    match kind {
        BatchKind::Decode => vec![
            Pass::decode(&[(1, 0, 1)]),
            Pass::decode(&[(1, 1, 3), (0, 0, 8)]),
            Pass::decode(&[0, 1, 2, 3, 4, 5, 6, 7].map(|slot| (slot, 0, 8))),
        ],
        BatchKind::Prompt => vec![Pass::prompt(1, 0, 128), Pass::prompt(1, 128, 1), Pass::prompt(1, 129, 37)],
    }
}

/// For operations with a memory: sequences that cross pages, take rows back, and start again.
pub fn conversations(kind: BatchKind) -> Vec<Pass> {
    let mut passes = Vec::new();
    if kind == BatchKind::Prompt {
        passes.extend([Pass::prompt(1, 0, 2), Pass::prompt(0, 0, 37), Pass::prompt(1, 2, 1)]);
        passes.extend([Pass::prompt(0, 37, 128), Pass::decode(&[(0, 165, 4), (1, 3, 1)]).drafted()]);
        passes.extend([Pass::prompt(0, 167, 25).wrong_from(0), Pass::prompt(0, 192, 3), Pass::prompt(0, 0, 5)]);
        return passes;
    }
    passes.extend(row_counts(kind));
    passes.push(Pass::decode(&[(1, 8, 8), (3, 8, 1), (0, 13, 5)]).drafted().wrong_from(3));
    passes.push(Pass::decode(&[(0, 14, 2), (1, 11, 4), (2, 0, 3)]).drafted());
    passes.extend((15..70).step_by(8).map(|position| Pass::decode(&[(1, position, 8)])));
    passes
}

/// For operations with no recurrent state. After the [`conversations`], a sequence goes past the end of the largest
/// group, takes back as many rows as it may, and ends that group again. Then it starts afresh with other tokens.
pub fn wanderings(kind: BatchKind) -> Vec<Pass> {
    let mut passes = conversations(kind);
    if kind == BatchKind::Prompt {
        passes.extend([Pass::prompt(2, 0, 128), Pass::prompt(2, 128, 128), Pass::prompt(2, 256, 10)]);
        passes.extend([Pass::prompt(2, 266 - RingSpec::SPARE, 9).wrong_from(0), Pass::decode(&[(2, 259, 2)])]);
        passes.push(Pass::prompt(2, 0, 9).wrong_from(0));
        return passes;
    }
    passes.extend((0..9).map(|step| Pass::decode(&[(0, 16 + step, 1), (1, 71 + 8 * step, 8)])));
    passes.extend([Pass::decode(&[(1, 143 - RingSpec::SPARE, 3)]).wrong_from(0), Pass::decode(&[(1, 130, 1)])]);
    passes.extend([Pass::decode(&[(1, 0, 7)]).wrong_from(0), Pass::decode(&[(1, 7, 2)])]);
    passes
}

/// [`wanderings`] and a prompt of three chunks, for operations whose results are not in local buffers.
pub fn long_wanderings(kind: BatchKind) -> Vec<Pass> {
    let long = [Pass::prompt(3, 0, 3), Pass::prompt(3, 3, 290), Pass::decode(&[(3, 293, 4)])];
    wanderings(kind).into_iter().chain(long.into_iter().filter(|_| kind == BatchKind::Prompt)).collect()
}
