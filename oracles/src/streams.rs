//! Parallel residual streams, a row at a time.

use crate::math::{add_scaled, dot, sigmoid, softmax, values};
use crate::sequence::Row;
use strata_ops::{Blend, ReadStreams, Recall, STREAMS, Sinkhorn, WriteStreams};

pub fn read(op: &ReadStreams, buffers: Row) -> Vec<f64> {
    let input = buffers(op.input);
    let width = input.len() / STREAMS;
    let weights: Vec<f64> = match &op.blend {
        Blend::Mean => vec![1.0 / STREAMS as f64; input.len()],
        Blend::Gated { gates } => buffers(*gates).iter().map(|&gate| sigmoid(gate) / STREAMS as f64).collect(),
        Blend::Weighted { mixes, scale, bias, eps } => {
            let bias = values(bias);
            let weight = |s: usize| sigmoid(f64::from(*scale) * buffers(*mixes)[s] + bias[s]) + f64::from(*eps);
            (0..STREAMS).flat_map(|s| vec![weight(s); width]).collect()
        }
    };
    (0..width).map(|i| (0..STREAMS).map(|s| weights[s * width + i] * input[s * width + i]).sum()).collect()
}

/// The new streams.
pub fn write(op: &WriteStreams, buffers: Row) -> Vec<f64> {
    let (result, mixes) = (buffers(op.result), buffers(op.mixes));
    let bias = op.bias.as_ref().map_or_else(|| vec![0.0; mixes.len()], values);
    let logit = |scale: f32, index: usize| f64::from(scale) * mixes[op.column + index] + bias[op.column + index];
    let matrix = match op.sinkhorn {
        Some(rule) => sinkhorn(rule, |s, d| logit(rule.scale, STREAMS + STREAMS * s + d)),
        None => square(|s, d| f64::from(s == d)),
    };
    let stream = |d: usize| {
        let mut sum = vec![0.0; result.len()];
        for (s, old) in buffers(op.streams).chunks(result.len()).enumerate() {
            add_scaled(&mut sum, matrix[s][d], old);
        }
        add_scaled(&mut sum, 2.0 * sigmoid(logit(op.scale, d)), result);
        sum
    };
    (0..STREAMS).flat_map(stream).collect()
}

type Square = [[f64; STREAMS]; STREAMS];

fn square(entry: impl Fn(usize, usize) -> f64) -> Square {
    std::array::from_fn(|s| std::array::from_fn(|d| entry(s, d)))
}

fn sinkhorn(rule: Sinkhorn, logit: impl Fn(usize, usize) -> f64) -> Square {
    let (eps, logits) = (f64::from(rule.eps), square(logit));
    let by_rows = |m: Square| square(|s, d| m[s][d] / (m[s].iter().sum::<f64>() + eps));
    let by_columns = |m: Square| square(|s, d| m[s][d] / (m.iter().map(|row| row[d]).sum::<f64>() + eps));
    let first = by_columns(square(|s, d| softmax(&logits[s])[d] + eps));
    (1..rule.rounds).fold(first, |m, _| by_columns(by_rows(m)))
}

/// The operation's `out`.
pub fn recall(op: &Recall, buffers: Row) -> Vec<f64> {
    let value = buffers(op.value);
    let stream = |(key, query): (&[f64], &[f64])| {
        let x = dot(key, query) / (value.len() as f64).sqrt();
        let sign = f64::from(x > 0.0) - f64::from(x < 0.0);
        let gate = sigmoid(sign * x.abs().max(1e-6).sqrt());
        value.iter().map(move |value| gate * value)
    };
    buffers(op.keys).chunks(value.len()).zip(buffers(op.queries).chunks(value.len())).flat_map(stream).collect()
}
