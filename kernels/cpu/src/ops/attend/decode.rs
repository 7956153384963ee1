//! Attention for a window of a few rows.
//!
//! The keys are split at fixed positions. A task takes one split of one KV head for all its queries, with a head's
//! values in the lanes, and a second run merges each query's partial results in order.

use super::cells::STRIP;
use super::{MAX_WIDTH, Problem};
use crate::math::{add_scaled, lines, lines_mut, scale, softmax_weight};
use crate::memory::Parts;
use crate::pool::lock;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use strata_ops::exact;
use strata_ops::kv::PAGE_CELLS;

/// Splits for each doubling of the position. Their number thus grows slowly, and none is much of the whole.
const SPLITS_AN_OCTAVE: usize = 16;

const STRIPS: usize = PAGE_CELLS / STRIP;

/// The first page of a split.
fn first_page(split: usize) -> usize {
    match (split / SPLITS_AN_OCTAVE).checked_sub(1) {
        None => split,
        Some(octave) => (SPLITS_AN_OCTAVE + split % SPLITS_AN_OCTAVE) << octave,
    }
}

/// The splits that cover some cells.
fn splits(cells: usize) -> usize {
    (0..).take_while(|&split| first_page(split) * PAGE_CELLS < cells).count()
}

/// A partial result is the weighted sum of values, and a line that starts with the largest score and the weights' sum.
fn partial_len(width: usize) -> usize {
    width + WIDTH
}

pub fn partials_len(queries: usize, width: usize, context: usize) -> usize {
    queries * splits(context) * partial_len(width)
}

pub fn scratch_len(queries: usize, width: usize) -> usize {
    STRIP * width + queries * PAGE_CELLS
}

pub(super) fn attend(problem: &Problem, partials: &mut [f32]) {
    let Problem { cores, kv_heads, width, .. } = *problem;
    let (queries, count) = (problem.rows * problem.group, splits(problem.position + problem.rows));
    let task_len = queries * partial_len(width);
    let parts = Parts::new(partials);
    cores.pool.run_on_threads(count * kv_heads, &|task, thread| {
        // The longest splits go first.
        let (split, kv_head) = (count - 1 - task / kv_heads, task % kv_heads);
        // SAFETY: each task has its own split of a head.
        let partials = unsafe { parts.take((kv_head * count + split) * task_len, task_len) };
        let mut scratch = lock(&problem.scratch[thread]);
        with_simd!(cores.isa, |s| attend_split(s, problem, kv_head, split, lines_mut(&mut scratch), partials));
    });
    cores.pool.run(kv_heads * queries, &|task| {
        let (kv_head, query) = (task / queries, task % queries);
        let partial = |split| &partials[(kv_head * count + split) * task_len + query * partial_len(width)..];
        let partials = (0..splits(problem.visible(query))).map(partial);
        let largest = partials.clone().map(|partial| partial[width]).fold(f32::NEG_INFINITY, f32::max);
        let (sum, mut weights) = (&mut [0.0; MAX_WIDTH][..width], 0.0);
        with_simd!(cores.isa, |s| {
            for partial in partials {
                let factor = exact::exp(partial[width] - largest);
                add_scaled(s, sum, factor, partial);
                weights += factor * partial[width + 1];
            }
            // SAFETY: each task has its own query.
            unsafe { problem.finish(s, kv_head, query, sum, weights) };
        });
    });
}

#[inline(always)]
fn attend_split<S: Simd>(
    s: S,
    problem: &Problem,
    kv_head: usize,
    split: usize,
    scratch: &mut [Line],
    partials: &mut [f32],
) {
    let Problem { pages, keys, values, width, .. } = *problem;
    let (cells, scores) = scratch.split_at_mut(STRIP * width / WIDTH);
    let scores = &mut scores.as_chunks_mut::<STRIPS>().0[..problem.rows * problem.group];
    for partial in partials.chunks_exact_mut(partial_len(width)) {
        partial.fill(0.0);
        partial[width] = f32::NEG_INFINITY;
    }
    let end = (problem.position + problem.rows).min(first_page(split + 1) * PAGE_CELLS);
    for page in first_page(split)..end.div_ceil(PAGE_CELLS) {
        let first = page * PAGE_CELLS;
        let strips = (end - first).div_ceil(STRIP).min(STRIPS);
        let (key_head, value_head) = (keys.head(&pages[page], kv_head), values.head(&pages[page], kv_head));
        let next = if first + PAGE_CELLS < end { keys.head(&pages[page + 1], kv_head) } else { &[] };
        for strip in 0..strips {
            keys.expand(s, key_head, strip, cells, width / WIDTH, value_head);
            for (query, scores) in scores.iter_mut().enumerate() {
                score(s, lines(problem.query(kv_head, query)), cells, &mut scores[strip]);
            }
        }
        for (query, (scores, partial)) in
            scores.iter_mut().zip(partials.chunks_exact_mut(partial_len(width))).enumerate()
        {
            if let visible @ 1.. = problem.visible(query).saturating_sub(first) {
                scores.as_flattened_mut()[visible.min(PAGE_CELLS)..].fill(f32::NEG_INFINITY);
                weigh(s, scores, partial);
            }
        }
        for strip in 0..strips {
            values.expand(s, value_head, strip, cells, width / WIDTH, next);
            for (query, (weights, partial)) in
                scores.iter().zip(partials.chunks_exact_mut(partial_len(width))).enumerate()
            {
                let visible = problem.visible(query).saturating_sub(first + strip * STRIP).min(STRIP);
                add_values(s, &weights[strip][..visible], cells, lines_mut(&mut partial[..width]));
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

/// Turns a page's scores into weights, and brings a partial result to their scale.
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

/// Adds the first values of a strip to a sum, each times its weight.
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
