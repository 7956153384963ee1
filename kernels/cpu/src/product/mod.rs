//! The product of tiles of weights and some rows of activations, in the order of [`strata_ops::exact`].

mod float;
mod format;
mod grids;
mod input;
mod integer;
mod panel;
mod simple;
mod single;
mod super_blocks;
#[cfg(test)]
mod tests;

pub use input::{Group, Input, Rows, quantize};
pub use single::{Row, multiply};

use crate::deal::Turn;
use crate::isa::Verified;
use crate::prefetch::{Lookahead, prefetch};
use crate::simd::{Floats, Ints, Line, Simd, WIDTH, select_simd, with_simd};
use std::mem::MaybeUninit;
use std::ops::Range;
use strata_gguf::WeightType;
use strata_ops::{Matrix, Stack, tile};

/// The most rows in one product. Unpacking is then a small share of the work, and the sums stay in the first cache.
pub const MAX_ROWS: usize = 128;

/// Tiles that one product takes. A core reads two distant streams from RAM faster than one.
pub const STREAMS: usize = 2;

/// The type and size of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub ty: WeightType,
    pub columns: usize,
    pub rows: usize,
    /// Whether an affine map follows its tiles.
    affine: bool,
    /// Working it out takes a division, which is too slow for every tile.
    tile_bytes: usize,
}

impl Shape {
    pub fn new(ty: WeightType, columns: usize, rows: usize, affine: bool) -> Self {
        Self { ty, columns, rows, affine, tile_bytes: tile::bytes(ty, columns, tile::ROWS) }
    }

    pub fn of(Matrix { tensor, rows, affine, .. }: &Matrix) -> Self {
        Self::new(tensor.ty, tensor.columns(), rows.len(), affine.is_some())
    }

    /// That of each of its experts.
    pub fn of_each(Stack { tensor, rows, affine }: &Stack) -> Self {
        Self::new(tensor.ty, tensor.columns(), rows.len(), affine.is_some())
    }

    pub fn tiles(self) -> usize {
        self.rows.div_ceil(tile::ROWS)
    }

    pub fn tile_bytes(self) -> usize {
        self.tile_bytes
    }

    pub fn bytes(self) -> usize {
        self.tiles() * self.tile_bytes() + if self.affine { tile::affine_bytes(self.rows) } else { 0 }
    }
}

/// A matrix laid out in tiles.
#[derive(Clone, Copy)]
pub struct Tiled<'a> {
    pub shape: Shape,
    pub bytes: &'a [u8],
}

/// Room for the results of a product. Only the part in use is ever cleared.
#[repr(align(64))]
pub struct Sums([MaybeUninit<Line>; STREAMS * MAX_ROWS]);

impl Sums {
    #[inline(always)]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; _])
    }

    /// They are `−0`, to which any number can be added without changing.
    #[inline(always)]
    fn zeros(&mut self, len: usize) -> &mut [Line] {
        let lines = &mut self.0[..len];
        lines.fill(MaybeUninit::new([-0.0; WIDTH]));
        // SAFETY: they have just been written.
        unsafe { lines.assume_init_mut() }
    }
}

/// Sixteen rows of a matrix.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    ty: WeightType,
    columns: usize,
    bytes: &'a [u8],
    /// The bytes from its start that the same thread will read. Prefetching more would take time from those.
    reach: usize,
    /// The bytes of its scale and of its biases, if it has any.
    affine: Option<(&'a [u8; 4], &'a [u8; 4 * WIDTH])>,
}

impl<'a> Tiled<'a> {
    #[inline(always)]
    pub fn bytes_of(self, tiles: Range<usize>) -> &'a [u8] {
        &self.bytes[tiles.start * self.shape.tile_bytes()..tiles.end * self.shape.tile_bytes()]
    }

    /// The first of some tiles that one thread takes in order.
    #[inline(always)]
    pub fn first_of(self, tiles: Range<usize>) -> Tile<'a> {
        let affine = self.shape.affine.then(|| {
            let map = &self.bytes[self.shape.tiles() * self.shape.tile_bytes()..];
            (format::array(map), format::array(&map[tile::BIASES + 4 * WIDTH * tiles.start..]))
        });
        let stream = self.bytes_of(tiles);
        let Shape { ty, columns, tile_bytes, .. } = self.shape;
        Tile { ty, columns, bytes: &stream[..tile_bytes], reach: stream.len(), affine }
    }

    /// Multiplies the tiles of one step by up to [`MAX_ROWS`] rows, and shows `take` each one's index and its line for
    /// each row.
    pub fn step(
        self,
        isa: Verified,
        streams: &Streams,
        turn: &Turn,
        (input, rows): (Input, Rows),
        mut take: impl FnMut(usize, &[Line]),
    ) {
        let (mut sums, [low, high]) = (Sums::new(), streams.of(turn));
        if turn.starts_run {
            for tiles in [&low, &high] {
                Lookahead::of_this_processor().start(self.bytes_of(tiles.clone()));
            }
        }
        let (indexes, tile, len) = ([low.start, high.start], self.first_of(low), rows.len());
        let tiles: &[_] = if high.is_empty() { &[tile] } else { &[tile, self.first_of(high)] };
        let lines = product(isa, tiles, input, rows, &mut sums).chunks(len);
        indexes.into_iter().zip(lines).for_each(|(index, lines)| take(index, lines));
    }

    /// The same for all of some tiles.
    pub fn products(
        self,
        isa: Verified,
        tiles: Range<usize>,
        input: Input,
        rows: Rows,
        mut take: impl FnMut(usize, &[Line]),
    ) {
        let streams = Streams::new(tiles, STREAMS);
        Turn::all(0..streams.steps).for_each(|turn| self.step(isa, &streams, &turn, (input, rows.clone()), &mut take));
    }
}

/// Some tiles, cut into up to [`STREAMS`] streams. A step takes the next tile of each.
pub struct Streams {
    tiles: Range<usize>,
    pub steps: usize,
}

impl Streams {
    pub fn new(tiles: Range<usize>, count: usize) -> Self {
        Self { steps: tiles.len().div_ceil(count), tiles }
    }

    /// Each stream's tiles in the steps of a turn.
    pub fn of(&self, Turn { items, .. }: &Turn) -> [Range<usize>; STREAMS] {
        let tile = |stream: usize, step: usize| self.tiles.end.min(self.tiles.start + stream * self.steps + step);
        std::array::from_fn(|stream| tile(stream, items.start)..tile(stream, items.end))
    }
}

/// Multiplies up to [`STREAMS`] tiles by up to [`MAX_ROWS`] rows. Gives a line for each row, tile after tile.
#[inline(never)]
pub fn product<'s>(isa: Verified, tiles: &[Tile], input: Input, rows: Rows, sums: &'s mut Sums) -> &'s [Line] {
    assert!(tiles.iter().all(|tile| tile.columns == input.width));
    let (out, operands) =
        (sums.zeros(tiles.len() * rows.len()), Operands { input, rows, lookahead: Lookahead::of_this_processor() });
    let mut is_affine = false;
    for (_, biases) in tiles.iter().filter_map(|tile| tile.affine) {
        prefetch(biases.as_ptr(), 2);
        is_affine = true;
    }
    let mut rest = &mut *out;
    for tiles in tiles.chunk_by(|a, b| a.ty == b.ty) {
        let out = rest.split_off_mut(..tiles.len() * operands.rows.len()).expect("each tile has its lines");
        match isa.get() {
            _ if tiles[0].ty.is_float() => select_simd!(isa, |s| float_product(s, tiles, &operands, out)),
            // Nothing else gains from it, so nothing else is built for it.
            #[cfg(target_arch = "x86_64")]
            crate::Isa::AvxVnni => integer_product(crate::simd::Avx2::<true>::new(isa), tiles, &operands, out),
            #[cfg(target_arch = "aarch64")]
            crate::Isa::NeonDot => integer_product(crate::simd::Neon::<true>::new(isa), tiles, &operands, out),
            _ => select_simd!(isa, |s| integer_product(s, tiles, &operands, out)),
        }
    }
    if is_affine {
        apply_affine(isa, tiles, out);
    }
    out
}

#[inline(never)]
fn apply_affine(isa: Verified, tiles: &[Tile], out: &mut [Line]) {
    for (tile, lines) in tiles.iter().zip(out.chunks_mut(out.len() / tiles.len())) {
        let Some((scale, biases)) = tile.affine else { continue };
        with_simd!(isa, |s| for line in &mut *lines {
            s.load(line).mul_add(s.splat(f32::from_le_bytes(*scale)), s.load_words(biases).cast()).store(line);
        });
    }
}

struct Operands<'a> {
    input: Input<'a>,
    rows: Rows<'a>,
    lookahead: Lookahead,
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

macro_rules! product_of_type {
    ($name:ident, $kernel:ident, $($module:ident: $($ty:ident)*;)*) => {
        fn $name<S: Simd>(s: S, tiles: &[Tile], operands: &Operands, out: &mut [Line]) {
            match tiles[0].ty {
                $($(WeightType::$ty => $kernel::product::<S, $module::$ty>(s, tiles, operands, out),)*)*
                ty => unreachable!("{ty} has no such product"),
            }
        }
    };
}

product_of_type! { float_product, float, float: F32 F16 BF16; }
product_of_type! {
    integer_product, integer,
    simple: Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4;
    super_blocks: Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS TQ1_0 TQ2_0;
    grids: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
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
