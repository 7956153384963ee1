//! Attention for a window of a few rows.
//!
//! The cells are split at fixed slots. A task takes one split of one KV head for all its queries, with a head's
//! values in the lanes, and a second run merges each query's partial results in order.

use super::mask::Reach;
use super::{MAX_WIDTH, Problem, Scratch, Totals, tiles, within_tile};
use crate::cells::STRIP;
use crate::math::{add_scaled, lines, lines_mut, scale, softmax_weight};
use crate::memory::Parts;
use crate::pool::lock;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{MAX_WINDOW, exact};

/// Splits for each doubling of the position. Their number thus grows slowly, and none is much of the whole.
const SPLITS_AN_OCTAVE: usize = 16;

const STRIPS: usize = PAGE_CELLS / STRIP;

/// Where the slots are split.
#[derive(Clone, Copy)]
enum Cuts {
    /// Ever further apart, for slots that start at 0.
    Octaves,
    /// At every tile, for a window that moves through the positions.
    Tiles,
}

impl Cuts {
    fn of(reach: Reach) -> Self {
        if reach.window.is_some() && reach.picks.is_none() { Self::Tiles } else { Self::Octaves }
    }

    fn first_tile(self, split: usize) -> usize {
        match (self, (split / SPLITS_AN_OCTAVE).checked_sub(1)) {
            (Self::Octaves, Some(octave)) => (SPLITS_AN_OCTAVE + split % SPLITS_AN_OCTAVE) << octave,
            _ => split,
        }
    }

    /// The splits that cover some slots.
    fn splits(self, slots: &Range<usize>) -> Range<usize> {
        match self {
            Self::Octaves => 0..(0..).take_while(|&split| self.first_tile(split) * PAGE_CELLS < slots.end).count(),
            Self::Tiles => tiles(slots),
        }
    }
}

/// A partial result is the weighted sum of values, and a line that starts with the largest score and the weights' sum.
fn partial_len(width: usize) -> usize {
    width + WIDTH
}

pub fn partials_len(queries: usize, width: usize, reach: Reach, context: usize) -> usize {
    // A window may start at the end of a tile, and each further row adds a slot.
    let slack = reach.window.map_or(0, |_| PAGE_CELLS + MAX_WINDOW);
    queries * Cuts::of(reach).splits(&(0..reach.most_cells(context) + slack)).len() * partial_len(width)
}

pub fn scratch_len(queries: usize, width: usize) -> usize {
    STRIP * width + queries * PAGE_CELLS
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
        let [start, end] = [split, split + 1].map(|split| cuts.first_tile(splits.start + split) * PAGE_CELLS);
        let scratch = &mut lock(&problem.scratch[thread]);
        with_simd!(cores.isa, |s| attend_split(s, &problem, kv_head, start..end, scratch, partials));
    });
    cores.pool.run(kv_heads * queries, &|task| {
        let (kv_head, query) = (task / queries, task % queries);
        let partial = |split| &partials[(kv_head * count + split) * task_len + query * partial_len(width)..];
        let partials = cuts.splits(&problem.slots(query)).map(|split| partial(split - splits.start));
        let largest = partials.clone().map(|partial| partial[width]).fold(f32::NEG_INFINITY, f32::max);
        let (sum, mut weights) = (&mut [0.0; MAX_WIDTH][..width], 0.0);
        with_simd!(cores.isa, |s| {
            for partial in partials {
                let factor = exact::exp(partial[width] - largest);
                add_scaled(s, sum, factor, partial);
                weights += factor * partial[width + 1];
            }
            // SAFETY: each task has its own query.
            unsafe { problem.finish(s, kv_head, query, sum, Totals { largest, weights }) };
        });
    });
}

#[inline(always)]
fn attend_split<S: Simd>(
    s: S,
    problem: &Problem,
    kv_head: usize,
    split: Range<usize>,
    scratch: &mut Scratch,
    partials: &mut [f32],
) {
    let (width, placement) = (problem.width, problem.view.own.placement);
    let (cells, scores) = lines_mut(&mut scratch.floats).split_at_mut(STRIP * width / WIDTH);
    let scores = &mut scores.as_chunks_mut::<STRIPS>().0[..problem.rows * problem.group];
    for partial in partials.chunks_exact_mut(partial_len(width)) {
        partial.fill(0.0);
        partial[width] = f32::NEG_INFINITY;
    }
    let all = problem.slots_of(0..scores.len());
    let slots = all.start.max(split.start)..all.end.min(split.end);
    for tile in tiles(&slots) {
        let places = within_tile(&slots, tile);
        let strips = places.start / STRIP..places.end.div_ceil(STRIP);
        let seen: [_; MAX_WINDOW] = std::array::from_fn(|row| within_tile(&problem.view.slots(row), tile));
        let [keys, values, next] = problem.view.tile(0, kv_head, tile, slots.end, &mut scratch.staging);
        for strip in strips.clone() {
            if (tile + 1) * PAGE_CELLS < slots.end {
                problem.view.prefetch(0, kv_head, tile + 1, strip);
            }
            placement.keys.expand(s, keys, strip, cells, width / WIDTH, values);
            for (query, scores) in scores.iter_mut().enumerate() {
                score(s, lines(problem.query(kv_head, query)), cells, &mut scores[strip]);
            }
        }
        for (query, (scores, partial)) in
            scores.iter_mut().zip(partials.chunks_exact_mut(partial_len(width))).enumerate()
        {
            let seen = &seen[query / problem.group];
            if !seen.is_empty() {
                scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
                scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
                weigh(s, scores, partial);
            }
        }
        for strip in strips {
            placement.values.expand(s, values, strip, cells, width / WIDTH, next);
            for (query, (weights, partial)) in
                scores.iter().zip(partials.chunks_exact_mut(partial_len(width))).enumerate()
            {
                let seen = &seen[query / problem.group];
                let [start, end] = [seen.start, seen.end].map(|place| place.saturating_sub(strip * STRIP).min(STRIP));
                let values = &cells[start * width / WIDTH..];
                add_values(s, &weights[strip][start..end], values, lines_mut(&mut partial[..width]));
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

/// Turns a tile's scores into weights, and brings a partial result to their scale.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [Line; STRIPS], partial: &mut [f32]) {
    let (sum, totals) = partial.split_at_mut(partial.len() - WIDTH);
    let mut largest = s.splat(totals[0]);
    for line in &*scores {
        largest = s.load(line).max(largest);
    }
    let largest = largest.largest();
    if largest > totals[0] {
        let factor = exact::exp(totals[0] - largest);
        scale(s, sum, factor);
        (totals[0], totals[1]) = (largest, factor * totals[1]);
    }
    let mut total = s.splat(0.0);
    for line in scores {
        let weights = softmax_weight(s, s.load(line) - s.splat(largest));
        weights.store(line);
        total = total + weights;
    }
    totals[1] += total.sum();
}

/// Adds some values to a sum, each times its weight.
#[inline(always)]
fn add_values<S: Simd>(s: S, weights: &[f32], values: &[Line], sum: &mut [Line]) {
    let (values, sum) = (values.as_chunks::<4>().0, sum.as_chunks_mut::<4>().0);
    let len = sum.len();
    for (at, sum) in sum.iter_mut().enumerate() {
        let mut sums = [s.splat(0.0); 4];
        for (cell, &weight) in weights.iter().enumerate() {
            for (line, sum) in values[cell * len + at].iter().zip(&mut sums) {
                *sum = s.splat(weight).mul_add(s.load(line), *sum);
            }
        }
        for line in 0..4 {
            (s.load(&sum[line]) + sums[line]).store(&mut sum[line]);
        }
    }
}
