//! Attention for a window of a few rows.
//!
//! The cells are split at fixed slots. A task takes one split of one KV head for all its queries, with a head's
//! values in the lanes, and a second run merges each query's partial results in order.

use super::mask::Reach;
use super::splits::{Cuts, NO_SCORE, Softmax, merge};
use super::{MAX_WIDTH, Problem, Scratch, Totals, tiles, within_tile};
use crate::cells::STRIP;
use crate::math::{lines, lines_mut, softmax_weight};
use crate::memory::Parts;
use crate::pool::lock;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::MAX_WINDOW;
use strata_ops::kv::PAGE_CELLS;

const STRIPS: usize = PAGE_CELLS / STRIP;

/// A partial result is the weighted sum of values, and a line that starts with the largest score, the weights' sum,
/// and the factor that brings the sum of values to the scale of the tile in hand.
fn partial_len(width: usize) -> usize {
    width + WIDTH
}

pub fn partials_len(queries: usize, width: usize, reach: Reach, context: usize) -> usize {
    // A window may start at the end of a tile, and each further row adds a slot.
    let slack = reach.window.map_or(0, |_| PAGE_CELLS + MAX_WINDOW);
    queries * Cuts::of(reach).splits(&(0..reach.most_cells(context) + slack)).len() * partial_len(width)
}

pub fn scratch_len(queries: usize, width: usize) -> usize {
    STRIP * width + queries * (PAGE_CELLS + width)
}

pub(super) fn attend(problem: Problem, partials: &mut [f32]) {
    let Problem { cores, kv_heads, width, .. } = problem;
    let (queries, cuts) = (problem.rows * problem.group, Cuts::of(problem.view.reach));
    let splits = cuts.splits(&problem.slots_of(0..queries));
    let (count, task_len) = (splits.len(), queries * partial_len(width));
    let parts = Parts::new(partials);
    cores.pool.run_on_threads(count * kv_heads, &|task, thread| {
        // The longest splits go first.
        let (split, kv_head) = (count - 1 - task / kv_heads, task % kv_heads);
        // SAFETY: each task has its own split of a head.
        let partials = unsafe { parts.take((kv_head * count + split) * task_len, task_len) };
        let slots = cuts.within(splits.start + split, &problem.slots_of(0..queries));
        let scratch = &mut lock(&problem.scratch[thread]);
        with_simd!(cores.isa, |s| attend_split(s, &problem, kv_head, slots, scratch, partials));
    });
    cores.pool.run(kv_heads * queries, &|task| {
        let (kv_head, query) = (task / queries, task % queries);
        let partial = |split| &partials[(kv_head * count + split) * task_len + query * partial_len(width)..];
        let partials = cuts.splits(&problem.slots(query)).map(|split| partial(split - splits.start));
        let sum = &mut [0.0; MAX_WIDTH][..width];
        with_simd!(cores.isa, |s| {
            let mut softmax = Softmax::new(s);
            for partial in partials {
                let split = Softmax { largest: s.splat(partial[width]), total: s.splat(partial[width + 1]) };
                let factors = softmax.take(s, split);
                for (sum, line) in lines_mut(sum).iter_mut().zip(lines(partial)) {
                    merge(s, s.load(sum), s.load(line), factors).store(sum);
                }
            }
            let (largest, weights) = (first_lane(s, softmax.largest), first_lane(s, softmax.total));
            // SAFETY: each task has its own query.
            unsafe { problem.finish(s, kv_head, query, sum, Totals { largest, weights }) };
        });
    });
}

#[inline(always)]
fn first_lane<S: Simd>(_: S, vector: S::F) -> f32 {
    let mut line = [0.0; WIDTH];
    vector.store(&mut line);
    line[0]
}

#[inline(always)]
fn attend_split<S: Simd>(
    s: S,
    problem: &Problem,
    kv_head: usize,
    slots: Range<usize>,
    scratch: &mut Scratch,
    partials: &mut [f32],
) {
    let (width, placement) = (problem.width, problem.view.own.placement);
    let key_lines = problem.query_width / WIDTH;
    let (cells, scores) = lines_mut(&mut scratch.floats).split_at_mut(STRIP * key_lines);
    let queries = problem.rows * problem.group;
    let (scores, sums) = scores.split_at_mut(queries * STRIPS);
    let (scores, sums) = (scores.as_chunks_mut::<STRIPS>().0, &mut sums[..queries * width / WIDTH]);
    sums.fill([0.0; WIDTH]);
    for partial in partials.chunks_exact_mut(partial_len(width)) {
        partial.fill(0.0);
        partial[width] = NO_SCORE;
    }
    for tile in tiles(&slots) {
        let places = within_tile(&slots, tile);
        let strips = places.start / STRIP..places.end.div_ceil(STRIP);
        let seen: [_; MAX_WINDOW] = std::array::from_fn(|row| within_tile(&problem.view.slots(row), tile));
        let [keys, values, next] = problem.view.tile(0, kv_head, tile, slots.end, &mut scratch.staging);
        for strip in strips.clone() {
            if (tile + 1) * PAGE_CELLS < slots.end {
                problem.view.prefetch(0, kv_head, tile + 1, strip);
            }
            placement.keys.expand(s, keys, strip, cells, key_lines, values);
            problem.expand_rotary(s, tile, strip, cells, key_lines);
            for (query, scores) in scores.iter_mut().enumerate() {
                score(s, lines(problem.query(kv_head, query)), cells, &mut scores[strip]);
            }
        }
        for (query, (scores, partial)) in
            scores.iter_mut().zip(partials.chunks_exact_mut(partial_len(width))).enumerate()
        {
            let seen = &seen[query / problem.group];
            scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
            scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
            weigh(s, scores, &mut partial[width..]);
        }
        for strip in strips {
            placement.values.expand(s, values, strip, cells, width / WIDTH, next);
            for (query, (weights, sum)) in scores.iter().zip(sums.chunks_exact_mut(width / WIDTH)).enumerate() {
                let seen = &seen[query / problem.group];
                let [start, end] = [seen.start, seen.end].map(|place| place.saturating_sub(strip * STRIP).min(STRIP));
                add_values(s, &weights[strip][start..end], &cells[start * width / WIDTH..], sum);
            }
        }
        for (sum, partial) in sums.chunks_exact_mut(width / WIDTH).zip(partials.chunks_exact_mut(partial_len(width))) {
            let factor = s.splat(partial[width + 2]);
            for (sum, out) in sum.iter_mut().zip(lines_mut(partial)) {
                s.load(out).mul_add(factor, s.load(sum)).store(out);
                *sum = [0.0; WIDTH];
            }
        }
    }
}

/// The scores of one query with a strip of keys.
#[inline(always)]
fn score<S: Simd>(s: S, query: &[Line], keys: &[Line], scores: &mut Line) {
    let len = query.len();
    for (four, scores) in scores.as_chunks_mut().0.iter_mut().enumerate() {
        let key = |index: usize| &keys[(4 * four + index) * len..][..len];
        let (keys, mut sums) = ([key(0), key(1), key(2), key(3)], [s.splat(0.0); 4]);
        for (at, line) in query.iter().enumerate() {
            for (key, sum) in keys.iter().zip(&mut sums) {
                *sum = s.load(line).mul_add(s.load(&key[at]), *sum);
            }
        }
        *scores = S::F::sums(sums);
    }
}

/// Turns a tile's scores into weights, and brings the last line of a partial result up to date.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [Line; STRIPS], totals: &mut [f32]) {
    let mut largest = s.splat(totals[0]);
    for line in &*scores {
        largest = s.load(line).max(largest);
    }
    let largest = largest.largest();
    let factor = first_lane(s, softmax_weight(s, s.splat(totals[0] - largest)));
    let mut total = s.splat(0.0);
    for line in scores {
        let weights = softmax_weight(s, s.load(line) - s.splat(largest));
        weights.store(line);
        total = total + weights;
    }
    (totals[0], totals[1], totals[2]) = (largest, totals[1].mul_add(factor, S::F::sums([total; 4])[0]), factor);
}

/// Adds some values to a sum, each times its weight.
#[inline(always)]
fn add_values<S: Simd>(s: S, weights: &[f32], values: &[Line], sum: &mut [Line]) {
    let (values, sum) = (values.as_chunks::<4>().0, sum.as_chunks_mut::<4>().0);
    let len = sum.len();
    for (at, sum) in sum.iter_mut().enumerate() {
        let mut sums = [s.load(&sum[0]), s.load(&sum[1]), s.load(&sum[2]), s.load(&sum[3])];
        for (cell, &weight) in weights.iter().enumerate() {
            for (line, sum) in values[cell * len + at].iter().zip(&mut sums) {
                *sum = s.splat(weight).mul_add(s.load(line), *sum);
            }
        }
        for line in 0..4 {
            sums[line].store(&mut sum[line]);
        }
    }
}
