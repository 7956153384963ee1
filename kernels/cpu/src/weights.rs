//! The weights that stay loaded: all but routed experts and embeddings.

use crate::Pool;
use crate::math::Rms;
use crate::memory::{Parts, Region};
use crate::prefetch::CACHE_LINE;
use crate::product::{Shape, Tiled};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use strata_gguf::Tensor;
use strata_ops::{Matrix, Norm, Op, Program, Result};

/// What one task packs. Each thread has about this much of the file in RAM at a time.
const TASK_BYTES: usize = 2 << 20;

pub struct Weights {
    tiles: Region<u8>,
    /// For each tensor, the rows of each of its matrices, and where they start.
    matrices: HashMap<String, Vec<(Range<usize>, usize)>>,
    vectors: HashMap<String, Vec<f32>>,
}

fn stride(matrix: &Matrix) -> usize {
    matrix.tiled_bytes().next_multiple_of(CACHE_LINE)
}

impl Weights {
    pub fn bytes(program: &Program) -> usize {
        let vectors = program.vectors().into_iter().map(|tensor| size_of::<f32>() * tensor.rows() * tensor.columns());
        program.matrices().into_iter().map(stride).chain(vectors).sum()
    }

    pub fn load(program: &Program, pool: &Pool) -> Result<Self> {
        let mut matrices = HashMap::<_, Vec<_>>::new();
        let (mut pieces, mut maps, mut end) = (Vec::new(), Vec::new(), 0);
        for matrix in program.matrices() {
            matrices.entry(matrix.tensor.name.clone()).or_default().push((matrix.rows.clone(), end));
            pieces.extend(matrix.pieces(TASK_BYTES).map(|(offset, piece)| (piece, end + offset)));
            maps.extend(matrix.affine.is_some().then_some((matrix, end)));
            end += stride(matrix);
        }
        let mut tiles = Region::new(end)?;
        maps.into_iter().for_each(|(matrix, start)| matrix.pack_affine(&mut tiles[start..][matrix.affine_place()]));
        let parts = Parts::new(&mut tiles);
        pool.run(pieces.len(), &|task| {
            let (piece, start) = &pieces[task];
            let stored @ Matrix { tensor, rows, .. } = &piece.stored();
            // SAFETY: pieces do not overlap.
            piece.pack(stored.data(), unsafe { parts.take(*start, piece.tiled_bytes()) });
            let row_bytes = tensor.ty.row_bytes(tensor.columns());
            tensor.drop_pages(rows.start * row_bytes..rows.end * row_bytes);
        });
        Ok(Self { tiles, matrices, vectors: load_vectors(program) })
    }

    pub fn matrix(&self, matrix: &Matrix) -> Tiled<'_> {
        let found = self.matrices[&matrix.tensor.name].iter().find(|(rows, _)| *rows == matrix.rows);
        let (_, start) = found.expect("the matrix belongs to the program");
        let shape = Shape::of(matrix);
        Tiled { shape, bytes: &self.tiles[*start..][..shape.bytes()] }
    }

    /// A small tensor's values. A convolution's are transposed: all channels of one tap, then of the next.
    pub fn vector(&self, tensor: &Tensor) -> &[f32] {
        &self.vectors[&tensor.name]
    }

    pub fn norm(&self, norm: &Norm) -> Rms<'_> {
        Rms { weight: norm.weight.as_ref().map(|weight| self.vector(weight)), eps: norm.eps }
    }

    pub fn optional_norm(&self, norm: &Option<Norm>) -> Option<Rms<'_>> {
        norm.as_ref().map(|norm| self.norm(norm))
    }
}

fn load_vectors(program: &Program) -> HashMap<String, Vec<f32>> {
    let convolutions = program.ops().flat_map(|op| match op {
        Op::DeltaRule(op) => &op.conv[..],
        Op::Convolve(op) => std::slice::from_ref(&op.taps),
        _ => &[],
    });
    let convolutions: HashSet<_> = convolutions.map(|tensor| &tensor.name).collect();
    let load = |tensor: &Tensor| {
        let mut values = tensor.to_f32();
        tensor.drop_pages(0..tensor.bytes());
        if convolutions.contains(&tensor.name) {
            let taps = tensor.columns();
            values = (0..taps).flat_map(|tap| values[tap..].iter().step_by(taps)).copied().collect();
        }
        (tensor.name.clone(), values)
    };
    program.vectors().into_iter().map(load).collect()
}
