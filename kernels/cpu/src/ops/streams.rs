//! Parallel residual streams.

use super::Pass;
use crate::math::{add_scaled, dot, gated, lines, lines_mut, scale};
use crate::simd::{Floats, Line, Simd, with_simd};
use std::array::from_fn;
use strata_ops::{Blend, ReadStreams, Recall, STREAMS, Sinkhorn, WriteStreams, exact};

/// `M[from][to]`.
type Mixing = [[f32; STREAMS]; STREAMS];

pub fn read(pass: &Pass, op: &ReadStreams) {
    let (isa, width, input) = (pass.cores.isa, pass.buffers.width(op.out), &*pass.read(op.input));
    let (by, bias) = match &op.blend {
        Blend::Mean => (op.input, &[][..]),
        Blend::Gated { gates } => (*gates, &[][..]),
        Blend::Weighted { mixes, bias, .. } => (*mixes, pass.weights.vector(bias)),
    };
    let (by_width, by) = (pass.buffers.width(by), &*pass.read(by));
    pass.cores.for_rows(&mut pass.write(op.out), width, |row, out| {
        let by = &by[row * by_width..];
        out.fill(0.0);
        with_simd!(isa, |s| for (stream, input) in
            input[row * STREAMS * width..].chunks(width).take(STREAMS).enumerate()
        {
            let share = 1.0 / STREAMS as f32;
            match op.blend {
                Blend::Mean => add_scaled(s, out, share, input),
                Blend::Weighted { scale, eps, .. } => {
                    add_scaled(s, out, exact::sigmoid(scale.mul_add(by[stream], bias[stream])) + eps, input);
                }
                Blend::Gated { .. } => {
                    for ((out, line), gate) in
                        lines_mut(out).iter_mut().zip(lines(input)).zip(lines(&by[stream * width..]))
                    {
                        gated(s, s.load(line), s.load(gate)).mul_add(s.splat(share), s.load(out)).store(out);
                    }
                }
            }
        });
    });
}

pub fn write(pass: &Pass, op: &WriteStreams) {
    let (isa, width, result) = (pass.cores.isa, pass.buffers.width(op.result), &*pass.read(op.result));
    let (mixes_width, mixes) = (pass.buffers.width(op.mixes), &*pass.read(op.mixes));
    let bias = op.bias.as_ref().map(|bias| pass.weights.vector(bias));
    pass.cores.for_rows(&mut pass.write(op.streams), STREAMS * width, |row, streams| {
        let (mixes, result) = (&mixes[row * mixes_width..], &result[row * width..][..width]);
        let logit =
            |scale: f32, at: usize| scale * mixes[op.column + at] + bias.map_or(0.0, |bias| bias[op.column + at]);
        let gains: [_; STREAMS] = from_fn(|to| 2.0 * exact::sigmoid(logit(op.scale, to)));
        let mixing = op.sinkhorn.map(|sinkhorn| {
            balance(sinkhorn, from_fn(|from| from_fn(|to| logit(sinkhorn.scale, STREAMS * (from + 1) + to))))
        });
        with_simd!(isa, |s| {
            if let Some(mixing) = &mixing {
                mix(s, mixing, lines_mut(streams));
            }
            for (stream, gain) in streams.chunks_mut(width).zip(gains) {
                add_scaled(s, stream, gain, result);
            }
        });
    });
}

/// Turns logits into a matrix whose rows and columns all sum to about 1.
fn balance(Sinkhorn { rounds, eps, .. }: Sinkhorn, logits: Mixing) -> Mixing {
    let share_rows = |matrix: Mixing, eps: f32| {
        matrix.map(|row| {
            let sum = row.iter().sum::<f32>() + eps;
            row.map(|value| value / sum)
        })
    };
    let share_columns = |matrix: Mixing| {
        let sums: [_; STREAMS] = from_fn(|to| matrix.iter().map(|row| row[to]).sum::<f32>() + eps);
        matrix.map(|row| from_fn(|to| row[to] / sums[to]))
    };
    let powers = logits.map(|row| {
        let largest = row.into_iter().fold(f32::MIN, f32::max);
        row.map(|logit| (logit - largest).exp())
    });
    let first = share_columns(share_rows(powers, 0.0).map(|row| row.map(|value| value + eps)));
    (1..rounds).fold(first, |matrix, _| share_columns(share_rows(matrix, eps)))
}

#[inline(always)]
fn mix<S: Simd>(s: S, mixing: &Mixing, streams: &mut [Line]) {
    let len = streams.len() / STREAMS;
    for at in 0..len {
        let mut sums = [s.splat(0.0); STREAMS];
        for (from, shares) in mixing.iter().enumerate() {
            for (sum, &share) in sums.iter_mut().zip(shares) {
                *sum = s.splat(share).mul_add(s.load(&streams[from * len + at]), *sum);
            }
        }
        for (to, sum) in sums.into_iter().enumerate() {
            sum.store(&mut streams[to * len + at]);
        }
    }
}

pub fn recall(pass: &Pass, op: &Recall) {
    let (isa, width) = (pass.cores.isa, pass.buffers.width(op.value));
    let (keys, queries, value) = (&*pass.read(op.keys), &*pass.read(op.queries), &*pass.read(op.value));
    let out = &mut *pass.write(op.out);
    pass.cores.for_rows(out, width, |stream, out| {
        out.copy_from_slice(&value[stream / STREAMS * width..][..width]);
        with_simd!(isa, |s| {
            let x = dot(s, &keys[stream * width..][..width], &queries[stream * width..]) / (width as f32).sqrt();
            let root = if x == 0.0 { 0.0 } else { x.signum() * x.abs().max(1e-6).sqrt() };
            scale(s, out, exact::sigmoid(root));
        });
    });
    pass.cores.for_rows(&mut pass.write(op.streams), width, |stream, values| {
        with_simd!(isa, |s| add_scaled(s, values, 1.0, &out[stream * width..]));
    });
}
