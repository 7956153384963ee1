//! The choice of the cells that sparse attention sees.
//!
//! Each cell of the index has a lane of its own, so a score is summed across no lanes and depends on no other row. One
//! run of the pool scores the cells for some rows, and a second keeps the best of each row.

use super::prompt::dots;
use super::rope::Turn;
use crate::buffers::chunk_rows;
use crate::cache::Reader;
use crate::cells::STRIP;
use crate::math::lines_mut;
use crate::memory::{Parts, Region};
use crate::ops::{Pass, Piece};
use crate::prefetch::{CACHE_LINE, prefetch};
use crate::sequences::Sequences;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::cmp::Reverse;
use std::ops::Range;
use strata_ops::{Limits, Op, Program, Result, Select};

/// The widest key of an index.
const MAX_WIDTH: usize = 128;

/// Rows that are scored together. They share the reading and transposing of the keys.
const ROWS: usize = 64;

/// Cells that are scored together.
const BAND: usize = 2 * STRIP;

/// Queries that are scored together, at most.
const QUERIES: usize = 8;

/// Tasks for each thread.
const TASKS_A_THREAD: usize = 4;

pub struct Selector {
    /// For each row and head, the query as it multiplies the keys.
    queries: Region<f32>,
    /// For each row, the score of each cell.
    scores: Region<f32>,
}

/// The lengths of the queries and of the scores.
fn lengths(program: &Program, limits: &Limits) -> [usize; 2] {
    let (rows, mut largest) = (ROWS.min(chunk_rows(limits)), [0; 2]);
    for op in program.ops() {
        let Op::Select(op) = op else { continue };
        let cells = (limits.context / program[op.cache].group()).next_multiple_of(BAND);
        largest = [largest[0].max(rows * program[op.q].width + QUERIES * MAX_WIDTH), largest[1].max(rows * cells)];
    }
    largest
}

impl Selector {
    pub fn bytes(program: &Program, limits: &Limits) -> usize {
        lengths(program, limits).iter().sum::<usize>() * size_of::<f32>()
    }

    pub fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let [queries, scores] = lengths(program, limits);
        Ok(Self { queries: Region::new(queries)?, scores: Region::new(scores)? })
    }

    /// Gives the bytes of the index that it read.
    pub fn run(&mut self, pass: &Pass, op: &Select, sequences: &Sequences) -> usize {
        let (group, kept, mut out) = (pass.program[op.cache].group(), pass.buffers.width(op.out), pass.write(op.out));
        let mut bytes = 0;
        for step in pass.pieces.iter().flat_map(|piece| piece.steps(ROWS)) {
            let (rows, cells_of) = (step.segment.rows, |row: usize| (step.segment.position + row + 1) / group);
            let cells = cells_of(rows - 1);
            if cells > kept {
                bytes += self.score(pass, op, &step, sequences.reader(step.segment.slot, op.cache), cells);
            }
            let (scores, out) = (&self.scores, Parts::new(&mut out[step.values(kept)]));
            pass.cores.pool.run(rows, &|row| {
                // SAFETY: each task has its own row.
                let out = unsafe { out.take(row * kept, kept) };
                match cells_of(row) {
                    few if few <= kept => out.iter_mut().zip(0u32..).for_each(|(out, cell)| *out = cell as f32),
                    many => keep_best(&scores[row * cells.next_multiple_of(BAND)..][..many], out),
                }
            });
        }
        bytes
    }

    /// Scores the first `cells` cells for each row of a piece, and gives their bytes.
    fn score(&mut self, pass: &Pass, op: &Select, piece: &Piece, index: Reader, cells: usize) -> usize {
        let (isa, keys, rows) = (pass.cores.isa, index.placement.keys, piece.segment.rows);
        let (q, q_width) = (&*pass.read_piece(op.q, piece), pass.buffers.width(op.q));
        let (norm, positions) = (pass.weights.optional_norm(&op.q_norm), pass.positions(&op.rope));
        let positions = positions.rows();
        pass.cores.for_rows(&mut self.queries[..q.len()], q_width, |row, out| {
            let turn = Turn::new(&op.rope, positions.of(piece.first + row, piece.segment.position + row));
            with_simd!(
                isa,
                |s| for (head, out) in q[row * q_width..].chunks(keys.width).zip(out.chunks_mut(keys.width)) {
                    turn.apply(s, &op.rope, head, norm, out);
                }
            );
        });
        let (weights, bands) = (op.weights.map(|weights| pass.read_piece(weights, piece)), cells.div_ceil(BAND));
        let scoring = Scoring {
            index,
            cells,
            queries: &self.queries,
            weights: weights.as_deref(),
            rows,
            heads: q_width / keys.width,
            scores: Parts::new(&mut self.scores),
        };
        let tasks = bands.min(TASKS_A_THREAD * pass.cores.pool.threads());
        pass.cores.pool.run(tasks, &|task| {
            let bands = task * bands / tasks..(task + 1) * bands / tasks;
            // SAFETY: each task has its own bands.
            with_simd!(isa, |s| unsafe { scoring.score_bands(s, bands) });
        });
        cells * keys.encoding.code_bytes(keys.width)
    }
}

struct Scoring<'a> {
    index: Reader<'a>,
    cells: usize,
    /// Followed by anything, up to a whole number of [`QUERIES`].
    queries: &'a [f32],
    weights: Option<&'a [f32]>,
    rows: usize,
    heads: usize,
    scores: Parts<'a, f32>,
}

/// A band's keys: for each strip, a line for each of a key's values.
#[repr(align(64))]
struct Band([[Line; MAX_WIDTH]; BAND / STRIP]);

impl Scoring<'_> {
    /// # Safety
    /// No other thread may have any of these bands.
    #[inline(always)]
    unsafe fn score_bands<S: Simd>(&self, s: S, bands: Range<usize>) {
        let (mut band, mut expanded) = (Band([[[0.0; WIDTH]; _]; _]), Band([[[0.0; WIDTH]; _]; _]));
        let (mut scores, width) = ([[[0.0; WIDTH]; BAND / STRIP]; ROWS], self.index.placement.keys.width);
        for first in bands.map(|band| band * BAND) {
            self.expand(s, first..self.cells.min(first + BAND), expanded.0.as_flattened_mut());
            for (cells, keys) in expanded.0.as_flattened().chunks(width).zip(&mut band.0) {
                for (line, square) in keys[..width].as_chunks_mut().0.iter_mut().enumerate() {
                    s.transpose(&cells[line..], width / WIDTH, square);
                }
            }
            if const { S::BLOCK == 8 } {
                self.score_band::<S, 8, 2>(s, &band, &mut scores);
            } else {
                self.score_band::<S, 4, 1>(s, &band, &mut scores);
            }
            for (row, scores) in scores[..self.rows].iter().enumerate() {
                // SAFETY: the caller has this band alone.
                let out = unsafe { self.scores.take(row * self.cells.next_multiple_of(BAND) + first, BAND) };
                lines_mut(out).copy_from_slice(scores);
            }
        }
    }

    /// Expands some cells, one after another, and prefetches those a band later.
    #[inline(always)]
    fn expand<S: Simd>(&self, s: S, cells: Range<usize>, out: &mut [Line]) {
        let (spec, keys) = (self.index.placement.spec, self.index.placement.keys);
        let (code_bytes, together) = (keys.encoding.code_bytes(keys.width), spec.page_cells().min(BAND));
        let codes_from = |cell: usize| {
            let (page, place) = spec.locate(cell);
            &keys.head(self.index.page(page), 0)[place * code_bytes..]
        };
        for (first, out) in cells.step_by(together).zip(out.chunks_mut(together * keys.width / WIDTH)) {
            let (codes, later) = (codes_from(first), codes_from((first + BAND).min(self.cells - 1)).as_ptr());
            for (cell, out) in out.chunks_mut(keys.width / WIDTH).enumerate() {
                prefetch(later.wrapping_add(cell * code_bytes), code_bytes / CACHE_LINE);
                keys.expand_cell(s, &codes[cell * code_bytes..][..code_bytes], &[], out);
            }
        }
    }

    /// Scores a band for every row: `M` queries with `N` strips at a time.
    #[inline(always)]
    fn score_band<S: Simd, const M: usize, const N: usize>(
        &self,
        s: S,
        band: &Band,
        scores: &mut [[Line; BAND / STRIP]],
    ) {
        let (width, count) = (self.index.placement.keys.width, self.rows * self.heads);
        scores[..self.rows].fill([[0.0; WIDTH]; _]);
        for first in (0..count).step_by(M) {
            let queries: [_; M] = std::array::from_fn(|index| &self.queries[(first + index) * width..][..width]);
            for strip in (0..BAND / STRIP).step_by(N) {
                let keys: [_; N] = std::array::from_fn(|index| &band.0[strip + index][..width]);
                let (mut row, mut head) = (first / self.heads, first % self.heads);
                for (query, dots) in (first..count).zip(dots(s, queries, keys, width)) {
                    let weight = s.splat(self.weights.map_or(1.0, |weights| weights[query]));
                    for (score, dot) in scores[row][strip..].iter_mut().zip(dots) {
                        weight.mul_add(s.splat(0.0).max(dot), s.load(score)).store(score);
                    }
                    (row, head) = if head + 1 == self.heads { (row + 1, 0) } else { (row, head + 1) };
                }
            }
        }
    }
}

/// Fills `out` with the numbers of the best cells, in ascending order. They are distinct even among NaNs.
///
/// Candidates gather until there are twice too many. The worse half then goes, and sets the bar for later cells.
fn keep_best(scores: &[f32], out: &mut [f32]) {
    let kept = out.len();
    // The integers order as the scores do, and a zero of either sign ties with the other.
    let rank = |score: f32| {
        let bits = (score + 0.0).to_bits() as i32;
        bits ^ ((bits >> 31) as u32 >> 1) as i32
    };
    let halve = |candidates: &mut Vec<(Reverse<i32>, u32)>| {
        let (Reverse(bar), _) = *candidates.select_nth_unstable(kept - 1).1;
        candidates.truncate(kept);
        i64::from(bar)
    };
    let (mut candidates, mut bar) = (Vec::with_capacity(2 * kept), i64::MIN);
    for (&score, cell) in scores.iter().zip(0..) {
        if i64::from(rank(score)) > bar {
            candidates.push((Reverse(rank(score)), cell));
            if candidates.len() == 2 * kept {
                bar = halve(&mut candidates);
            }
        }
    }
    halve(&mut candidates);
    candidates.sort_unstable_by_key(|&(_, cell)| cell);
    out.iter_mut().zip(candidates).for_each(|(out, (_, cell))| *out = cell as f32);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earlier_cell_wins_a_tie_and_nans_leave_no_gap() {
        let best = |scores: &[f32]| {
            let mut out = [0.0; 3];
            keep_best(scores, &mut out);
            out
        };
        assert_eq!(best(&[-1.0, -0.0, 2.0, 0.0, -3.0, 0.0, 0.0, 0.0, 1.0, 0.0]), [1.0, 2.0, 8.0]);
        assert_eq!(best(&[-5.0, -4.0, -9.0, -3.0, -8.0, -7.0, -6.0, -1.0]), [1.0, 3.0, 7.0]);
        assert_eq!(best(&[f32::NAN; 9]), [0.0, 1.0, 2.0]);
    }
}
