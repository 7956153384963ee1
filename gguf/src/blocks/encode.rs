//! Encoders, into zeroed blocks. The decoders describe the layouts.
//!
//! Q2_0, Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0 round as ggml's reference quantizers do. The rest search for their scales.

use super::fit::{self, extreme, inverse, nearest, range};
use super::put_half;
use crate::codebooks::{FP4_VALUES, IQ4_NL_VALUES, mxfp4_scale};
use std::array::from_fn;

/// Stores `BITS` bits of each code, from bit `shift` up. Within each run of `run` bytes, the first codes take the
/// lowest field of every byte, the next codes the next field, and so on.
#[inline]
fn pack<const BITS: usize>(codes: &[u8], shift: usize, run: usize, bytes: &mut [u8]) {
    for (codes, bytes) in codes.chunks_exact(run * 8 / BITS).zip(bytes.chunks_exact_mut(run)) {
        for (plane, codes) in codes.chunks_exact(run).enumerate() {
            for (byte, code) in bytes.iter_mut().zip(codes) {
                *byte |= (code >> shift & ((1 << BITS) - 1)) << (plane * BITS);
            }
        }
    }
}

/// Rounds ties away from zero, without a library call.
#[inline]
fn round(value: f32) -> i8 {
    (value + 0.5f32.next_down().copysign(value)) as i8
}

pub fn q8_0(values: &[f32; 32], block: &mut [u8; 34]) {
    let scale = extreme(values).abs() / 127.0;
    put_half(block, scale);
    let to_code = inverse(scale);
    block[2..].copy_from_slice(&values.map(|value| round(value * to_code) as u8));
}

pub fn q2_0(values: &[f32; 64], block: &mut [u8; 18]) {
    let scale = extreme(values).abs();
    put_half(block, scale);
    let to_code = inverse(scale);
    pack::<2>(&values.map(|value| (round(value * to_code).clamp(-1, 2) + 1) as u8), 0, 1, &mut block[2..]);
}

/// Stores the scale of Q4_0 or Q5_0, and gives the codes. `zero` is the code of 0.
fn centred(values: &[f32; 32], zero: u8, block: &mut [u8]) -> [u8; 32] {
    let scale = extreme(values) / -f32::from(zero);
    put_half(block, scale);
    let to_code = inverse(scale);
    values.map(|value| ((value * to_code + (f32::from(zero) + 0.5)) as u8).min(2 * zero - 1))
}

/// Stores the scale and the minimum of Q4_1 or Q5_1, and gives the codes.
fn spanning(values: &[f32; 32], top: u8, block: &mut [u8]) -> [u8; 32] {
    let (low, high) = range(values);
    let scale = (high - low) / f32::from(top);
    put_half(block, scale);
    put_half(&mut block[2..], low);
    let to_code = inverse(scale);
    values.map(|value| (((value - low) * to_code + 0.5) as u8).min(top))
}

pub fn q4_0(values: &[f32; 32], block: &mut [u8; 18]) {
    pack::<4>(&centred(values, 8, block), 0, 16, &mut block[2..]);
}

pub fn q4_1(values: &[f32; 32], block: &mut [u8; 20]) {
    pack::<4>(&spanning(values, 15, block), 0, 16, &mut block[4..]);
}

pub fn q5_0(values: &[f32; 32], block: &mut [u8; 22]) {
    let codes = centred(values, 16, block);
    pack::<1>(&codes, 4, 1, &mut block[2..6]);
    pack::<4>(&codes, 0, 16, &mut block[6..]);
}

pub fn q5_1(values: &[f32; 32], block: &mut [u8; 24]) {
    let codes = spanning(values, 31, block);
    pack::<1>(&codes, 4, 1, &mut block[4..8]);
    pack::<4>(&codes, 0, 16, &mut block[8..]);
}

/// Finds the nearest entry of an ascending table. Midpoints are multiples of 1/2, so one look-up at that step is exact.
struct Nearest([u8; 512]);

impl Nearest {
    const fn new(table: &[i8]) -> Self {
        let (mut indices, mut step, mut index) = ([0; 512], 0, 0);
        while step < indices.len() {
            if index + 1 < table.len() && step as i32 - 256 >= table[index] as i32 + table[index + 1] as i32 {
                index += 1;
            }
            indices[step] = index as u8;
            step += 1;
        }
        Self(indices)
    }

    #[inline]
    fn index(&self, value: f32) -> u8 {
        self.0[((2.0 * value + 256.0) as u16).min(511) as usize]
    }
}

static NEAREST_IQ4: Nearest = Nearest::new(&IQ4_NL_VALUES);
static NEAREST_FP4_MAGNITUDE: Nearest = Nearest::new(FP4_VALUES.split_at(8).0);

fn iq4_scale(values: &[f32; 32]) -> f32 {
    fit::signed(values, -127.0, 3.0, |value| IQ4_NL_VALUES[usize::from(NEAREST_IQ4.index(value))].into())
}

fn iq4_codes(values: &[f32; 32], scale: f32, bytes: &mut [u8]) {
    let to_level = inverse(scale);
    pack::<4>(&values.map(|value| NEAREST_IQ4.index(value * to_level)), 0, 16, bytes);
}

pub fn iq4_nl(values: &[f32; 32], block: &mut [u8; 18]) {
    iq4_codes(values, put_half(block, iq4_scale(values)), &mut block[2..]);
}

pub fn iq4_xs(values: &[f32; 256], block: &mut [u8; 136]) {
    let groups = values.as_chunks().0;
    let (unit, scales) = signed_scales::<8>(from_fn(|g| iq4_scale(&groups[g])), 32.0, block);
    let stored = scales.map(|scale| (scale + 32.0) as u8);
    pack::<2>(&stored, 4, 1, &mut block[2..4]);
    pack::<4>(&stored, 0, 1, &mut block[4..8]);
    for ((values, scale), bytes) in groups.iter().zip(scales).zip(block[8..].chunks_exact_mut(16)) {
        iq4_codes(values, unit * scale, bytes);
    }
}

pub fn mxfp4(values: &[f32; 32], block: &mut [u8; 17]) {
    // The largest magnitude lands between 8 and 16 on the table's scale, as the OCP microscaling formats prescribe.
    block[0] = ((extreme(values).to_bits() >> 23) as u8).saturating_sub(2);
    let to_level = inverse(mxfp4_scale(block[0]));
    let code = |value: f32| NEAREST_FP4_MAGNITUDE.index(value.abs() * to_level) | u8::from(value < 0.0) << 3;
    pack::<4>(&values.map(code), 0, 16, &mut block[1..]);
}

/// Stores the unit of the groups' scales, and gives it with each scale as a whole number in `-limit..limit`.
fn signed_scales<const G: usize>(scales: [f32; G], limit: f32, field: &mut [u8]) -> (f32, [f32; G]) {
    let unit = put_half(field, extreme(&scales) / -limit);
    (unit, scales.map(|scale| nearest(scale * inverse(unit), -limit, limit - 1.0)))
}

/// Q3_K and Q6_K: stores the unit, and gives the scale of each 16 values and the codes. `zero` is the code of 0.
fn signed_groups(values: &[f32; 256], zero: f32, limit: f32, field: &mut [u8]) -> ([f32; 16], [u8; 256]) {
    let level = |value| nearest(value, -zero, zero - 1.0);
    let groups = values.as_chunks::<16>().0;
    let (unit, scales) = signed_scales(from_fn(|g| fit::signed(&groups[g], -zero, 0.2, level)), limit, field);
    let to_level = scales.map(|scale| inverse(unit * scale));
    (scales, from_fn(|i| (level(values[i] * to_level[i / 16]) + zero) as u8))
}

pub fn q3_k(values: &[f32; 256], block: &mut [u8; 110]) {
    let (scales, codes) = signed_groups(values, 4.0, 32.0, &mut block[108..]);
    let stored = scales.map(|scale| (scale + 32.0) as u8);
    pack::<1>(&codes, 2, 32, &mut block[..32]);
    pack::<2>(&codes, 0, 32, &mut block[32..96]);
    pack::<4>(&stored, 0, 8, &mut block[96..104]);
    pack::<2>(&stored, 4, 4, &mut block[104..108]);
}

pub fn q6_k(values: &[f32; 256], block: &mut [u8; 210]) {
    let (scales, codes) = signed_groups(values, 32.0, 128.0, &mut block[208..]);
    pack::<4>(&codes, 0, 64, &mut block[..128]);
    pack::<2>(&codes, 4, 32, &mut block[128..192]);
    block[192..208].copy_from_slice(&scales.map(|scale| scale as i8 as u8));
}

/// Q2_K, Q4_K and Q5_K: stores the two units, and gives the scales and minimums of `G` groups of `N` values, which
/// go up to `limit`, and the codes, which go up to `top`.
fn affine_groups<const G: usize, const N: usize>(
    values: &[f32; 256],
    top: f32,
    limit: f32,
    fields: &mut [u8],
) -> ([u8; G], [u8; G], [u8; 256]) {
    let fits: [_; G] = from_fn(|g| fit::affine(&values.as_chunks::<N>().0[g], top));
    let store = |wanted: [f32; G], field: &mut [u8]| {
        let unit = put_half(field, extreme(&wanted) / limit);
        (unit, wanted.map(|value| nearest(value * inverse(unit), 0.0, limit)))
    };
    let (scale_unit, scales) = store(fits.map(|fit| fit.0), fields);
    let (min_unit, mins) = store(fits.map(|fit| fit.1), &mut fields[2..]);
    let to_code = scales.map(|scale| inverse(scale_unit * scale));
    let codes = from_fn(|i| nearest((values[i] + min_unit * mins[i / N]) * to_code[i / N], 0.0, top) as u8);
    (scales.map(|scale| scale as u8), mins.map(|min| min as u8), codes)
}

pub fn q2_k(values: &[f32; 256], block: &mut [u8; 84]) {
    let (scales, mins, codes) = affine_groups::<16, 16>(values, 3.0, 15.0, &mut block[80..]);
    pack::<4>([scales, mins].as_flattened(), 0, 16, &mut block[..16]);
    pack::<2>(&codes, 0, 32, &mut block[16..80]);
}

/// Stores the first 16 bytes of Q4_K or Q5_K, and gives the codes.
fn six_bit_groups(values: &[f32; 256], top: f32, block: &mut [u8]) -> [u8; 256] {
    let (scales, mins, codes) = affine_groups::<8, 32>(values, top, 63.0, block);
    for g in 0..4 {
        block[4 + g] = scales[g] | scales[g + 4] >> 4 << 6;
        block[8 + g] = mins[g] | mins[g + 4] >> 4 << 6;
        block[12 + g] = scales[g + 4] & 15 | mins[g + 4] << 4;
    }
    codes
}

pub fn q4_k(values: &[f32; 256], block: &mut [u8; 144]) {
    pack::<4>(&six_bit_groups(values, 15.0, block), 0, 32, &mut block[16..]);
}

pub fn q5_k(values: &[f32; 256], block: &mut [u8; 176]) {
    let codes = six_bit_groups(values, 31.0, block);
    pack::<1>(&codes, 4, 32, &mut block[16..48]);
    pack::<4>(&codes, 0, 32, &mut block[48..]);
}
