//! Products with weights, which take nearly all of the interpreter's time.

use crate::Rows;
use crate::math::{row, values};
use crate::rounding::Rounding;
use rayon::prelude::*;
use std::ops::Range;
use strata_gguf::{Tensor, dequantize};
use strata_ops::Matrix;

/// The rows of weights that one task expands. No more of a model is ever held in f64.
const BLOCK: usize = 16;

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
    assert!(inputs.iter().all(|input| input.len() == tensor.columns()));
    let blocks = matrix
        .rows
        .clone()
        .into_par_iter()
        .step_by(BLOCK)
        .map(|first| multiply(tensor, first..matrix.rows.end.min(first + BLOCK), inputs));
    let blocks: Vec<Vec<[f64; BLOCK]>> = blocks.collect();
    if matrix.bytes() >= LARGE {
        let row_bytes = tensor.ty.row_bytes(tensor.columns());
        tensor.drop_pages(matrix.rows.start * row_bytes..matrix.rows.end * row_bytes);
    }
    let (scale, biases) = affine(matrix);
    let result = |input: usize| {
        let mut result: Vec<f64> = Vec::with_capacity(blocks.len() * BLOCK);
        blocks.iter().for_each(|block| result.extend(&block[input]));
        result.iter().zip(&biases).map(|(sum, bias)| scale * sum + bias).collect()
    };
    (0..inputs.len()).into_par_iter().map(result).collect()
}

fn affine(Matrix { tensor, rows, affine, .. }: &Matrix) -> (f64, Vec<f64>) {
    let scale = |scales: Vec<f64>| scales[rows.start / (tensor.rows() / scales.len())];
    let biases = |bias: &Tensor| {
        let width = bias.columns();
        let all = (rows.start / width..rows.end.div_ceil(width)).flat_map(|index| row(bias, index));
        all.skip(rows.start % width).take(rows.len()).collect()
    };
    (affine.scale.as_ref().map(values).map_or(1.0, scale), affine.bias.as_ref().map_or(vec![0.0; rows.len()], biases))
}

/// Wider registers change no bit, since each sum runs in order and nothing is fused.
fn multiply(tensor: &Tensor, rows: Range<usize>, inputs: &Rows) -> Vec<[f64; BLOCK]> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(tensor: &Tensor, rows: Range<usize>, inputs: &Rows) -> Vec<[f64; BLOCK]> {
            multiply_block(tensor, rows, inputs)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(tensor, rows, inputs) };
    }
    multiply_block(tensor, rows, inputs)
}

/// For each input, its products with up to [`BLOCK`] rows.
#[inline(always)]
fn multiply_block(tensor: &Tensor, rows: Range<usize>, inputs: &Rows) -> Vec<[f64; BLOCK]> {
    let (width, row_bytes) = (tensor.columns(), tensor.ty.row_bytes(tensor.columns()));
    let (mut row, mut columns) = (vec![0f32; width], vec![[0.0; BLOCK]; width]);
    for (lane, index) in rows.enumerate() {
        dequantize(tensor.ty, &tensor.data()[index * row_bytes..][..row_bytes], &mut row);
        columns.iter_mut().zip(&row).for_each(|(column, &weight)| column[lane] = f64::from(weight));
    }
    let mut results = Vec::with_capacity(inputs.len());
    // Two inputs at a time share each load of the weights.
    for pair in inputs.chunks(2) {
        let mut sums = [[0.0; BLOCK]; 2];
        for ((column, first), second) in columns.iter().zip(&pair[0]).zip(&pair[pair.len() - 1]) {
            for lane in 0..BLOCK {
                sums[0][lane] += column[lane] * first;
                sums[1][lane] += column[lane] * second;
            }
        }
        results.extend(sums.into_iter().take(pair.len()));
    }
    results
}
