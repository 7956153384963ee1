//! Unpackers of the types with blocks of 32 to 128 values.

use super::format::{Block, Codes, SIGNED, define_format, each_byte, spread, with_offset, words};
use crate::simd::{Ints, Simd};
use strata_gguf::codebooks::{FP4_VALUES, IQ4_NL_VALUES, nvfp4_scale};

pub const IQ4_BYTES: [u8; 16] = with_offset(IQ4_NL_VALUES, 0);
const FP4_BYTES: [u8; 16] = with_offset(FP4_VALUES, 12);

static NVFP4_SCALES: [u32; 256] = {
    let mut scales = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        scales[byte] = nvfp4_scale(byte as u8).to_bits();
        byte += 1;
    }
    scales
};

/// Exchanges the bits under `mask` with those `distance` above them.
#[inline(always)]
fn swap_bits<S: Simd>(word: S::I, mask: u32, distance: usize) -> S::I {
    let differing = (word ^ (word >> distance)) & mask;
    word ^ differing ^ (differing << distance)
}

define_format! {
    Q1_0: Codes<32, 3, 1>;
    codes(block, group, eighth) { words!(eighth, |word| spread::<S>(block.word(2, group) >> (4 * word), 1)) }
    scale(block, _) { block.half(0) }
}

define_format! {
    /// A byte holds four consecutive codes, so a word is transposed as a square of 2-bit fields.
    Q2_0: Codes<32, 3, 1>;
    codes(block, group, eighth) {
        let square = block.word(2, 2 * group + eighth / 2);
        let square = swap_bits::<S>(swap_bits::<S>(square, 0x00cc_00cc, 6), 0x0000_f0f0, 12);
        words!(eighth, |word| (square >> (word % 4 * 2)) & each_byte(3))
    }
    scale(block, _) { block.half(0) }
}

define_format! {
    Q4_0: Codes<32, 15, 8>;
    codes(block, _, eighth) { words!(eighth, |word| block.nibbles(2, word)) }
    scale(block, _) { block.half(0) }
}

define_format! {
    Q4_1: Codes<32, 15, 0, true>;
    codes(block, _, eighth) { words!(eighth, |word| block.nibbles(4, word)) }
    scale(block, _) { block.half(0) }
    bias(block, _) { block.half(2) }
}

/// 32 fifth bits, then nibbles.
#[inline(always)]
fn five_bits<S: Simd>(block: Block<S>, offset: usize, eighth: usize) -> [S::I; 2] {
    words!(eighth, |word| block.nibbles(offset + 4, word) | spread::<S>(block.word(offset, 0) >> (4 * word), 4))
}

define_format! {
    Q5_0: Codes<32, 31, 16>;
    codes(block, _, eighth) { five_bits(block, 2, eighth) }
    scale(block, _) { block.half(0) }
}

define_format! {
    Q5_1: Codes<32, 31, 0, true>;
    codes(block, _, eighth) { five_bits(block, 4, eighth) }
    scale(block, _) { block.half(0) }
    bias(block, _) { block.half(2) }
}

define_format! {
    Q8_0: Codes<32, SIGNED, 0>;
    codes(block, _, eighth) { words!(eighth, |word| block.word(2, word)) }
    scale(block, _) { block.half(0) }
}

define_format! {
    IQ4_NL: Codes<32, SIGNED, 0>;
    codes(block, _, eighth) { words!(eighth, |word| block.nibbles(2, word).look_up(&IQ4_BYTES)) }
    scale(block, _) { block.half(0) }
}

define_format! {
    /// The scale, `2^(byte − 128)`, may be subnormal; it is built as a product of two normal powers.
    MXFP4: Codes<32, 24, 12>;
    codes(block, _, eighth) { words!(eighth, |word| block.nibbles(1, word).look_up(&FP4_BYTES)) }
    scale(block, _) {
        let biased = block.byte(0) + block.s.splat_int(126);
        ((biased >> 1) << 23).cast() * (((biased + block.s.splat_int(1)) >> 1) << 23).cast()
    }
}

define_format! {
    NVFP4: Codes<16, 24, 12>;
    codes(block, group, eighth) {
        words!(eighth, |word| block.fields(4, 4 * group + word / 4 * 2 + word % 2, eighth % 2, 4).look_up(&FP4_BYTES))
    }
    scale(block, run) { block.bits(0, 8 * run, 8).gather(&NVFP4_SCALES).cast() }
}
