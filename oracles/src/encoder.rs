//! The operations of an image's encoder, in which a row may depend on later ones.

use crate::Rows;
use crate::attention::prepare;
use crate::math::{activate, add_scaled, dot, softmax, values};
use crate::product::product;
use crate::rounding::Rounding;
use strata_gguf::Tensor;
use strata_ops::{Activation, AttendAll, Matrix};

/// Takes each `width` values of some rows as one row, and cuts the results into as many rows as there were.
fn by_runs(rows: &Rows, width: usize, step: impl FnOnce(Rows) -> Rows) -> Rows {
    let results = step(rows.concat().chunks(width).map(Vec::from).collect()).concat();
    results.chunks(results.len() / rows.len()).map(Vec::from).collect()
}

pub fn project_runs(matrix: &Matrix, inputs: &Rows, rounding: Rounding) -> Rows {
    by_runs(inputs, matrix.tensor.columns(), |runs| product(matrix, &runs, rounding))
}

pub fn add_bias(rows: &Rows, bias: &Tensor, activation: Option<Activation>) -> Rows {
    let (bias, ones) = (values(bias), vec![1.0; bias.columns()]);
    let biased = |mut run: Vec<f64>| {
        add_scaled(&mut run, 1.0, &bias);
        activation.map(|activation| activate(activation, &run, &ones)).unwrap_or(run)
    };
    by_runs(rows, bias.len(), |runs| runs.into_iter().map(biased).collect())
}

/// `positions` has a row's position for each pair.
pub fn attend_all(op: &AttendAll, qkv: &Rows, positions: &Rows) -> Rows {
    let qkv = op.bias.as_ref().map_or_else(|| qkv.clone(), |bias| add_bias(qkv, bias, None));
    let mut results = vec![Vec::new(); qkv.len()];
    let width = qkv[0].len() / 3 / op.heads;
    for head in 0..op.heads {
        let part = |part: usize| qkv.iter().map(move |row| &row[(part * op.heads + head) * width..][..width]);
        let turned = |which| part(which).zip(positions).map(|(head, at)| prepare(head, &None, &op.rope, at));
        let keys: Rows = turned(1).collect();
        for (query, result) in turned(0).zip(&mut results) {
            let scores: Vec<f64> = keys.iter().map(|key| f64::from(op.scale) * dot(&query, key)).collect();
            let mut sum = vec![0.0; width];
            softmax(&scores).into_iter().zip(part(2)).for_each(|(weight, value)| add_scaled(&mut sum, weight, value));
            result.extend(sum);
        }
    }
    results
}
