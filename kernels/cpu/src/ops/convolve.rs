//! The causal, depthwise convolution.

use super::Pass;
use crate::math::{gated, line_or, lines, lines_mut};
use crate::sequences::Sequences;
use crate::simd::{Floats, Simd, with_simd};
use strata_ops::{Convolve, Convolved};

const MAX_TAPS: usize = 8;

/// One tap's weights, and the row that it takes: `input ∘ times`.
#[derive(Clone, Copy, Default)]
struct Tap<'a> {
    weights: &'a [f32],
    input: &'a [f32],
    times: Option<&'a [f32]>,
}

/// Gives the bytes of its taps and of the earlier rows that they took.
pub fn run(pass: &Pass, op: &Convolve, sequences: &mut Sequences) -> usize {
    let (isa, width, weights) = (pass.cores.isa, pass.buffers.width(op.input), pass.weights.vector(&op.taps));
    let (gate, mut out) = match op.result {
        Convolved::Gated { gate, out } => (Some(gate), pass.write(out)),
        Convolved::Added { stream } => (None, pass.write(stream)),
    };
    for piece in pass.pieces {
        let [times, gate] = [op.times, gate].map(|buffer| Some(pass.read_piece(buffer?, piece)));
        let (input, times, gate) = (&*pass.read_piece(op.input, piece), times.as_deref(), gate.as_deref());
        let (position, mut ring) = (piece.segment.position, sequences.ring(piece.segment.slot, op.ring));
        let fresh = |row: usize| (&input[row * width..], times.map(|times| &times[row * width..]));
        pass.cores.for_rows(&mut out[piece.values(width)], width, |row, out| {
            let (mut taps, mut count) = ([Tap::default(); MAX_TAPS], 0);
            for (weights, at) in weights.rchunks(width).zip((0..=position + row).rev().step_by(op.dilation)) {
                let (input, times) = if at < position { (ring.row(at), None) } else { fresh(at - position) };
                taps[count] = Tap { weights, input, times };
                count += 1;
            }
            with_simd!(isa, |s| convolve(s, &taps[..count], gate.map(|gate| &gate[row * width..]), out));
        });
        ring.remember(piece.segment, |row, out| {
            let (input, times) = fresh(row);
            out.copy_from_slice(&input[..width]);
            out.iter_mut().zip(times.unwrap_or_default()).for_each(|(out, factor)| *out *= factor);
        });
    }
    (1 + pass.pieces.len()) * size_of_val(weights)
}

/// With a gate, `out = gate ∘ c`. Without, `out += silu(c)`.
#[inline(always)]
fn convolve<S: Simd>(s: S, taps: &[Tap], gate: Option<&[f32]>, out: &mut [f32]) {
    for (at, out) in lines_mut(out).iter_mut().enumerate() {
        let mut sum = s.splat(0.0);
        for tap in taps {
            let x = s.load(&lines(tap.input)[at]) * line_or(s, tap.times, at, 1.0);
            sum = s.load(&lines(tap.weights)[at]).mul_add(x, sum);
        }
        match gate {
            Some(gate) => s.load(&lines(gate)[at]) * sum,
            None => s.load(out) + gated(s, sum, sum),
        }
        .store(out);
    }
}
