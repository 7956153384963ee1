//! What the interpreter remembers of a sequence, and the operations that only move rows through rings.
//!
//! Nothing is ever forgotten: rings and windows keep a row for every position, and a later segment overwrites it.

use crate::Rows;
use crate::math::{times, values};
use crate::pages::{Codec, Page};
use crate::rounding::Rounding;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use strata_ops::*;

/// One segment of a batch, with all that an operation reads.
pub struct View<'a> {
    pub program: &'a Program,
    pub codec: &'a Codec,
    pub buffers: &'a [Rows],
    pub segment: Segment,
    pub first_row: usize,
    /// As [`Batch::horizon`](strata_ops::Batch::horizon).
    pub horizon: Option<usize>,
    pub rounding: Rounding,
}

impl View<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.segment.position..self.segment.position + self.segment.rows
    }

    /// The position of each pair: what the row at `position` holds, if the rope has a stream, or else `cell`.
    pub fn rotary(&self, rope: &Rope, position: usize, cell: usize) -> Vec<f64> {
        match &rope.positions {
            Some(fed) => fed.columns.iter().map(|&column| self.row(fed.stream, position)[column]).collect(),
            None => vec![cell as f64; rope.frequencies.len()],
        }
    }

    /// A buffer's row for one of the segment's positions.
    pub fn row(&self, buffer: Buffer, position: usize) -> &[f64] {
        &self.buffers[buffer.index()][self.first_row + position - self.segment.position]
    }
}

#[derive(Default)]
pub struct Sequence {
    pub pages: Vec<Page>,
    pub dictated: Option<Vec<Page>>,
    pub windows: HashMap<(Cache, usize), Cell>,
    pub rings: HashMap<(Ring, usize), Vec<f64>>,
    /// A copy for each position at which the next segment may start, so that nothing is ever replayed.
    pub memories: HashMap<State, HashMap<usize, Memory>>,
}

impl Sequence {
    /// The pages that operations read.
    pub fn readable(&self) -> &[Page] {
        self.dictated.as_ref().unwrap_or(&self.pages)
    }

    /// The page of a position, to be written.
    pub fn page_mut(&mut self, codec: &Codec, position: usize) -> &mut [u8] {
        let index = position / kv::PAGE_CELLS;
        if index >= self.pages.len() {
            self.pages.resize(index + 1, Arc::new(codec.blank()));
        }
        Arc::make_mut(&mut self.pages[index]).as_mut_slice()
    }

    /// Saves the segment's last `count` rows, and gives none.
    pub fn keep(&mut self, input: Buffer, ring: Ring, count: usize, view: &View) -> Rows {
        self.rings.extend(view.positions().rev().take(count).map(|at| ((ring, at), view.row(input, at).to_vec())));
        Vec::new()
    }

    pub fn previous(&self, ring: Ring, batch: Option<Buffer>, view: &View) -> Rows {
        let previous = |position| match (position, batch) {
            (0, _) => vec![0.0; view.program[ring].width],
            (_, Some(batch)) if position > view.segment.position => view.row(batch, position - 1).to_vec(),
            _ => self.rings[&(ring, position - 1)].clone(),
        };
        view.positions().map(previous).collect()
    }

    /// The convolution itself, before anything becomes of it.
    pub fn convolve(&mut self, op: &Convolve, view: &View) -> Rows {
        let (taps, count) = (values(&op.taps), op.taps.columns());
        let convolve = |position: usize| {
            let input = view.row(op.input, position);
            let x = op.times.map_or_else(|| input.to_vec(), |other| times(input, view.row(other, position)));
            self.rings.insert((op.ring, position), x);
            let mut sums = vec![0.0; input.len()];
            for j in 0..count {
                let Some(earlier) = position.checked_sub((count - 1 - j) * op.dilation) else { continue };
                for (channel, x) in self.rings[&(op.ring, earlier)].iter().enumerate() {
                    sums[channel] += taps[count * channel + j] * x;
                }
            }
            sums
        };
        view.positions().map(convolve).collect()
    }
}

/// The numbers that a cell stands for, head after head.
pub struct Cell {
    pub key: Vec<f64>,
    pub value: Vec<f64>,
}

/// What one layer remembers of one sequence.
#[derive(Clone)]
pub struct Memory {
    pub spec: StateSpec,
    /// The convolution's latest inputs, the oldest first.
    pub taps: Vec<Vec<f64>>,
    /// For each value head, `S[key][value]`.
    pub heads: Vec<Vec<f64>>,
}

/// One row of every buffer.
pub type Row<'a> = &'a dyn Fn(Buffer) -> &'a [f64];
