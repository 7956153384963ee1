//! Products with weights, which take nearly all of the interpreter's time.

use crate::Rows;
use crate::rounding::{Rounding, halve};
use rayon::prelude::*;
use std::ops::Range;
use strata_gguf::{Tensor, dequantize};
use strata_ops::Matrix;

/// The rows of weights that one task expands. No more of a model is ever held in f64.
const BLOCK: usize = 16;

/// The rows of weights and the inputs whose sums stay in registers, each in this many lanes.
const TILE: [usize; 2] = [4, 2];
const LANES: usize = 4;

/// A matrix of this many bytes is worth taking out of the resident set after its use.
const LARGE: usize = 256 << 10;

/// `matrix · input` for each input.
pub(crate) fn product(matrix: &Matrix, inputs: &Rows, rounding: Rounding) -> Rows {
    let tensor = &matrix.tensor;
    let rounded: Rows;
    let inputs = if rounding.backend.int8_products && !tensor.ty.is_float() {
        rounded = inputs.par_iter().map(|input| rounding.int8(input)).collect();
        &rounded
    } else {
        inputs
    };
    assert!(tensor.columns().is_multiple_of(LANES) && inputs.iter().all(|input| input.len() == tensor.columns()));
    let blocks =
        matrix.rows.clone().into_par_iter().step_by(BLOCK).map(|first| {
            multiply(tensor, first..matrix.rows.end.min(first + BLOCK), inputs, rounding.has_half_values())
        });
    let blocks: Vec<Vec<[f64; BLOCK]>> = blocks.collect();
    if matrix.data().len() >= LARGE {
        let row_bytes = tensor.ty.row_bytes(tensor.columns());
        tensor.drop_pages(matrix.rows.start * row_bytes..matrix.rows.end * row_bytes);
    }
    let result = |input: usize| {
        let mut result: Vec<f64> = Vec::with_capacity(blocks.len() * BLOCK);
        blocks.iter().for_each(|block| result.extend(&block[input]));
        result.truncate(matrix.rows.len());
        result
    };
    (0..inputs.len()).into_par_iter().map(result).collect()
}

/// Wider registers change no bit, since the lanes are the same and nothing is fused.
fn multiply(tensor: &Tensor, rows: Range<usize>, inputs: &Rows, half: bool) -> Vec<[f64; BLOCK]> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(tensor: &Tensor, rows: Range<usize>, inputs: &Rows, half: bool) -> Vec<[f64; BLOCK]> {
            multiply_block(tensor, rows, inputs, half)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(tensor, rows, inputs, half) };
    }
    multiply_block(tensor, rows, inputs, half)
}

/// For each input, its products with up to [`BLOCK`] rows.
#[inline(always)]
fn multiply_block(tensor: &Tensor, rows: Range<usize>, inputs: &Rows, half: bool) -> Vec<[f64; BLOCK]> {
    let (width, row_bytes) = (tensor.columns(), tensor.ty.row_bytes(tensor.columns()));
    let (mut row, mut weights) = (vec![0f32; width], Vec::with_capacity(BLOCK * width));
    for index in rows.clone() {
        dequantize(tensor.ty, &tensor.data()[index * row_bytes..][..row_bytes], &mut row);
        weights.extend(row.iter().map(|&weight| f64::from(weight)));
    }
    weights.resize(rows.len().next_multiple_of(TILE[0]) * width, 0.0);
    if half {
        halve(&mut weights);
    }
    let mut results = vec![[0.0; BLOCK]; inputs.len()];
    for (inputs, results) in inputs.chunks(TILE[1]).zip(results.chunks_mut(TILE[1])) {
        let inputs = std::array::from_fn(|at| &inputs[at.min(inputs.len() - 1)][..]);
        for (tile, weights) in weights.chunks(TILE[0] * width).enumerate() {
            let sums = dots(std::array::from_fn(|at| &weights[at * width..][..width]), inputs);
            for (result, sums) in results.iter_mut().zip(sums) {
                result[tile * TILE[0]..][..TILE[0]].copy_from_slice(&sums.map(|lanes| lanes.iter().sum()));
            }
        }
    }
    results
}

#[inline(always)]
fn dots(weights: [&[f64]; TILE[0]], inputs: [&[f64]; TILE[1]]) -> [[[f64; LANES]; TILE[0]]; TILE[1]] {
    let steps = weights[0].len() / LANES;
    let weights = weights.map(|row| &row.as_chunks::<LANES>().0[..steps]);
    let inputs = inputs.map(|row| &row.as_chunks::<LANES>().0[..steps]);
    let mut sums = [[[0.0; LANES]; TILE[0]]; TILE[1]];
    for step in 0..steps {
        for (sums, input) in sums.iter_mut().zip(inputs) {
            for (sum, weights) in sums.iter_mut().zip(weights) {
                let (weights, input) = (weights[step], input[step]);
                *sum = std::array::from_fn(|lane| sum[lane] + weights[lane] * input[lane]);
            }
        }
    }
    std::hint::black_box(sums)
}
