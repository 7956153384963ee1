//! The weights that operations name.

use std::ops::Range;
use strata_gguf::Tensor;

/// Consecutive rows of a tensor, as a linear map. Its width is a multiple of 32, or of 16 if it holds floats and only
/// prompt batches add its product to a stream.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The tensor.
    pub tensor: Tensor,
    /// Which of its rows.
    pub rows: Range<usize>,
}

impl From<Tensor> for Matrix {
    fn from(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.rows(), tensor }
    }
}

impl Matrix {
    /// The stored bytes of these rows.
    pub fn data(&self) -> &[u8] {
        let row_bytes = self.tensor.ty.row_bytes(self.tensor.columns());
        &self.tensor.data()[self.rows.start * row_bytes..self.rows.end * row_bytes]
    }

    /// The size of these rows in the file.
    pub fn bytes(&self) -> usize {
        self.rows.len() * self.tensor.ty.row_bytes(self.tensor.columns())
    }

    /// Equal for two matrices that are the same weights, which a backend loads once.
    pub fn key(&self) -> (String, Range<usize>) {
        (self.tensor.name.clone(), self.rows.clone())
    }

    /// Its size when laid out in [tiles](crate::tile).
    pub fn tiled_bytes(&self) -> usize {
        crate::tile::bytes(self.tensor.ty, self.tensor.columns(), self.rows.len())
    }
}

/// One matrix for each expert, cut from a tensor of shape `[columns, rows, experts]`.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The tensor.
    pub tensor: Tensor,
    /// Which rows of each expert: half of them where gate and up share a tensor.
    pub rows: Range<usize>,
}

impl Stack {
    /// The matrix of one expert.
    pub fn matrix(&self, expert: usize) -> Matrix {
        let first = expert * self.tensor.shape[1];
        Matrix { tensor: self.tensor.clone(), rows: first + self.rows.start..first + self.rows.end }
    }
}

/// An RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One multiplier for each value. Without it, they are all 1.
    pub weight: Option<Tensor>,
    /// Added to the mean square.
    pub eps: f32,
}

/// `weight ∘ (x − mean) / sqrt(variance + eps) + bias`.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the formula names the fields")]
pub struct LayerNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f32,
}

impl LayerNorm {
    /// The most values in a row of an [`Op::LayerNorm`](crate::Op::LayerNorm).
    pub const WIDEST: usize = 4096;
}
