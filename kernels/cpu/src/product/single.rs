//! One product by itself, for a device that borrows the CPU's arithmetic.

use super::{Group, Input, Rows, Shape, Tiled};
use crate::Isa;
use strata_gguf::WeightType;
use strata_ops::exact::GROUP;
use strata_ops::tile;

/// A row of activations, in the form that some weights take.
#[derive(Clone, Copy, Debug)]
pub enum Row<'a> {
    /// For float weights.
    Floats(&'a [f32]),
    /// For the others: the scale and the codes of each [group](strata_ops::exact::quantize).
    Int8(&'a [(f32, [i8; GROUP])]),
}

/// The [exact](strata_ops::exact) product of whole tiles with a row.
///
/// # Panics
/// If `isa` is not [available](Isa::available), or the row has the wrong form.
pub fn multiply(isa: Isa, ty: WeightType, tiles: &[u8], row: Row) -> Vec<f32> {
    let (values, groups) = match row {
        Row::Floats(values) => (values, Vec::new()),
        Row::Int8(groups) => (&[][..], groups.iter().map(|(scale, codes)| Group::new(*scale, codes)).collect()),
    };
    let (width, isa) = (values.len() + GROUP * groups.len(), isa.verify().expect("the instruction set is available"));
    let count = tiles.len() / tile::bytes(ty, width, tile::ROWS);
    let matrix = Tiled { shape: Shape::new(ty, width, count * tile::ROWS, false), bytes: tiles };
    let (input, mut lines) = (Input { values, groups: &groups, width }, vec![[0.0; tile::ROWS]; count]);
    matrix.products(isa, 0..count, input, Rows::Consecutive(0..1), |tile, line| lines[tile] = line[0]);
    lines.into_flattened()
}
