//! Decoders of the types that store one code for each value. Each comment lists the block's fields in order.

use super::get_half;
use crate::codebooks::{FP4_VALUES, IQ4_NL_VALUES, mxfp4_scale, nvfp4_scale};

/// Maps the fields of `BITS` bits in `bytes` to `out`: the lowest field of every byte, then the next, and so on.
#[inline]
fn planes<const BITS: usize, T>(bytes: &[u8], out: &mut [T], map: impl Fn(u8) -> T) {
    for (plane, out) in out.chunks_exact_mut(bytes.len()).enumerate() {
        for (out, byte) in out.iter_mut().zip(bytes) {
            *out = map(byte >> (plane * BITS) & ((1 << BITS) - 1));
        }
    }
}

/// 256 fields of `BITS` bits, laid out as [`planes`] within each run of `run` bytes.
#[inline]
fn fields<const BITS: usize>(bytes: &[u8], run: usize) -> [u8; 256] {
    let mut codes = [0; 256];
    for (bytes, codes) in bytes.chunks_exact(run).zip(codes.chunks_exact_mut(run * 8 / BITS)) {
        planes::<BITS, _>(bytes, codes, |code| code);
    }
    codes
}

/// The codes of Q5_0 and Q5_1: 32 fifth bits, then 16 bytes of nibbles.
#[inline]
fn five_bit_codes(bytes: &[u8]) -> [u8; 32] {
    let mut low = [0; 32];
    planes::<4, _>(&bytes[4..20], &mut low, |code| code);
    std::array::from_fn(|i| low[i] | (bytes[i / 8] >> (i % 8) & 1) << 4)
}

/// Scale, 16 bytes of eight consecutive signs each.
pub fn q1_0(block: &[u8; 18], out: &mut [f32; 128]) {
    let scale = get_half(block);
    *out = std::array::from_fn(|i| if block[2 + i / 8] >> (i % 8) & 1 == 1 { scale } else { -scale });
}

/// Runs of 32, 16 and 4 bytes, scale. A byte is a fraction in base 3, with five digits, or four in the last run. A run's
/// first digits come first.
pub fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = get_half(&block[52..]);
    let digits = [(0..32, 5), (32..48, 5), (48..52, 4)].into_iter().flat_map(|(run, places)| {
        (0..places).flat_map(move |place| block[run.clone()].iter().map(move |byte| byte.wrapping_mul(3u8.pow(place))))
    });
    out.iter_mut().zip(digits).for_each(|(out, rest)| *out = (f32::from((u16::from(rest) * 3) >> 8) - 1.0) * scale);
}

/// Planes of two bits in runs of 32 bytes, scale.
pub fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = get_half(&block[64..]);
    *out = fields::<2>(&block[..64], 32).map(|code| (f32::from(code) - 1.0) * scale);
}

/// Scale, 16 bytes of four consecutive codes each.
pub fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = get_half(block);
    *out = std::array::from_fn(|i| (f32::from(block[2 + i / 4] >> (i % 4 * 2) & 3) - 1.0) * scale);
}

/// Scale, nibbles.
pub fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = get_half(block);
    planes::<4, _>(&block[2..], out, |code| (f32::from(code) - 8.0) * scale);
}

/// Scale, minimum, nibbles.
pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, min) = (get_half(block), get_half(&block[2..]));
    planes::<4, _>(&block[4..], out, |code| f32::from(code) * scale + min);
}

/// Scale, fifth bits, nibbles.
pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = get_half(block);
    *out = five_bit_codes(&block[2..]).map(|code| (f32::from(code) - 16.0) * scale);
}

/// Scale, minimum, fifth bits, nibbles.
pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, min) = (get_half(block), get_half(&block[2..]));
    *out = five_bit_codes(&block[4..]).map(|code| f32::from(code) * scale + min);
}

/// Scale, signed bytes.
pub fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = get_half(block);
    *out = std::array::from_fn(|i| f32::from(block[2 + i] as i8) * scale);
}

/// Scale, nibbles that index a table.
pub fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    look_up(&IQ4_NL_VALUES, get_half(block), &block[2..], out);
}

/// Scale, the top 2 bits of 8 group scales, their low nibbles, 16 bytes of nibbles a group.
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let scale = get_half(block);
    for (g, out) in out.chunks_exact_mut(32).enumerate() {
        let group = block[4 + g / 2] >> (g % 2 * 4) & 15 | (block[2 + g / 4] >> (g % 4 * 2) & 3) << 4;
        look_up(&IQ4_NL_VALUES, scale * (f32::from(group) - 32.0), &block[8 + 16 * g..][..16], out);
    }
}

/// Exponent, nibbles that index a table.
pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    look_up(&FP4_VALUES, mxfp4_scale(block[0]), &block[1..], out);
}

/// 4 group scales, 8 bytes of nibbles a group.
pub fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    for (g, out) in out.chunks_exact_mut(16).enumerate() {
        look_up(&FP4_VALUES, nvfp4_scale(block[g]), &block[4 + 8 * g..][..8], out);
    }
}

#[inline]
fn look_up(table: &[i8; 16], scale: f32, nibbles: &[u8], out: &mut [f32]) {
    planes::<4, _>(nibbles, out, |code| scale * f32::from(table[usize::from(code)]));
}

/// `scale * code(i) - min`, with a scale and a minimum for each group of `N` values.
#[inline]
fn groups<const N: usize>(out: &mut [f32; 256], group: impl Fn(usize) -> (f32, f32), code: impl Fn(usize) -> i8) {
    for (g, out) in out.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        let (scale, min) = group(g);
        *out = std::array::from_fn(|i| scale * f32::from(code(g * N + i)) - min);
    }
}

/// 16 bytes of a group's scale and minimum, 2-bit codes, the scale of scales, the scale of minimums.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale, min) = (get_half(&block[80..]), get_half(&block[82..]));
    let codes = fields::<2>(&block[16..80], 32);
    groups::<16>(out, |g| (scale * f32::from(block[g] & 15), min * f32::from(block[g] >> 4)), |i| codes[i] as i8);
}

/// Third bits, 2-bit codes, the low nibbles and top 2 bits of 16 group scales, the scale of scales.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = get_half(&block[108..]);
    let (high, low) = (fields::<1>(&block[..32], 32), fields::<2>(&block[32..96], 32));
    let group = |g: usize| block[96 + g % 8] >> (g / 8 * 4) & 15 | (block[104 + g % 4] >> (g / 4 * 2) & 3) << 4;
    groups::<16>(out, |g| (scale * (f32::from(group(g)) - 32.0), 0.0), |i| (low[i] | high[i] << 2) as i8 - 4);
}

/// The scale and minimum of each group of Q4_K or Q5_K, from the first 16 bytes: two f16 and sixteen 6-bit numbers.
#[inline]
fn six_bit_groups(block: &[u8]) -> impl Fn(usize) -> (f32, f32) {
    let (scale, min, packed) = (get_half(block), get_half(&block[2..]), &block[4..16]);
    move |g| {
        let (group_scale, group_min) = match g {
            0..4 => (packed[g] & 63, packed[g + 4] & 63),
            _ => (packed[g + 4] & 15 | packed[g - 4] >> 6 << 4, packed[g + 4] >> 4 | packed[g] >> 6 << 4),
        };
        (scale * f32::from(group_scale), min * f32::from(group_min))
    }
}

/// Scales and minimums, nibbles.
pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    let codes = fields::<4>(&block[16..], 32);
    groups::<32>(out, six_bit_groups(block), |i| codes[i] as i8);
}

/// Scales and minimums, fifth bits, nibbles.
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    let (high, low) = (fields::<1>(&block[16..48], 32), fields::<4>(&block[48..], 32));
    groups::<32>(out, six_bit_groups(block), |i| (low[i] | high[i] << 4) as i8);
}

/// Nibbles, top 2 bits, 16 signed group scales, the scale of scales.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let scale = get_half(&block[208..]);
    let (low, high) = (fields::<4>(&block[..128], 64), fields::<2>(&block[128..192], 32));
    groups::<16>(out, |g| (scale * f32::from(block[192 + g] as i8), 0.0), |i| (low[i] | high[i] << 4) as i8 - 32);
}
