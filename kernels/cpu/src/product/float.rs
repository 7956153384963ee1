//! Products with float weights.
#![allow(clippy::upper_case_acronyms, reason = "the types have ggml's names")]

use super::format::array;
use super::{Operands, Tile, for_row_blocks};
use crate::math::lines;
use crate::prefetch::CACHE_LINE;
use crate::simd::{Floats, Ints, Line, Simd, WIDTH};
use strata_ops::exact::{LANES, SPAN};

/// A lane's chains, each of which takes this many columns of every sixteen.
const CHAINS: usize = 4;

pub trait Float {
    /// The size of one column of a tile.
    const COLUMN: usize;

    fn load<S: Simd>(s: S, column: &[u8]) -> S::F;
}

macro_rules! floats {
    ($($name:ident, $size:literal, |$s:ident, $column:ident| $load:expr;)*) => {$(
        pub struct $name;

        impl Float for $name {
            const COLUMN: usize = $size * WIDTH;

            #[inline(always)]
            fn load<S: Simd>($s: S, $column: &[u8]) -> S::F {
                $load
            }
        }
    )*};
}

floats! {
    F32, 4, |s, column| s.load_words(array(column)).cast();
    F16, 2, |s, column| s.load_halves(array(column));
    BF16, 2, |s, column| (s.load_shorts(array(column)) << 16).cast();
}

pub(super) fn product<S: Simd, W: Float>(s: S, tiles: &[Tile], operands: &Operands, out: &mut [Line]) {
    for (tile, out) in tiles.iter().zip(out.chunks_mut(operands.rows.len())) {
        s.enable(
            #[inline(always)]
            || {
                // All rows take a lane before the next, so that its weights come from the first cache.
                for lane in 0..LANES.min(operands.input.width.div_ceil(SPAN)) {
                    for_row_blocks!(S::BLOCK, out.len(), |first, T| {
                        add_lane::<S, W, T>(s, tile.bytes, operands, lane, first, out)
                    });
                }
            },
        );
    }
}

/// Adds one lane to the results of `T` rows. The fewer the rows, the more chains advance together to hide latency.
#[inline(always)]
fn add_lane<S: Simd, W: Float, const T: usize>(
    s: S,
    tile: &[u8],
    operands: &Operands,
    lane: usize,
    first: usize,
    out: &mut [Line],
) {
    let steps = operands.input.width / WIDTH;
    let mut rows: [&[Line]; T] = [&[]; T];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &lines(operands.input.values(operands.rows.get(first + index)))[..steps];
    }
    let together = (S::BLOCK / T).clamp(1, CHAINS);
    let mut chains = [[s.splat(0.0); T]; CHAINS];
    for lowest in (0..CHAINS / together).map(|pass| pass * together) {
        let mut sums = [[s.splat(0.0); T]; CHAINS];
        for start in (lane * SPAN / WIDTH..steps).step_by(LANES * SPAN / WIDTH) {
            for step in start..steps.min(start + SPAN / WIDTH) {
                let columns = &tile[(step * WIDTH + lowest * CHAINS) * W::COLUMN..];
                let columns = &columns[..together * CHAINS * W::COLUMN];
                if first == 0 {
                    let ahead = if together == CHAINS { operands.lookahead.distance } else { SPAN * W::COLUMN };
                    operands.lookahead.fetch(columns.as_ptr().wrapping_add(ahead), columns.len() / CACHE_LINE);
                }
                for (chain, sums) in sums[..together].iter_mut().enumerate() {
                    for column in chain * CHAINS..(chain + 1) * CHAINS {
                        let weights = W::load(s, &columns[column * W::COLUMN..]);
                        for (sum, row) in sums.iter_mut().zip(rows) {
                            *sum = weights.mul_add(s.splat(row[step][lowest * CHAINS + column]), *sum);
                        }
                    }
                }
            }
        }
        chains[lowest..][..together].copy_from_slice(&sums[..together]);
    }
    for (row, out) in out[first..][..T].iter_mut().enumerate() {
        let sum = (chains[0][row] + chains[1][row]) + (chains[2][row] + chains[3][row]);
        (s.load(out) + sum).store(out);
    }
}
