//! Attention for many rows.
//!
//! A task takes 64 queries of one KV head through the cache, a page at a time. Each query has a lane of its own, so
//! the softmax needs no sums across lanes, and no query's result depends on its neighbours.

use super::cells::STRIP;
use super::{MAX_WIDTH, Problem};
use crate::math::{lines_mut, softmax_weight};
use crate::pool::lock;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;

/// Vectors of queries in a task.
const VECTORS: usize = 4;

const QUERIES: usize = VECTORS * WIDTH;

/// Lines in an expanded cell. The spare one keeps the cells of a page out of each other's sets in the cache.
fn stride(width: usize) -> usize {
    width / WIDTH + 1
}

pub fn scratch_len(width: usize) -> usize {
    (2 * width + PAGE_CELLS) * QUERIES + PAGE_CELLS * stride(width) * WIDTH
}

pub(super) fn attend(problem: &Problem) {
    let queries = problem.rows * problem.group;
    let blocks = queries.div_ceil(QUERIES);
    problem.cores.pool.run_on_threads(problem.kv_heads * blocks, &|task, thread| {
        // Threads share a head's pages in the last cache, and the queries that see the most go first.
        let (kv_head, first) = (task / blocks, (blocks - 1 - task % blocks) * QUERIES);
        let (block, mut scratch) = (first..queries.min(first + QUERIES), lock(&problem.scratch[thread]));
        let scratch = lines_mut(&mut scratch);
        with_simd!(problem.cores.isa, |s| attend_block(s, problem, kv_head, block, scratch));
    });
}

/// The queries, scores and sums all hold a run of lines for one vector of queries, and then for the next.
#[inline(always)]
fn attend_block<S: Simd>(s: S, problem: &Problem, kv_head: usize, block: Range<usize>, scratch: &mut [Line]) {
    let Problem { pages, keys, values, width, .. } = *problem;
    let (queries, scratch) = scratch.split_at_mut(VECTORS * width);
    let (sums, scratch) = scratch.split_at_mut(VECTORS * width);
    let (scores, cells) = scratch.split_at_mut(VECTORS * PAGE_CELLS);
    queries.fill([0.0; WIDTH]);
    sums.fill([0.0; WIDTH]);
    let mut last_seen = [[(problem.visible(block.end - 1) - 1) as f32; WIDTH]; VECTORS];
    for (lane, query) in block.clone().enumerate() {
        for (line, &value) in queries[lane / WIDTH * width..].iter_mut().zip(problem.query(kv_head, query)) {
            line[lane % WIDTH] = value;
        }
        last_seen[lane / WIDTH][lane % WIDTH] = (problem.visible(query) - 1) as f32;
    }
    let mut softmax = [Softmax::new(s); VECTORS];
    let (stride, end) = (stride(width), problem.visible(block.end - 1));
    for (page, first) in (0..end).step_by(PAGE_CELLS).enumerate() {
        let count = PAGE_CELLS.min(end - first);
        let (key_head, value_head) = (keys.head(&pages[page], kv_head), values.head(&pages[page], kv_head));
        let next = if first + PAGE_CELLS < end { keys.head(&pages[page + 1], kv_head) } else { &[] };
        for strip in 0..count.div_ceil(STRIP) {
            keys.expand(s, key_head, strip, cells, stride, value_head);
            if const { S::BLOCK == 8 } {
                score::<S, 8, 2>(s, queries, cells.as_flattened(), stride * WIDTH, &mut scores[strip * STRIP..]);
            } else {
                score::<S, 4, 1>(s, queries, cells.as_flattened(), stride * WIDTH, &mut scores[strip * STRIP..]);
            }
        }
        let mut factors = [s.splat(0.0); VECTORS];
        for (vector, scores) in scores.chunks_exact_mut(PAGE_CELLS).enumerate() {
            for position in problem.visible(block.start).max(first)..first + count {
                let (line, seen) = (&mut scores[position - first], &last_seen[vector]);
                *line = std::array::from_fn(
                    |lane| if seen[lane] < position as f32 { f32::NEG_INFINITY } else { line[lane] },
                );
            }
            factors[vector] = softmax[vector].weigh(s, &mut scores[..count]);
        }
        for strip in 0..count.div_ceil(STRIP) {
            values.expand(s, value_head, strip, &mut cells[strip * STRIP * stride..], stride, next);
        }
        let cells = cells[..count * stride].as_flattened();
        if const { S::BLOCK == 8 } {
            add_values::<S, 8, 2>(s, scores, &factors, cells, stride * WIDTH, sums);
        } else {
            add_values::<S, 4, 1>(s, scores, &factors, cells, stride * WIDTH, sums);
        }
    }
    let (sum, mut totals) = (&mut [0.0; MAX_WIDTH][..width], [0.0; WIDTH]);
    for (lane, query) in block.enumerate() {
        sum.iter_mut().zip(&sums[lane / WIDTH * width..]).for_each(|(value, line)| *value = line[lane % WIDTH]);
        softmax[lane / WIDTH].total.store(&mut totals);
        // SAFETY: each task has its own queries.
        unsafe { problem.finish(s, kv_head, query, sum, totals[lane % WIDTH]) };
    }
}

/// The running softmax of a vector of queries.
#[derive(Clone, Copy)]
struct Softmax<S: Simd> {
    largest: S::F,
    total: S::F,
}

impl<S: Simd> Softmax<S> {
    #[inline(always)]
    fn new(s: S) -> Self {
        Self { largest: s.splat(f32::NEG_INFINITY), total: s.splat(0.0) }
    }

    /// Turns a page's scores into weights, and gives the factor that brings earlier sums to their scale.
    #[inline(always)]
    fn weigh(&mut self, s: S, scores: &mut [Line]) -> S::F {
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

/// Scores a strip of keys, `M` of them with `N` vectors of queries at a time.
#[inline(always)]
fn score<S: Simd, const M: usize, const N: usize>(
    s: S,
    queries: &[Line],
    keys: &[f32],
    stride: usize,
    scores: &mut [Line],
) {
    let width = queries.len() / VECTORS;
    for vector in (0..VECTORS).step_by(N) {
        let queries: [_; N] = std::array::from_fn(|index| &queries[(vector + index) * width..][..width]);
        for cell in (0..STRIP).step_by(M) {
            let keys: [_; M] = std::array::from_fn(|index| &keys[(cell + index) * stride..][..width]);
            let mut sums = [[s.splat(0.0); N]; M];
            for at in 0..width {
                add_outer(s, &keys.map(|key| key[at]), queries.map(|queries| &queries[at]), &mut sums);
            }
            for (cell, sums) in (cell..).zip(sums) {
                for (vector, sum) in (vector..).zip(sums) {
                    sum.store(&mut scores[vector * PAGE_CELLS + cell]);
                }
            }
        }
    }
}

/// Rescales the sums and adds a page's weighted values: `M` of a head's values with `N` vectors of queries at a time.
/// The page is summed on its own, as a sum of many keys would drown each single one.
#[inline(always)]
fn add_values<S: Simd, const M: usize, const N: usize>(
    s: S,
    weights: &[Line],
    factors: &[S::F; VECTORS],
    values: &[f32],
    stride: usize,
    out: &mut [Line],
) {
    let (width, count) = (out.len() / VECTORS, values.len() / stride);
    for column in (0..width).step_by(M) {
        for vector in (0..VECTORS).step_by(N) {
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
