//! Unpackers of the types whose codes index a grid.
//!
//! Gathers are the cost here, so each grid is recoded to one word an entry: a nibble for each value, which holds the
//! rank of its magnitude. With the sign as its fourth bit, a nibble then looks up the unpacked byte.

use super::format::{Block, Codes, define_format, each_byte, spread, with_offset, words};
use crate::simd::{Ints, Simd};
use strata_gguf::codebooks::*;

const IQ1_LEVELS: [i8; 3] = [-1, 0, 1];
const IQ2_LEVELS: [i8; 3] = [8, 25, 43];
const IQ3_XXS_LEVELS: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
const IQ3_S_LEVELS: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

/// Value `i` of each entry goes to byte `i mod 4`, in the high nibble from the fifth on.
macro_rules! ranks {
    ($($name:ident: $len:literal = $grid:ident in $levels:ident;)*) => {$(
        static $name: [u32; $len] = {
            let mut words = [0; $len];
            let mut at = 0;
            while at < size_of_val(&$grid) {
                let (entry, value) = (at / size_of_val(&$grid[0]), at % size_of_val(&$grid[0]));
                let mut rank = 0;
                while $levels[rank] != ($grid[entry] >> (8 * value)) as i8 {
                    rank += 1;
                }
                words[entry] |= (rank as u32) << (value % 4 * 8 + value / 4 * 4);
                at += 1;
            }
            words
        };
    )*};
}

ranks! {
    IQ1_RANKS: 2048 = IQ1_GRID in IQ1_LEVELS;
    IQ2_XXS_RANKS: 256 = IQ2_XXS_GRID in IQ2_LEVELS;
    IQ2_XS_RANKS: 512 = IQ2_XS_GRID in IQ2_LEVELS;
    IQ2_S_RANKS: 1024 = IQ2_S_GRID in IQ2_LEVELS;
    IQ3_XXS_RANKS: 256 = IQ3_XXS_GRID in IQ3_XXS_LEVELS;
    IQ3_S_RANKS: 512 = IQ3_S_GRID in IQ3_S_LEVELS;
}

/// The unpacked bytes of each rank and then of its negative, offset by the largest level.
const fn signed_levels(levels: &[i8]) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut rank = 0;
    while rank < levels.len() {
        (codes[rank], codes[rank + 8]) = (levels[rank], -levels[rank]);
        rank += 1;
    }
    with_offset(codes, levels[levels.len() - 1] as u8)
}

const IQ2_BYTES: [u8; 16] = signed_levels(&IQ2_LEVELS);
const IQ3_XXS_BYTES: [u8; 16] = signed_levels(&IQ3_XXS_LEVELS);
const IQ3_S_BYTES: [u8; 16] = signed_levels(&IQ3_S_LEVELS);

#[inline(always)]
fn split<S: Simd>(ranks: S::I) -> [S::I; 2] {
    [ranks & each_byte(15), (ranks >> 4) & each_byte(15)]
}

/// Eight values from their ranks and the lowest eight bits of `signs`.
#[inline(always)]
fn signed<S: Simd>(ranks: [S::I; 2], signs: S::I, bytes: &[u8; 16]) -> [S::I; 2] {
    [(ranks[0] | spread::<S>(signs, 3)).look_up(bytes), (ranks[1] | spread::<S>(signs >> 4, 3)).look_up(bytes)]
}

/// Adds to seven sign bits the eighth, which makes their count even.
#[inline(always)]
fn even<S: Simd>(seven: S::I) -> S::I {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    seven | ((seven ^ (seven >> 4)) & 15).look_up(&ODD)
}

/// `scale · (2 · stored + 1) / divisor`.
#[inline(always)]
fn odd_multiple<S: Simd>(s: S, scale: S::F, stored: S::I, divisor: f32) -> S::F {
    scale * s.splat(1.0 / divisor) * (stored + stored + s.splat_int(1)).to_floats()
}

/// Eight values `8 · grid ± 1` of an IQ1 type, offset by 9. `down` is 1 for the minus.
#[inline(always)]
fn shifted<S: Simd>(s: S, index: S::I, down: S::I) -> [S::I; 2] {
    let ranks = index.gather(&IQ1_RANKS);
    let shift = (down ^ s.splat_int(1)) * each_byte(2);
    [((ranks << 3) & each_byte(0x18)) | shift, ((ranks >> 1) & each_byte(0x18)) | shift]
}

define_format! {
    IQ1_S: Codes<32, 18, 9>;
    codes(block, group, eighth) {
        let high = block.bits(34, 16 * group + 3 * eighth, 3);
        shifted(block.s, block.bits(2, 32 * group + 8 * eighth, 8) | (high << 8), block.bits(34, 16 * group + 15, 1))
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(34, 16 * run + 12, 3), 8.0) }
}

define_format! {
    /// The block's scale is scattered over the top nibbles of four shorts.
    IQ1_M: Codes<16, 18, 9>;
    codes(block, group, eighth) {
        let at = 4 * group + eighth;
        shifted(block.s, block.bits(0, 8 * at, 8) | (block.bits(32, 4 * at, 3) << 8), block.bits(32, 4 * at + 3, 1))
    }
    scale(block, run) {
        let (low, high) = (block.word(48, 0), block.word(48, 1));
        let half = ((low >> 12) & 0xf) | ((low >> 24) & 0xf0) | ((high >> 4) & 0xf00) | ((high >> 16) & 0xf000);
        odd_multiple(block.s, half.cast_halves(), block.bits(48, run / 4 * 16 + run % 4 * 3, 3), 8.0)
    }
}

define_format! {
    IQ2_XXS: Codes<32, 86, 43>;
    codes(block, group, eighth) {
        let ranks = block.bits(2, 64 * group + 8 * eighth, 8).gather(&IQ2_XXS_RANKS);
        signed::<S>(split::<S>(ranks), even::<S>(block.bits(2, 64 * group + 32 + 7 * eighth, 7)), &IQ2_BYTES)
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(2, 64 * run + 60, 4), 8.0) }
}

define_format! {
    IQ2_XS: Codes<16, 86, 43>;
    codes(block, group, eighth) {
        let at = 64 * group + 16 * eighth;
        let ranks = block.bits(2, at, 9).gather(&IQ2_XS_RANKS);
        signed::<S>(split::<S>(ranks), even::<S>(block.bits(2, at + 9, 7)), &IQ2_BYTES)
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(66, 4 * run, 4), 8.0) }
}

define_format! {
    IQ2_S: Codes<16, 86, 43>;
    codes(block, group, eighth) {
        let at = 4 * group + eighth;
        let ranks = (block.bits(2, 8 * at, 8) | (block.bits(66, 2 * at, 2) << 8)).gather(&IQ2_S_RANKS);
        signed::<S>(split::<S>(ranks), block.bits(34, 8 * at, 8), &IQ2_BYTES)
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(74, 4 * run, 4), 8.0) }
}

define_format! {
    IQ3_XXS: Codes<32, 124, 62>;
    codes(block, group, eighth) {
        let ranks = words!(eighth, |word| block.bits(2, 64 * group + 8 * word, 8).gather(&IQ3_XXS_RANKS));
        signed::<S>(ranks, even::<S>(block.bits(66, 32 * group + 7 * eighth, 7)), &IQ3_XXS_BYTES)
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(66, 32 * run + 28, 4), 4.0) }
}

define_format! {
    IQ3_S: Codes<32, 30, 15>;
    codes(block, group, eighth) {
        let ranks = words!(eighth, |word| {
            let at = 8 * group + word;
            (block.bits(2, 8 * at, 8) | (block.bits(66, at, 1) << 8)).gather(&IQ3_S_RANKS)
        });
        signed::<S>(ranks, block.bits(74, 32 * group + 8 * eighth, 8), &IQ3_S_BYTES)
    }
    scale(block, run) { odd_multiple(block.s, block.half(0), block.bits(106, 4 * run, 4), 1.0) }
}
