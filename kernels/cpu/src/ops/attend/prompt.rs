//! Attention for many rows.
//!
//! A task takes up to 64 queries of one KV head through the tiles that they share. Each query has a lane of its own,
//! so the softmax needs no sums across lanes, and no query's result depends on its neighbours.

use super::splits::{Cuts, Softmax, merge};
use super::{MAX_WIDTH, Problem, Scratch, Totals, tiles, within_tile};
use crate::cells::STRIP;
use crate::math::{lines_mut, softmax_weight};
use crate::pool::lock;
use crate::simd::{Floats, Line, SUM_ORDER, Simd, WIDTH, with_simd};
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
    (3 * width + PAGE_CELLS) * QUERIES + PAGE_CELLS * stride(width) * WIDTH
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
    let (query_width, key_stride) = (problem.query_width, stride(problem.query_width));
    let (queries, rest) = lines_mut(&mut scratch.floats).split_at_mut(vectors * query_width);
    let (sums, rest) = rest.split_at_mut(vectors * width);
    let (wholes, rest) = rest.split_at_mut(vectors * width);
    let (scores, cells) = rest.split_at_mut(vectors * PAGE_CELLS);
    queries.fill([0.0; WIDTH]);
    sums.fill([0.0; WIDTH]);
    wholes.fill([0.0; WIDTH]);
    for (lane, query) in block.clone().enumerate() {
        for (line, &value) in queries[lane / WIDTH * query_width..].iter_mut().zip(problem.query(kv_head, query)) {
            line[lane % WIDTH] = value;
        }
    }
    let ([mut softmax, mut whole], mask) = ([[Softmax::new(s); VECTORS]; 2], Mask::new(problem, block.clone()));
    let (row, stride, slots) = (block.start / problem.group, stride(width), problem.slots_of(block.clone()));
    let cuts = Cuts::of(problem.view.reach);
    for split in cuts.splits(&slots) {
        for tile in tiles(&cuts.within(split, &slots)) {
            let seen = within_tile(&slots, tile);
            let strips = seen.start / STRIP..seen.end.div_ceil(STRIP);
            let [keys, values, next] = problem.view.tile(row, kv_head, tile, slots.end, &mut scratch.staging);
            for strip in strips.clone() {
                problem.view.prefetch(row, kv_head, tile + 1, strip);
                placement.keys.expand(s, keys, strip, cells, key_stride, values);
                problem.expand_rotary(s, tile, strip, cells, key_stride);
                blocked!(
                    S,
                    vectors,
                    score(s, true, queries, query_width, cells.as_flattened(), &mut scores[strip * STRIP..])
                );
            }
            let mut factors = [s.splat(0.0); VECTORS];
            for (vector, scores) in scores.chunks_exact_mut(PAGE_CELLS).enumerate() {
                mask.apply(vector, tile * PAGE_CELLS + seen.start, &mut scores[seen.clone()]);
                factors[vector] = softmax[vector].weigh(s, scores, seen.clone());
            }
            for strip in strips {
                placement.values.expand(s, values, strip, &mut cells[strip * STRIP * stride..], stride, next);
            }
            let (weights, cells) =
                (&scores[seen.start..], cells[seen.start * stride..seen.end * stride].as_flattened());
            blocked!(S, vectors, add_values(s, weights, &factors[..vectors], cells, sums));
        }
        for (vector, (wholes, sums)) in wholes.chunks_exact_mut(width).zip(sums.chunks_exact_mut(width)).enumerate() {
            let factors = whole[vector].take(s, std::mem::replace(&mut softmax[vector], Softmax::new(s)));
            for (whole, sum) in wholes.iter_mut().zip(sums) {
                merge(s, s.load(whole), s.load(sum), factors).store(whole);
                *sum = [0.0; WIDTH];
            }
        }
    }
    let (sum, mut largest, mut weights) = (&mut [0.0; MAX_WIDTH][..width], [0.0; WIDTH], [0.0; WIDTH]);
    for (index, query) in block.enumerate() {
        let (vector, lane) = (index / WIDTH, index % WIDTH);
        sum.iter_mut().zip(&wholes[vector * width..]).for_each(|(value, line)| *value = line[lane]);
        whole[vector].largest.store(&mut largest);
        whole[vector].total.store(&mut weights);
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

impl<S: Simd> Softmax<S> {
    /// Turns the scores at some places of a tile into weights, and gives the factor that brings earlier sums to their
    /// scale.
    #[inline(always)]
    pub(super) fn weigh(&mut self, s: S, scores: &mut [Line], places: Range<usize>) -> S::F {
        let (before, mut chains) = (self.largest, [s.splat(0.0); WIDTH]);
        for line in &scores[places.clone()] {
            self.largest = s.load(line).max(self.largest);
        }
        for place in places {
            let weights = softmax_weight(s, s.load(&scores[place]) - self.largest);
            weights.store(&mut scores[place]);
            chains[place % WIDTH] = chains[place % WIDTH] + weights;
        }
        let mut tree = Tree::<S, 1, 1>::new(s);
        for (turn, chain) in SUM_ORDER.into_iter().enumerate() {
            tree.add(turn, [[chains[chain]]]);
        }
        let factor = softmax_weight(s, before - self.largest);
        self.total = self.total.mul_add(factor, tree.sums()[0][0]);
        factor
    }
}

/// Adds up sixteen chains that come in [`SUM_ORDER`]. It holds the sums of 1, 2, 4, 8 and 16 of them.
struct Tree<S: Simd, const M: usize, const N: usize>([[[S::F; N]; M]; 5]);

impl<S: Simd, const M: usize, const N: usize> Tree<S, M, N> {
    #[inline(always)]
    fn new(s: S) -> Self {
        Self([[[s.splat(0.0); N]; M]; 5])
    }

    #[inline(always)]
    fn add(&mut self, turn: usize, mut sums: [[S::F; N]; M]) {
        let level = turn.trailing_ones() as usize;
        for earlier in &self.0[..level] {
            for at in 0..M * N {
                sums[at / N][at % N] = earlier[at / N][at % N] + sums[at / N][at % N];
            }
        }
        self.0[level] = sums;
    }

    #[inline(always)]
    fn sums(&self) -> [[S::F; N]; M] {
        self.0[4]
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

/// The same as decode sums it: in sixteen chains.
#[inline(always)]
fn chained_dots<S: Simd, const M: usize, const N: usize>(
    s: S,
    scalars: [&[f32]; M],
    vectors: [&[Line]; N],
    tree: &mut Tree<S, M, N>,
) -> [[S::F; N]; M] {
    let len = vectors[0].len() / WIDTH;
    let scalars: [_; M] = std::array::from_fn(|i| &scalars[i].as_chunks::<WIDTH>().0[..len]);
    let vectors: [_; N] = std::array::from_fn(|j| &vectors[j].as_chunks::<WIDTH>().0[..len]);
    for (turn, chain) in SUM_ORDER.into_iter().enumerate() {
        let (mut sums, chain) = ([[s.splat(0.0); N]; M], chain % WIDTH);
        for at in 0..len {
            for i in 0..M {
                for j in 0..N {
                    sums[i][j] = s.splat(scalars[i][at][chain]).mul_add(s.load(&vectors[j][at][chain]), sums[i][j]);
                }
            }
        }
        tree.add(turn, sums);
    }
    tree.sums()
}

/// Scores a strip of keys, `M` of them with `N` vectors of queries at a time, and if `chained` as decode does.
#[inline(always)]
pub(super) fn score<S: Simd, const M: usize, const N: usize>(
    s: S,
    chained: bool,
    queries: &[Line],
    width: usize,
    keys: &[f32],
    scores: &mut [Line],
) {
    let (stride, mut tree) = (stride(width) * WIDTH, Tree::<S, M, N>::new(s));
    for vector in (0..queries.len() / width).step_by(N) {
        let queries: [_; N] = std::array::from_fn(|index| &queries[(vector + index) * width..][..width]);
        for cell in (0..STRIP).step_by(M) {
            let keys: [_; M] = std::array::from_fn(|index| &keys[(cell + index) * stride..][..width]);
            let sums = if chained { chained_dots(s, keys, queries, &mut tree) } else { dots(s, keys, queries, width) };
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
