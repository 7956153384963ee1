//! Routed and shared experts.

use crate::Rows;
use crate::math::{add_scaled, product, sigmoid, softmax, swiglu};
use strata_ops::exact::GROUP;
use strata_ops::{BatchKind, Experts, Matrix};

/// What the operation adds to its stream, before the scale.
pub fn mix(op: &Experts, kind: BatchKind, inputs: &Rows) -> Rows {
    let mut sums = vec![vec![0.0; op.down.rows.len()]; inputs.len()];
    let mut takers = vec![Vec::new(); op.count()];
    for (row, logits) in apply(&op.router, kind, inputs).iter().enumerate() {
        let mut kept: Vec<usize> = (0..op.count()).collect();
        kept.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        kept.truncate(op.used);
        let weights = softmax(&kept.iter().map(|&expert| logits[expert]).collect::<Vec<_>>());
        kept.into_iter().zip(weights).for_each(|(expert, weight)| takers[expert].push((row, weight)));
    }
    for (expert, takers) in takers.iter().enumerate().filter(|(_, takers)| !takers.is_empty()) {
        let inputs = takers.iter().map(|&(row, _)| inputs[row].clone()).collect();
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(expert));
        for (&(row, weight), result) in takers.iter().zip(feed_forward(matrices.each_ref(), kind, &inputs)) {
            add_scaled(&mut sums[row], weight, &result);
        }
    }
    if let Some(shared) = &op.shared {
        let logits = shared.weight.as_ref().map(|weight| apply(weight, kind, inputs));
        for (row, result) in feed_forward([&shared.gate, &shared.up, &shared.down], kind, inputs).iter().enumerate() {
            add_scaled(&mut sums[row], logits.as_ref().map_or(1.0, |logits| sigmoid(logits[row][0])), result);
        }
    }
    sums
}

fn feed_forward([gate, up, down]: [&Matrix; 3], kind: BatchKind, inputs: &Rows) -> Rows {
    apply(down, kind, &swiglu(&apply(gate, kind, inputs), &apply(up, kind, inputs)))
}

/// A product. In a decode batch, rounding its input to int8 is part of the contract.
fn apply(matrix: &Matrix, kind: BatchKind, inputs: &Rows) -> Rows {
    if kind == BatchKind::Prompt || matrix.tensor.ty.is_float() {
        return product(matrix, inputs);
    }
    let round = |group: &[f64]| -> Vec<f64> {
        let step = group.iter().fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs())) / 127.0;
        group.iter().map(|value| (value / step).round_ties_even() * step).collect()
    };
    product(matrix, &inputs.iter().map(|input| input.chunks(GROUP).flat_map(round).collect()).collect())
}
