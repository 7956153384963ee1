//! The product of one tile of weights and some rows of activations, in the order of [`strata_ops::exact`].

mod float;
mod format;
mod grids;
mod input;
mod integer;
mod simple;
mod super_blocks;
#[cfg(test)]
mod tests;

pub use input::{Group, Input, Rows, quantize};

use crate::isa::Verified;
use crate::simd::{Line, Simd, WIDTH, select_simd};
use std::mem::MaybeUninit;
use strata_gguf::WeightType;
use strata_ops::{Matrix, tile};

/// The most rows in one product. Unpacking is then a small share of the work, and the sums stay in the first cache.
pub const MAX_ROWS: usize = 128;

/// How far ahead of their use weights are prefetched, in bytes.
const AHEAD: usize = 2048;

/// The type and size of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub ty: WeightType,
    pub columns: usize,
    pub rows: usize,
}

impl Shape {
    pub fn of(matrix: &Matrix) -> Self {
        Self { ty: matrix.tensor.ty, columns: matrix.tensor.columns(), rows: matrix.rows.len() }
    }

    pub fn tiles(self) -> usize {
        self.rows.div_ceil(tile::ROWS)
    }

    pub fn tile_bytes(self) -> usize {
        tile::bytes(self.ty, self.columns, tile::ROWS)
    }

    pub fn bytes(self) -> usize {
        self.tiles() * self.tile_bytes()
    }
}

/// A matrix laid out in tiles.
#[derive(Clone, Copy)]
pub struct Tiled<'a> {
    pub shape: Shape,
    pub bytes: &'a [u8],
}

/// Room for a line for each row of a product. Only the part in use is ever cleared.
#[repr(align(64))]
pub struct Sums([MaybeUninit<Line>; MAX_ROWS]);

impl Sums {
    #[inline(always)]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; MAX_ROWS])
    }

    #[inline(always)]
    fn zeros(&mut self, rows: usize) -> &mut [Line] {
        let lines = &mut self.0[..rows];
        lines.fill(MaybeUninit::new([0.0; WIDTH]));
        // SAFETY: they have just been written.
        unsafe { lines.assume_init_mut() }
    }
}

impl<'a> Tiled<'a> {
    pub fn tile(self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.shape.tile_bytes()..][..self.shape.tile_bytes()]
    }

    /// Multiplies one tile by up to [`MAX_ROWS`] rows, and gives sixteen results for each.
    #[inline(never)]
    pub fn product<'s>(self, isa: Verified, tile: usize, input: Input, rows: Rows, sums: &'s mut Sums) -> &'s [Line] {
        assert_eq!(input.width, self.shape.columns);
        let operands = Operands { tile: self.tile(tile), input, rows };
        let out = sums.zeros(operands.rows.len());
        select_simd!(isa, |s| product(s, self.shape.ty, &operands, out));
        out
    }
}

struct Operands<'a> {
    tile: &'a [u8],
    input: Input<'a>,
    rows: Rows<'a>,
}

impl<'a> Operands<'a> {
    /// Finds the groups of the rows from `first` on.
    #[inline(always)]
    fn groups(&self, first: usize, rows: &mut [&'a [Group]]) {
        for (index, row) in rows.iter_mut().enumerate() {
            *row = self.input.groups(self.rows.get(first + index));
        }
    }
}

fn product<S: Simd>(s: S, ty: WeightType, operands: &Operands, out: &mut [Line]) {
    macro_rules! kernels {
        ($($kernel:ident, $module:ident: $($name:ident)*;)*) => {
            match ty {
                $($(WeightType::$name => $kernel::product::<S, $module::$name>(s, operands, out),)*)*
            }
        };
    }
    kernels! {
        float, float: F32 F16 BF16;
        integer, simple: Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4;
        integer, super_blocks: Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS;
        integer, grids: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
    }
}

/// Cuts `rows` into blocks of the constant `$most`, and then smaller ones. Evaluates `$body` for each, with
/// `$first` its first row and the constant `$len` its length.
macro_rules! for_row_blocks {
    ($most:expr, $rows:expr, |$first:ident, $len:ident| $body:expr) => {
        let mut $first = 0;
        for_row_blocks!(@sizes $most, $rows, $first, $len, $body, 8 4 2 1);
    };
    (@sizes $most:expr, $rows:expr, $first:ident, $len:ident, $body:expr, $($size:literal)*) => {$(
        if const { ($most) >= $size } {
            const $len: usize = $size;
            while $rows - $first >= $len {
                $body;
                $first += $len;
            }
        }
    )*};
}

use for_row_blocks;
