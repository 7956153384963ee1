//! The formulas that several operations share.

use crate::Rows;
use strata_gguf::{Tensor, dequantize};
use strata_ops::{Matrix, Norm};

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    // Several sums, since a single one would make the tests wait on the latency of addition.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|i| sums[i] + a[i] * b[i]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// `sum += factor · values`.
pub fn add_scaled(sum: &mut [f64], factor: f64, values: &[f64]) {
    assert_eq!(sum.len(), values.len());
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

pub fn swiglu(gate: &Rows, up: &Rows) -> Rows {
    gate.iter().zip(up).map(|(gate, up)| gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect()).collect()
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let powers: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total: f64 = powers.iter().sum();
    powers.into_iter().map(|power| power / total).collect()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_f32().into_iter().map(f64::from).collect()
}

pub fn rms(x: &[f64], norm: &Norm) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + f64::from(norm.eps)).sqrt();
    x.iter().zip(values(&norm.weight)).map(|(x, weight)| weight * x / root).collect()
}

/// One row of a tensor.
pub fn row(tensor: &Tensor, index: usize) -> Vec<f64> {
    let bytes = tensor.ty.row_bytes(tensor.columns());
    let mut row = vec![0.0; tensor.columns()];
    dequantize(tensor.ty, &tensor.data()[index * bytes..][..bytes], &mut row);
    row.into_iter().map(f64::from).collect()
}

/// `matrix · input` for each input.
pub fn product(matrix: &Matrix, inputs: &Rows) -> Rows {
    let mut results = vec![Vec::with_capacity(matrix.rows.len()); inputs.len()];
    for index in matrix.rows.clone() {
        let weights = row(&matrix.tensor, index);
        results.iter_mut().zip(inputs).for_each(|(result, input)| result.push(dot(&weights, input)));
    }
    results
}
