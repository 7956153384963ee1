//! Decoders of the types whose codes index a grid. A block is 32 runs of 8 values, and a group is 4 runs.

use super::get_half;
use crate::codebooks::*;

fn u16_at(bytes: &[u8], at: usize) -> usize {
    usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]))
}

fn u32_at(bytes: &[u8], at: usize) -> usize {
    u16_at(bytes, at) | u16_at(bytes, at + 2) << 16
}

fn nibble(bytes: &[u8], index: usize) -> usize {
    usize::from(bytes[index / 2] >> (index % 2 * 4) & 15)
}

/// Group scales are odd multiples of the block's.
fn odd(stored: usize) -> f32 {
    (2 * stored + 1) as f32
}

/// Fills each run from its scale, its eight magnitudes and its eight sign bits.
#[inline]
fn signed_runs(out: &mut [f32; 256], run: impl Fn(usize) -> (f32, u64, u8)) {
    for (r, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (scale, magnitudes, signs) = run(r);
        let magnitudes = magnitudes.to_le_bytes();
        *out = std::array::from_fn(|i| f32::from(magnitudes[i]) * if signs >> i & 1 == 1 { -scale } else { scale });
    }
}

/// Fills each run from its scale, its index in the ternary grid, and whether it is shifted down by 1/8 or up.
#[inline]
fn shifted_runs(out: &mut [f32; 256], run: impl Fn(usize) -> (f32, usize, bool)) {
    for (r, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (scale, index, down) = run(r);
        let shift = if down { -0.125 } else { 0.125 };
        *out = IQ1_GRID[index].to_le_bytes().map(|value| scale * (f32::from(value as i8) + shift));
    }
}

fn join(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

/// Scale, low index bytes, and 16 bits a group: four times 3 index bits, a 3-bit scale, the shift.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let scale = get_half(block);
    shifted_runs(out, |r| {
        let group = u16_at(block, 34 + r / 4 * 2);
        (scale * odd(group >> 12 & 7), usize::from(block[2 + r]) | (group >> (r % 4 * 3) & 7) << 8, group >> 15 == 1)
    });
}

/// Low index bytes, a nibble a run (3 index bits, the shift), and four words of four 3-bit scales, whose top nibbles
/// make up the block's scale.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let top = |word: usize| block[49 + 2 * word] >> 4;
    let scale = get_half(&[top(0) | top(1) << 4, top(2) | top(3) << 4]);
    shifted_runs(out, |r| {
        let (high, stored) = (nibble(&block[32..], r), u16_at(block, 48 + r / 8 * 2) >> (r / 2 % 4 * 3) & 7);
        (scale * odd(stored), usize::from(block[r]) | (high & 7) << 8, high >> 3 == 1)
    });
}

/// Scale, and 8 bytes a group: four indices, four times 7 signs, a 4-bit scale.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = get_half(block) / 8.0;
    signed_runs(out, |r| {
        let group = &block[2 + r / 4 * 8..];
        let word = u32_at(group, 4);
        (scale * odd(word >> 28), IQ2_XXS_GRID[usize::from(group[r % 4])], EVEN_SIGNS[word >> (r % 4 * 7) & 127])
    });
}

/// Scale, 16 bits a run (a 9-bit index, 7 signs), a 4-bit scale for every two runs.
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let scale = get_half(block) / 8.0;
    signed_runs(out, |r| {
        let word = u16_at(block, 2 + 2 * r);
        (scale * odd(nibble(&block[66..], r / 2)), IQ2_XS_GRID[word & 511], EVEN_SIGNS[word >> 9])
    });
}

/// Scale, low index bytes, sign bytes, the top 2 bits of each index, a 4-bit scale for every two runs.
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let scale = get_half(block) / 8.0;
    signed_runs(out, |r| {
        let index = usize::from(block[2 + r]) | usize::from(block[66 + r / 4] >> (r % 4 * 2) & 3) << 8;
        (scale * odd(nibble(&block[74..], r / 2)), IQ2_S_GRID[index], block[34 + r])
    });
}

/// Scale, two indices a run, and 32 bits a group: four times 7 signs, a 4-bit scale.
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let scale = get_half(block) / 4.0;
    let entry = |i: usize| IQ3_XXS_GRID[usize::from(block[2 + i])];
    signed_runs(out, |r| {
        let word = u32_at(block, 66 + r / 4 * 4);
        (scale * odd(word >> 28), join(entry(2 * r), entry(2 * r + 1)), EVEN_SIGNS[word >> (r % 4 * 7) & 127])
    });
}

/// Scale, two low index bytes a run, the ninth bit of each index, sign bytes, a 4-bit scale a group.
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = get_half(block);
    let entry = |i: usize| IQ3_S_GRID[usize::from(block[2 + i]) | usize::from(block[66 + i / 8] >> (i % 8) & 1) << 8];
    signed_runs(out, |r| {
        (scale * odd(nibble(&block[106..], r / 4)), join(entry(2 * r), entry(2 * r + 1)), block[74 + r])
    });
}
