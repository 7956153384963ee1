//! The pooling of a group of positions into one cell.

use super::MAX_WIDTH;
use super::rope::Turn;
use crate::math::{lines, lines_mut, moments, softmax_weight};
use crate::ops::Pass;
use crate::sequences::Sequences;
use crate::simd::{Floats, Simd, WIDTH, with_simd};
use strata_ops::{CacheSpec, Pool, Segment};

/// A layer norm with its weights at hand.
#[derive(Clone, Copy)]
struct ValueNorm<'a> {
    weight: &'a [f32],
    bias: &'a [f32],
    eps: f32,
}

/// One position of a group.
struct Member<'a> {
    /// All of the row's values, since a norm takes them all.
    values: &'a [f32],
    /// The row's scores and its bias.
    scores: Option<[&'a [f32]; 2]>,
    /// The first line of the part that this group takes.
    first: usize,
}

/// Gives the bytes of values and scores that it pooled.
pub fn run(pass: &Pass, op: &Pool, sequences: &mut Sequences) -> usize {
    let (spec @ CacheSpec { width, .. }, row_width) = (pass.program[op.cache], pass.buffers.width(op.values));
    let (isa, group, halves, weights) = (pass.cores.isa, spec.group(), row_width / width, pass.weights);
    let (norm, bias) = (weights.optional_norm(&op.norm), op.scores.as_ref().map(|scores| weights.vector(&scores.bias)));
    let value_norm = op.value_norm.as_ref().map(|norm| ValueNorm {
        weight: weights.vector(&norm.weight),
        bias: weights.vector(&norm.bias),
        eps: norm.eps,
    });
    let positions = pass.positions(&op.rope);
    let (positions, mut bytes) = (positions.rows(), 0);
    for piece in pass.pieces {
        let Segment { position, rows, .. } = piece.segment;
        let scores = op.scores.as_ref().map(|scores| pass.read_piece(scores.scores, piece));
        let (values, scores) = (&*pass.read_piece(op.values, piece), scores.as_deref().unwrap_or_default());
        let (mut ring, cache) = sequences.ring_and_writer(piece.segment, op.ring, op.cache);
        let fresh = |row: usize| [values, scores].map(|all| all.chunks(row_width).nth(row).unwrap_or_default());
        let cells = position / group..(position + rows) / group;
        pass.cores.pool.run(cells.len(), &|task| {
            let cell = cells.start + task;
            let member = |at: usize| {
                let [values, scores] =
                    if at < position { ring.row(at).split_at(row_width).into() } else { fresh(at - position) };
                let scores = bias.map(|bias| [scores, &bias[at % group * row_width..]]);
                Member { values, scores, first: (at / group + halves - 1 - cell) * width / WIDTH }
            };
            let members: Vec<_> = ((cell + 1).saturating_sub(halves) * group..(cell + 1) * group).map(member).collect();
            let (pooled, key) = (&mut [0.0; MAX_WIDTH][..width], &mut [0.0; MAX_WIDTH][..width]);
            let turn = Turn::new(&op.rope, positions.of(piece.first + (cell + 1) * group - 1 - position, cell * group));
            with_simd!(isa, |s| {
                pool(s, &members, value_norm, pooled);
                turn.apply(s, &op.rope, pooled, norm, key);
                // SAFETY: each task has its own cell.
                unsafe { cache.store(cache.placement.keys, 0, cell, key) };
            });
        });
        ring.remember(piece.segment, |row, out| {
            let ([values, scores], (first, second)) = (fresh(row), out.split_at_mut(row_width));
            first.copy_from_slice(values);
            second[..scores.len()].copy_from_slice(scores);
        });
        bytes += cells.len() * group * pass.program[op.ring].width * size_of::<f32>();
    }
    bytes
}

impl Member<'_> {
    /// Without scores, all members score alike.
    #[inline(always)]
    fn score<S: Simd>(&self, s: S, line: usize) -> S::F {
        match self.scores {
            Some([scores, bias]) => s.load(&lines(scores)[self.first + line]) + s.load(&lines(bias)[self.first + line]),
            None => s.splat(0.0),
        }
    }
}

/// Adds the members' weighted mean to `out`, which holds zeros.
#[inline(always)]
fn pool<S: Simd>(s: S, members: &[Member], norm: Option<ValueNorm>, out: &mut [f32]) {
    let out = lines_mut(out);
    let (mut largest, mut totals) = ([s.splat(f32::MIN); MAX_WIDTH / WIDTH], [s.splat(0.0); MAX_WIDTH / WIDTH]);
    for member in members {
        for (line, largest) in largest[..out.len()].iter_mut().enumerate() {
            *largest = member.score(s, line).max(*largest);
        }
    }
    for member in members {
        let (mean, factor) = match norm {
            Some(norm) => moments(s, member.values, norm.eps),
            None => (0.0, 1.0),
        };
        for (line, sum) in out.iter_mut().enumerate() {
            let at = member.first + line;
            let mut value = s.load(&lines(member.values)[at]);
            if let Some(ValueNorm { weight, bias, .. }) = norm {
                let standard = (value - s.splat(mean)) * s.splat(factor);
                value = standard.mul_add(s.load(&lines(weight)[at]), s.load(&lines(bias)[at]));
            }
            let weight = softmax_weight(s, member.score(s, line) - largest[line]);
            weight.mul_add(value, s.load(sum)).store(sum);
            totals[line] = totals[line] + weight;
        }
    }
    for (sum, total) in out.iter_mut().zip(totals) {
        (s.load(sum) / total).store(sum);
    }
}
