//! Routed and shared experts.

use crate::Rows;
use crate::math::{add_scaled, product, sigmoid, softmax, swiglu};
use strata_ops::exact::GROUP;
use strata_ops::{Experts, Matrix};

/// What the operation adds to its stream, before the scale. With `int8`, quantized weights meet rounded inputs.
pub fn mix(op: &Experts, int8: bool, inputs: &Rows) -> Rows {
    let mut sums = vec![vec![0.0; op.down.rows.len()]; inputs.len()];
    let mut takers = vec![Vec::new(); op.count()];
    for (row, logits) in apply(&op.router, int8, inputs).iter().enumerate() {
        let mut kept: Vec<usize> = (0..op.count()).collect();
        kept.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        kept.truncate(op.used);
        let weights = softmax(&kept.iter().map(|&expert| logits[expert]).collect::<Vec<_>>());
        kept.into_iter().zip(weights).for_each(|(expert, weight)| takers[expert].push((row, weight)));
    }
    for (expert, takers) in takers.iter().enumerate().filter(|(_, takers)| !takers.is_empty()) {
        let inputs = takers.iter().map(|&(row, _)| inputs[row].clone()).collect();
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(expert));
        for (&(row, weight), result) in takers.iter().zip(feed_forward(matrices.each_ref(), int8, &inputs)) {
            add_scaled(&mut sums[row], weight, &result);
        }
    }
    if let Some(shared) = &op.shared {
        let logits = shared.weight.as_ref().map(|weight| apply(weight, int8, inputs));
        for (row, result) in feed_forward([&shared.gate, &shared.up, &shared.down], int8, inputs).iter().enumerate() {
            add_scaled(&mut sums[row], logits.as_ref().map_or(1.0, |logits| sigmoid(logits[row][0])), result);
        }
    }
    sums
}

fn feed_forward([gate, up, down]: [&Matrix; 3], int8: bool, inputs: &Rows) -> Rows {
    apply(down, int8, &swiglu(&apply(gate, int8, inputs), &apply(up, int8, inputs)))
}

fn apply(matrix: &Matrix, int8: bool, inputs: &Rows) -> Rows {
    if !int8 || matrix.tensor.ty.is_float() {
        return product(matrix, inputs);
    }
    let round = |group: &[f64]| -> Vec<f64> {
        let step = group.iter().fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs())) / 127.0;
        group.iter().map(|value| (value / step).round_ties_even() * step).collect()
    };
    product(matrix, &inputs.iter().map(|input| input.chunks(GROUP).flat_map(round).collect()).collect())
}
