//! Attention for many rows.
//!
//! A task takes up to 64 queries of one KV head through the tiles that they share. Each query has a lane of its own,
//! so the softmax needs no sums across lanes, and no query's result depends on its neighbours.

use super::{MAX_WIDTH, Problem, Scratch, Totals, tiles, within_tile};
use crate::cells::STRIP;
use crate::math::{lines_mut, softmax_weight};
use crate::pool::lock;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;

/// Vectors of queries in a task.
pub(super) const VECTORS: usize = 4;

pub(super) const QUERIES: usize = VECTORS * WIDTH;

/// Lines in an expanded cell. The spare one keeps the cells of a page out of each other's sets in the cache.
pub(super) const fn stride(width: usize) -> usize {
    width / WIDTH + 1
}

pub fn scratch_len(width: usize) -> usize {
    (2 * width + PAGE_CELLS) * QUERIES + PAGE_CELLS * stride(width) * WIDTH
}

pub(super) fn attend(problem: Problem) {
    let queries = problem.rows * problem.group;
    let sharing = if problem.view.reach.picks.is_some() { problem.group } else { queries };
    let blocks_sharing = sharing.div_ceil(QUERIES);
    let blocks = queries / sharing * blocks_sharing;
    problem.cores.pool.run_on_threads(problem.kv_heads * blocks, &|task, thread| {
        // Threads share a head's pages in the last cache, and the queries that see the most go first.
        let (kv_head, block) = (task / blocks, blocks - 1 - task % blocks);
        let (start, first) = (block / blocks_sharing * sharing, block % blocks_sharing * QUERIES);
        let (block, scratch) =
            (start + first..start + sharing.min(first + QUERIES), &mut lock(&problem.scratch[thread]));
        // SAFETY: each task has its own block of a head.
        with_simd!(problem.cores.isa, |s| unsafe { attend_block(s, &problem, kv_head, block, scratch) });
    });
}

/// Calls a kernel with the largest blocking that the registers hold and that divides the vectors.
macro_rules! blocked {
    ($S:ident, $vectors:expr, $kernel:ident($($argument:expr),*)) => {
        if const { $S::BLOCK < 8 } {
            $kernel::<$S, 4, 1>($($argument),*)
        } else if $vectors.is_multiple_of(2) {
            $kernel::<$S, 8, 2>($($argument),*)
        } else {
            $kernel::<$S, 8, 1>($($argument),*)
        }
    };
}

pub(super) use blocked;

/// The queries, scores and sums all hold a run of lines for one vector of queries, and then for the next.
///
/// # Safety
/// No other thread may have any of these queries of this head.
#[inline(always)]
unsafe fn attend_block<S: Simd>(s: S, problem: &Problem, kv_head: usize, block: Range<usize>, scratch: &mut Scratch) {
    let (width, vectors, placement) = (problem.width, block.len().div_ceil(WIDTH), problem.view.own.placement);
    let (queries, rest) = lines_mut(&mut scratch.floats).split_at_mut(vectors * width);
    let (sums, rest) = rest.split_at_mut(vectors * width);
    let (scores, cells) = rest.split_at_mut(vectors * PAGE_CELLS);
    queries.fill([0.0; WIDTH]);
    sums.fill([0.0; WIDTH]);
    for (lane, query) in block.clone().enumerate() {
        for (line, &value) in queries[lane / WIDTH * width..].iter_mut().zip(problem.query(kv_head, query)) {
            line[lane % WIDTH] = value;
        }
    }
    let (mut softmax, mask) = ([Softmax::new(s); VECTORS], Mask::new(problem, block.clone()));
    let (row, stride, slots) = (block.start / problem.group, stride(width), problem.slots_of(block.clone()));
    for tile in tiles(&slots) {
        let seen = within_tile(&slots, tile);
        let strips = seen.start / STRIP..seen.end.div_ceil(STRIP);
        let [keys, values, next] = problem.view.tile(row, kv_head, tile, slots.end, &mut scratch.staging);
        for strip in strips.clone() {
            problem.view.prefetch(row, kv_head, tile + 1, strip);
            placement.keys.expand(s, keys, strip, cells, stride, values);
            blocked!(S, vectors, score(s, queries, width, cells.as_flattened(), &mut scores[strip * STRIP..]));
        }
        let mut factors = [s.splat(0.0); VECTORS];
        for (vector, scores) in scores.chunks_exact_mut(PAGE_CELLS).enumerate() {
            let scores = &mut scores[seen.clone()];
            mask.apply(vector, tile * PAGE_CELLS + seen.start, scores);
            factors[vector] = softmax[vector].weigh(s, scores);
        }
        for strip in strips {
            placement.values.expand(s, values, strip, &mut cells[strip * STRIP * stride..], stride, next);
        }
        let (weights, cells) = (&scores[seen.start..], cells[seen.start * stride..seen.end * stride].as_flattened());
        blocked!(S, vectors, add_values(s, weights, &factors[..vectors], cells, sums));
    }
    let (sum, mut largest, mut weights) = (&mut [0.0; MAX_WIDTH][..width], [0.0; WIDTH], [0.0; WIDTH]);
    for (index, query) in block.enumerate() {
        let (vector, lane) = (index / WIDTH, index % WIDTH);
        sum.iter_mut().zip(&sums[vector * width..]).for_each(|(value, line)| *value = line[lane]);
        softmax[vector].largest.store(&mut largest);
        softmax[vector].total.store(&mut weights);
        // SAFETY: the caller has the block alone.
        unsafe { problem.finish(s, kv_head, query, sum, Totals { largest: largest[lane], weights: weights[lane] }) };
    }
}

/// Hides from each query of a block the slots that only others see.
struct Mask {
    /// The slots that all see. It may be empty or reversed.
    common: Range<usize>,
    starts: [[u32; WIDTH]; VECTORS],
    ends: [[u32; WIDTH]; VECTORS],
}

impl Mask {
    fn new(problem: &Problem, block: Range<usize>) -> Self {
        let common = problem.slots(block.end - 1).start..problem.slots(block.start).end;
        let (mut starts, mut ends) = ([[0; WIDTH]; VECTORS], [[0; WIDTH]; VECTORS]);
        for ((query, start), end) in block.zip(starts.as_flattened_mut()).zip(ends.as_flattened_mut()) {
            let slots = problem.slots(query);
            (*start, *end) = (slots.start as u32, slots.end as u32);
        }
        Self { common, starts, ends }
    }

    /// Masks one vector's scores of the slots from `first` on.
    #[inline(always)]
    fn apply(&self, vector: usize, first: usize, scores: &mut [Line]) {
        if self.common.start <= first && first + scores.len() <= self.common.end {
            return;
        }
        let (starts, ends) = (&self.starts[vector], &self.ends[vector]);
        for (slot, line) in (first as u32..).zip(scores) {
            for lane in 0..WIDTH {
                line[lane] = if (starts[lane] <= slot) & (slot < ends[lane]) { line[lane] } else { f32::NEG_INFINITY };
            }
        }
    }
}

/// The running softmax of a vector of queries.
#[derive(Clone, Copy)]
pub(super) struct Softmax<S: Simd> {
    largest: S::F,
    pub(super) total: S::F,
}

impl<S: Simd> Softmax<S> {
    #[inline(always)]
    pub(super) fn new(s: S) -> Self {
        // A finite floor lets a tile that a query does not see change nothing, even if it comes first.
        Self { largest: s.splat(f32::MIN), total: s.splat(0.0) }
    }

    /// Turns a tile's scores into weights, and gives the factor that brings earlier sums to their scale.
    #[inline(always)]
    pub(super) fn weigh(&mut self, s: S, scores: &mut [Line]) -> S::F {
        let before = self.largest;
        for line in &*scores {
            self.largest = s.load(line).max(self.largest);
        }
        let mut total = s.splat(0.0);
        for line in scores {
            let weights = softmax_weight(s, s.load(line) - self.largest);
            weights.store(line);
            total = total + weights;
        }
        let factor = softmax_weight(s, before - self.largest);
        self.total = self.total.mul_add(factor, total);
        factor
    }
}

/// `sums[i][j] += scalars[i] · vectors[j]`.
#[inline(always)]
fn add_outer<S: Simd, const M: usize, const N: usize>(
    s: S,
    scalars: &[f32; M],
    vectors: [&Line; N],
    sums: &mut [[S::F; N]; M],
) {
    for (sums, &scalar) in sums.iter_mut().zip(scalars) {
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = s.splat(scalar).mul_add(s.load(vector), *sum);
        }
    }
}

/// `dots[i][j] = Σ scalars[i][at] · vectors[j][at]`, over the first `len` of each.
#[inline(always)]
pub(super) fn dots<S: Simd, const M: usize, const N: usize>(
    s: S,
    mut scalars: [&[f32]; M],
    mut vectors: [&[Line]; N],
    len: usize,
) -> [[S::F; N]; M] {
    // Cut here, the slices need no checks in the loop.
    for scalars in &mut scalars {
        *scalars = &scalars[..len];
    }
    for vectors in &mut vectors {
        *vectors = &vectors[..len];
    }
    let mut sums = [[s.splat(0.0); N]; M];
    for at in 0..len {
        for i in 0..M {
            for j in 0..N {
                sums[i][j] = s.splat(scalars[i][at]).mul_add(s.load(&vectors[j][at]), sums[i][j]);
            }
        }
    }
    sums
}

/// Scores a strip of keys, `M` of them with `N` vectors of queries at a time.
#[inline(always)]
pub(super) fn score<S: Simd, const M: usize, const N: usize>(
    s: S,
    queries: &[Line],
    width: usize,
    keys: &[f32],
    scores: &mut [Line],
) {
    let stride = stride(width) * WIDTH;
    for vector in (0..queries.len() / width).step_by(N) {
        let queries: [_; N] = std::array::from_fn(|index| &queries[(vector + index) * width..][..width]);
        for cell in (0..STRIP).step_by(M) {
            let keys: [_; M] = std::array::from_fn(|index| &keys[(cell + index) * stride..][..width]);
            let sums = dots(s, keys, queries, width);
            for (cell, sums) in (cell..).zip(sums) {
                for (vector, sum) in (vector..).zip(sums) {
                    sum.store(&mut scores[vector * PAGE_CELLS + cell]);
                }
            }
        }
    }
}

/// Rescales the sums and adds a tile's weighted values: `M` of a head's values with `N` vectors of queries at a time.
/// The tile is summed on its own, as a sum of many keys would drown each single one.
#[inline(always)]
pub(super) fn add_values<S: Simd, const M: usize, const N: usize>(
    s: S,
    weights: &[Line],
    factors: &[S::F],
    values: &[f32],
    out: &mut [Line],
) {
    let width = out.len() / factors.len();
    let stride = stride(width) * WIDTH;
    let count = values.len() / stride;
    for column in (0..width).step_by(M) {
        for vector in (0..factors.len()).step_by(N) {
            let weights: [_; N] = std::array::from_fn(|index| &weights[(vector + index) * PAGE_CELLS..][..count]);
            let mut sums = [[s.splat(0.0); N]; M];
            for (cell, values) in (0..count).zip(values.chunks_exact(stride)) {
                let values = values[column..].first_chunk().expect("a cell has every column");
                add_outer(s, values, weights.map(|weights| &weights[cell]), &mut sums);
            }
            for (column, sums) in (column..).zip(sums) {
                for (vector, sum) in (vector..).zip(sums) {
                    let out = &mut out[vector * width + column];
                    s.load(out).mul_add(factors[vector], sum).store(out);
                }
            }
        }
    }
}
