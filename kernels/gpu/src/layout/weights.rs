//! Where the weights lie that are always in VRAM.

use crate::address::{Address, Pieces};
use std::collections::HashMap;
use std::ops::Range;
use strata_gguf::Tensor;
use strata_ops::{Matrix, Program, Rope};

/// The program's weights, other than routed experts and embeddings.
pub struct Weights {
    matrices: HashMap<(String, Range<usize>), Address>,
    vectors: HashMap<String, Address>,
    /// The turns of each kind of rotary positions, as the kernels' `Turns` takes them.
    pub ropes: Vec<(Vec<u64>, Address)>,
}

impl Weights {
    pub(super) fn take(pieces: &mut Pieces, program: &Program) -> Self {
        let matrices =
            program.matrices().iter().map(|matrix| (matrix.key(), pieces.take(matrix.tiled_bytes()))).collect();
        let vector = |tensor: &&Tensor| (tensor.name.clone(), pieces.take(4 * tensor.columns() * tensor.rows()));
        let vectors = program.vectors().iter().map(vector).collect();
        let mut ropes: Vec<(Vec<u64>, Address)> = Vec::new();
        for op in program.ops() {
            if let Some(turns) = op.rope().map(turns)
                && ropes.iter().all(|(known, _)| *known != turns)
            {
                let address = pieces.take(8 * turns.len());
                ropes.push((turns, address));
            }
        }
        Self { matrices, vectors, ropes }
    }

    pub fn matrix(&self, matrix: &Matrix) -> Address {
        self.matrices[&matrix.key()]
    }

    pub fn vector(&self, tensor: &Tensor) -> Address {
        self.vectors[&tensor.name]
    }

    pub fn rope(&self, rope: &Rope) -> Address {
        let turns = turns(rope);
        self.ropes.iter().find(|(known, _)| *known == turns).expect("the operation is the program's").1
    }
}

fn turns(rope: &Rope) -> Vec<u64> {
    let turn = |radians: &f64| ((radians / std::f64::consts::TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
    let columns = rope.positions.iter().flat_map(|positions| &positions.columns);
    rope.frequencies.iter().map(turn).chain(columns.map(|&column| column as u64)).collect()
}
