//! The order of attention's sums, which decode and prompts share.
//!
//! A score is sixteen chains, which are added in [`SUM_ORDER`](crate::simd::SUM_ORDER), and so is a tile's weight. The
//! tiles of a split are taken in order, each summed by itself. Then the splits are [merged](merge) in order.

use super::mask::Reach;
use crate::math::softmax_weight;
use crate::simd::{Floats, Simd};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;

/// Splits for each doubling of the position. Their number thus grows slowly, and none is much of the whole.
const SPLITS_AN_OCTAVE: usize = 16;

/// The largest score before any is seen. It is finite, so that a tile that a query does not see changes nothing.
pub const NO_SCORE: f32 = f32::MIN;

/// Where the slots are split.
#[derive(Clone, Copy)]
pub enum Cuts {
    /// Ever further apart, for slots that start at 0.
    Octaves,
    /// At every tile, for a window that moves through the positions.
    Tiles,
}

impl Cuts {
    pub fn of(reach: Reach) -> Self {
        if reach.window.is_some() && reach.picks.is_none() { Self::Tiles } else { Self::Octaves }
    }

    fn first_tile(self, split: usize) -> usize {
        match (self, (split / SPLITS_AN_OCTAVE).checked_sub(1)) {
            (Self::Octaves, Some(octave)) => (SPLITS_AN_OCTAVE + split % SPLITS_AN_OCTAVE) << octave,
            _ => split,
        }
    }

    /// The splits that cover some slots.
    pub fn splits(self, slots: &Range<usize>) -> Range<usize> {
        match self {
            Self::Octaves => 0..(0..).take_while(|&split| self.first_tile(split) * PAGE_CELLS < slots.end).count(),
            Self::Tiles => super::tiles(slots),
        }
    }

    /// Those of some slots that lie in a split.
    pub fn within(self, split: usize, slots: &Range<usize>) -> Range<usize> {
        let [start, end] = [split, split + 1].map(|split| self.first_tile(split) * PAGE_CELLS);
        slots.start.max(start)..slots.end.min(end)
    }
}

/// The running softmax of a vector of queries, or of one in every lane.
#[derive(Clone, Copy)]
pub struct Softmax<S: Simd> {
    pub largest: S::F,
    /// `Σ exp(score − largest)`.
    pub total: S::F,
}

impl<S: Simd> Softmax<S> {
    #[inline(always)]
    pub fn new(s: S) -> Self {
        Self { largest: s.splat(NO_SCORE), total: s.splat(0.0) }
    }

    /// Takes in a split, and gives the factors for [`merge`].
    #[inline(always)]
    pub fn take(&mut self, s: S, split: Self) -> [S::F; 2] {
        let largest = split.largest.max(self.largest);
        let factors = [softmax_weight(s, self.largest - largest), softmax_weight(s, split.largest - largest)];
        *self = Self { largest, total: merge(s, self.total, split.total, factors) };
        factors
    }
}

/// A sum over the earlier splits, and one more.
#[inline(always)]
pub fn merge<S: Simd>(_: S, earlier: S::F, split: S::F, factors: [S::F; 2]) -> S::F {
    split.mul_add(factors[1], earlier * factors[0])
}
