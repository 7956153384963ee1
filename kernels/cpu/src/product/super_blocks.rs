//! Unpackers of the types whose blocks have 256 values, and need no grid.

use super::format::{Block, Codes, SIGNED, define_format, words};
use super::simple::IQ4_BYTES;
use crate::simd::{Ints, Simd};

/// Vector `word` of a group, from planes of two bits in runs of 32 bytes.
#[inline(always)]
fn two_bits<S: Simd>(block: Block<S>, offset: usize, group: usize, word: usize) -> S::I {
    block.fields(offset, group / 4 * 8 + word, group % 4, 2)
}

/// The negated f16 at `offset`.
#[inline(always)]
fn minus<S: Simd>(block: Block<S>, offset: usize) -> S::F {
    block.half(offset) * block.s.splat(-1.0)
}

define_format! {
    Q2_K: Codes<16, 3, 0, true>;
    codes(block, group, eighth) { words!(eighth, |word| two_bits(block, 16, group, word)) }
    scale(block, run) { block.half(80) * block.bits(0, 8 * run, 4).to_floats() }
    bias(block, run) { minus(block, 82) * block.bits(0, 8 * run + 4, 4).to_floats() }
}

define_format! {
    Q3_K: Codes<16, 7, 4>;
    codes(block, group, eighth) {
        words!(eighth, |word| two_bits(block, 32, group, word) | (block.fields(0, word, group, 1) << 2))
    }
    scale(block, run) {
        let (low, high) = (block.bits(96, run % 8 * 8 + run / 8 * 4, 4), block.bits(104, run % 4 * 8 + run / 4 * 2, 2));
        block.half(108) * block.less(low | (high << 4), 32)
    }
}

/// A 6-bit scale (`which` is 0) or minimum (1) of Q4_K or Q5_K.
#[inline(always)]
fn six_bits<S: Simd>(block: Block<S>, run: usize, which: usize) -> S::F {
    let (offset, byte) = (4 + 4 * which, run % 4 * 8);
    match run {
        0..4 => block.bits(offset, byte, 6),
        _ => block.bits(12, byte + 4 * which, 4) | ((block.word(offset, 0) >> (byte + 2)) & 0x30),
    }
    .to_floats()
}

define_format! {
    Q4_K: Codes<32, 15, 0, true>;
    codes(block, group, eighth) { words!(eighth, |word| block.fields(16, group / 2 * 8 + word, group % 2, 4)) }
    scale(block, run) { block.half(0) * six_bits(block, run, 0) }
    bias(block, run) { minus(block, 2) * six_bits(block, run, 1) }
}

define_format! {
    Q5_K: Codes<32, 31, 0, true>;
    codes(block, group, eighth) {
        words!(eighth, |word| {
            block.fields(48, group / 2 * 8 + word, group % 2, 4) | (block.fields(16, word, group, 1) << 4)
        })
    }
    scale(block, run) { block.half(0) * six_bits(block, run, 0) }
    bias(block, run) { minus(block, 2) * six_bits(block, run, 1) }
}

define_format! {
    Q6_K: Codes<16, 63, 32>;
    codes(block, group, eighth) {
        words!(eighth, |word| {
            let low = block.fields(0, group / 4 * 16 + group % 2 * 8 + word, group / 2 % 2, 4);
            low | (two_bits(block, 128, group, word) << 4)
        })
    }
    scale(block, run) { block.half(208) * block.less(block.bits(192, 8 * run, 8) ^ block.s.splat_int(128), 128) }
}

define_format! {
    IQ4_XS: Codes<32, SIGNED, 0>;
    codes(block, group, eighth) { words!(eighth, |word| block.nibbles(8 + 16 * group, word).look_up(&IQ4_BYTES)) }
    scale(block, run) {
        let high = (block.short(2) >> (2 * run)) & 3;
        block.half(0) * block.less(block.bits(4, 4 * run, 4) | (high << 4), 32)
    }
}

/// One digit in base 3 of each byte of a word.
#[inline(always)]
fn digits<S: Simd>(word: S::I, place: usize) -> S::I {
    const PAIR: u32 = 0x00ff_00ff;
    let power = 3u32.pow(place as u32);
    let (even, odd) = (((word & PAIR) * power) & PAIR, (((word >> 8) & PAIR) * power) & PAIR);
    (((even * 3) >> 8) & 0x0003_0003) | ((odd * 3) & 0x0300_0300)
}

define_format! {
    TQ1_0: Codes<32, 3, 1>;
    codes(block, group, eighth) {
        words!(eighth, |word| match 8 * group + word {
            at @ ..40 => digits::<S>(block.word(0, at % 8), at / 8),
            at @ ..60 => digits::<S>(block.word(32, at % 4), (at - 40) / 4),
            at => digits::<S>(block.word(48, 0), at - 60),
        })
    }
    scale(block, _) { block.half(52) }
}

define_format! {
    TQ2_0: Codes<32, 3, 1>;
    codes(block, group, eighth) { words!(eighth, |word| two_bits(block, 0, group, word)) }
    scale(block, _) { block.half(64) }
}
