//! The weights that operations name.

use crate::tile;
use std::ops::Range;
use strata_gguf::{Tensor, TensorInfo, WeightType, dequantize, quantize};

/// What follows a tensor's products: `scale · product + bias`. Both hold floats.
#[derive(Clone, Debug, Default)]
pub struct Affine {
    /// One value for the tensor, or one for each expert. Without it, 1.
    pub scale: Option<Tensor>,
    /// One value for each row of the tensor. Without it, 0.
    pub bias: Option<Tensor>,
}

impl Affine {
    /// Whether it has either part.
    pub fn is_some(&self) -> bool {
        self.scale.is_some() || self.bias.is_some()
    }
}

fn read(tensor: &Tensor, first: usize, values: &mut [f32]) {
    let size = tensor.ty.block_bytes();
    dequantize(tensor.ty, &tensor.data()[first * size..][..values.len() * size], values);
}

/// Consecutive rows of a tensor, as an affine map. Its width is a multiple of 32, or of 16 if it holds floats and only
/// prompt batches add its product to a stream.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The tensor.
    pub tensor: Tensor,
    /// Which of its rows: some of one expert's, if it has a scale for each.
    pub rows: Range<usize>,
    /// That of the whole tensor.
    pub affine: Affine,
    /// What it is [requantized](Self::requantized) from as it is loaded. Its own tensor then has no bytes.
    pub source: Option<Tensor>,
}

impl From<Tensor> for Matrix {
    fn from(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.rows(), tensor, affine: Affine::default(), source: None }
    }
}

impl Matrix {
    /// Other rows of its tensor.
    pub fn with_rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    /// The same weights in another type, which must [have a quantizer](WeightType::can_quantize) and divide a row.
    pub fn requantized(&self, ty: WeightType) -> Self {
        let source = self.stored().tensor;
        let tensor = TensorInfo::new(format!("{} as {ty}", source.name), source.shape.clone(), ty).into();
        Self { tensor, source: Some(source), ..self.clone() }
    }

    /// These rows in the type that their file has.
    pub fn stored(&self) -> Self {
        Self { tensor: self.source.as_ref().unwrap_or(&self.tensor).clone(), source: None, ..self.clone() }
    }

    /// Lays out its rows in tiles, given their [`stored`](Self::stored) bytes.
    pub fn pack(&self, stored: &[u8], tiles: &mut [u8]) {
        let (ty, columns) = (self.tensor.ty, self.tensor.columns());
        let Some(source) = &self.source else { return tile::pack(ty, columns, stored, tiles) };
        let (mut values, mut rows) = (vec![0.0; columns], vec![0; self.bytes()]);
        for (from, to) in stored.chunks(source.ty.row_bytes(columns)).zip(rows.chunks_mut(ty.row_bytes(columns))) {
            dequantize(source.ty, from, &mut values);
            quantize(ty, &values, to);
        }
        tile::pack(ty, columns, &rows, tiles);
    }

    /// The bytes of these rows. A requantized matrix has none but those of [`stored`](Self::stored).
    pub fn data(&self) -> &[u8] {
        let row_bytes = self.tensor.ty.row_bytes(self.tensor.columns());
        &self.tensor.data()[self.rows.start * row_bytes..self.rows.end * row_bytes]
    }

    /// The size of these rows in their type, before they are laid out in tiles.
    pub fn bytes(&self) -> usize {
        self.rows.len() * self.tensor.ty.row_bytes(self.tensor.columns())
    }

    /// Equal for two matrices that are the same weights, which a backend loads once.
    pub fn key(&self) -> (String, Range<usize>) {
        (self.tensor.name.clone(), self.rows.clone())
    }

    /// Its scale, and the bias of each of its rows.
    pub fn affine_map(&self) -> (f32, Vec<f32>) {
        let (mut scale, mut biases) = ([1.0], vec![0.0; self.rows.len()]);
        if let Some(scales) = &self.affine.scale {
            read(scales, self.rows.start * scales.columns() / self.tensor.rows(), &mut scale);
        }
        self.affine.bias.iter().for_each(|bias| read(bias, self.rows.start, &mut biases));
        (scale[0], biases)
    }

    /// Its size when laid out in [tiles](crate::tile), with its affine map.
    pub fn tiled_bytes(&self) -> usize {
        self.affine_place().end
    }

    /// Where its affine map lies after its tiles. It is empty if there is none.
    pub fn affine_place(&self) -> Range<usize> {
        let start = tile::bytes(self.tensor.ty, self.tensor.columns(), self.rows.len());
        start..start + if self.affine.is_some() { tile::affine_bytes(self.rows.len()) } else { 0 }
    }

    /// Fills its [`affine_place`](Self::affine_place).
    pub fn pack_affine(&self, place: &mut [u8]) {
        let (scale, biases) = self.affine_map();
        let values = [scale; tile::BIASES / 4].into_iter().chain(biases).chain(std::iter::repeat(0.0));
        place.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
    }

    /// Its rows without their affine map, in pieces of whole tiles that store about so many bytes. Each comes with its
    /// place among the tiles.
    pub fn pieces(&self, bytes: usize) -> impl Iterator<Item = (usize, Self)> {
        let [row_bytes, stored_bytes] = [&self.tensor, &self.stored().tensor].map(|it| it.ty.row_bytes(it.columns()));
        let step = (bytes / stored_bytes).max(1).next_multiple_of(tile::ROWS);
        self.rows.clone().step_by(step).map(move |first| {
            let piece =
                Self { rows: first..self.rows.end.min(first + step), affine: Affine::default(), ..self.clone() };
            ((first - self.rows.start) * row_bytes, piece)
        })
    }
}

/// One matrix for each expert, cut from a tensor of shape `[columns, rows, experts]`.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The tensor.
    pub tensor: Tensor,
    /// Which rows of each expert: half of them where gate and up share a tensor.
    pub rows: Range<usize>,
    /// That of the whole tensor.
    pub affine: Affine,
}

impl From<Tensor> for Stack {
    fn from(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.shape[1], tensor, affine: Affine::default() }
    }
}

impl Stack {
    /// The matrix of one expert.
    pub fn matrix(&self, expert: usize) -> Matrix {
        let Self { tensor, rows, affine } = self.clone();
        let first = expert * tensor.shape[1];
        Matrix { tensor, rows: first + rows.start..first + rows.end, affine, source: None }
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
