//! Attention in which every row sees all rows. It has the tasks and the inner loops of [a prompt's](super::prompt).

use super::prompt::{QUERIES, VECTORS, add_values, blocked, score, stride};
use super::rope::Turn;
use super::splits::Softmax;
use crate::cells::STRIP;
use crate::math::Rms;
use crate::memory::Parts;
use crate::ops::Pass;
use crate::simd::{Floats, Line, Simd, WIDTH, with_simd};
use std::ops::Range;
use strata_ops::AttendAll;
use strata_ops::kv::PAGE_CELLS;

#[repr(align(64))]
struct Scratch {
    queries: [Line; VECTORS * AttendAll::WIDEST],
    sums: [Line; VECTORS * AttendAll::WIDEST],
    scores: [Line; VECTORS * PAGE_CELLS],
    cells: [Line; PAGE_CELLS * stride(AttendAll::WIDEST)],
}

/// One head of every row.
#[derive(Clone, Copy)]
struct Head<'a> {
    /// The queries, the keys and the values, each from the head's first on.
    parts: [&'a [f32]; 3],
    rows: usize,
    width: usize,
    /// The width of all heads' queries.
    all: usize,
}

impl Head<'_> {
    /// A row's query, key or value: `part` 0, 1 or 2.
    fn part(&self, row: usize, part: usize) -> &[f32] {
        &self.parts[part][row * self.all..][..self.width]
    }

    #[inline(always)]
    fn gather(&self, rows: Range<usize>, part: usize, cells: &mut [f32]) {
        for (row, cell) in rows.zip(cells.chunks_exact_mut(stride(self.width) * WIDTH)) {
            cell[..self.width].copy_from_slice(self.part(row, part));
        }
    }
}

/// A head's width is no multiple of a vector's.
fn normalize(head: &mut [f32], norm: Rms) {
    let factor = (head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32 + norm.eps).sqrt().recip();
    for (at, value) in head.iter_mut().enumerate() {
        *value *= factor * norm.weight.map_or(1.0, |weight| weight[at]);
    }
}

pub fn run(pass: &Pass, op: &AttendAll) {
    let (all, rows, positions) = (pass.buffers.width(op.out), pass.rows.len(), pass.positions(&op.rope));
    let (width, positions) = (all / op.heads, positions.rows());
    for (part, buffer) in op.qkv.into_iter().enumerate() {
        let norm = op.norms.as_ref().map(|norms| pass.weights.norm(&norms[part]));
        pass.cores.for_rows(&mut pass.write(buffer), all, |row, heads| {
            let turn = (part < 2).then(|| Turn::new(&op.rope, positions.of(row, row)));
            for head in heads.chunks_mut(width) {
                norm.into_iter().for_each(|norm| normalize(head, norm));
                turn.iter().for_each(|turn| turn.rotate_sections(op.sections, head));
            }
        });
    }

    let qkv = op.qkv.map(|buffer| pass.read(buffer));
    let (qkv, mut out, blocks) = (qkv.each_ref().map(|part| &**part), pass.write(op.out), rows.div_ceil(QUERIES));
    let (out, isa) = (Parts::new(&mut out), pass.cores.isa);
    pass.cores.pool.run(op.heads * blocks, &|task| {
        let (column, first) = (task / blocks * width, task % blocks * QUERIES);
        let (head, block) =
            (Head { parts: qkv.map(|part| &part[column..]), rows, width, all }, first..rows.min(first + QUERIES));
        let zeros = [0.0; WIDTH];
        let mut scratch = Scratch { queries: [zeros; _], sums: [zeros; _], scores: [zeros; _], cells: [zeros; _] };
        let totals = with_simd!(isa, |s| attend_block(s, head, block.clone(), op, &mut scratch));
        for (index, row) in block.enumerate() {
            let (vector, lane) = (index / WIDTH, index % WIDTH);
            // SAFETY: each task has its own rows of a head.
            let out = unsafe { out.take(row * all + column, width) };
            for (out, sums) in out.iter_mut().zip(&scratch.sums[vector * width..]) {
                *out = sums[lane] / totals[vector][lane];
            }
        }
    });
}

/// Leaves the weighted sums in the scratch, and gives the sums of the weights.
#[inline(always)]
fn attend_block<S: Simd>(
    s: S,
    head: Head,
    block: Range<usize>,
    op: &AttendAll,
    scratch: &mut Scratch,
) -> [Line; VECTORS] {
    let (width, pitch) = (head.width, stride(head.width) * WIDTH);
    let (queries, sums) = (&mut scratch.queries[..VECTORS * width], &mut scratch.sums[..VECTORS * width]);
    let (scores, cells) = (&mut scratch.scores, scratch.cells.as_flattened_mut());
    for (lane, row) in block.clone().enumerate() {
        for (line, value) in queries[lane / WIDTH * width..].iter_mut().zip(head.part(row, 0)) {
            line[lane % WIDTH] = op.scale * value;
        }
    }
    let mut softmax = [Softmax::new(s); VECTORS];
    for first in (0..head.rows).step_by(PAGE_CELLS) {
        let count = PAGE_CELLS.min(head.rows - first);
        head.gather(first..first + count, 1, cells);
        for cell in (0..count).step_by(STRIP) {
            blocked!(S, VECTORS, score(s, false, queries, width, &cells[cell * pitch..], &mut scores[cell..]));
        }
        if let Some(run) = op.run {
            for (lane, row) in block.clone().enumerate() {
                let hidden = (0..count).filter(|cell| (first + cell) / run != row / run);
                hidden.for_each(|cell| scores[lane / WIDTH * PAGE_CELLS + cell][lane % WIDTH] = f32::NEG_INFINITY);
            }
        }
        let mut factors = [s.splat(0.0); VECTORS];
        for (vector, scores) in scores.chunks_exact_mut(PAGE_CELLS).enumerate() {
            factors[vector] = softmax[vector].weigh(s, scores, 0..count);
        }
        head.gather(first..first + count, 2, cells);
        blocked!(S, VECTORS, add_values(s, scores, &factors, &cells[..count * pitch], sums));
    }
    let mut totals = [[0.0; WIDTH]; VECTORS];
    for (softmax, total) in softmax.iter().zip(&mut totals) {
        softmax.total.store(total);
    }
    totals
}
