//! Conversions between numbers and blocks.

mod decode;
mod decode_grid;
mod encode;
mod fit;
mod random;

pub use random::random_blocks;

use crate::WeightType::{self, *};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Expands blocks to their values, which are ggml's bit for bit.
///
/// # Panics
/// If the two slices do not hold the same whole number of blocks.
pub fn dequantize(ty: WeightType, bytes: &[u8], values: &mut [f32]) {
    fn each<const B: usize, const N: usize>(bytes: &[u8], values: &mut [f32], f: impl Fn(&[u8; B], &mut [f32; N])) {
        bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0).for_each(|(block, values)| f(block, values));
    }
    assert_lengths(ty, bytes.len(), values.len());
    match ty {
        F32 => each(bytes, values, |block, value| *value = [f32::from_le_bytes(*block)]),
        I32 => each(bytes, values, |block, value| *value = [i32::from_le_bytes(*block) as f32]),
        BF16 => each(bytes, values, |block, value| *value = [bf16::from_le_bytes(*block).to_f32()]),
        F16 => {
            // Slices convert with SIMD, but need aligned halves.
            let mut halves = [f16::ZERO; 256];
            for (pairs, values) in bytes.as_chunks().0.chunks(halves.len()).zip(values.chunks_mut(halves.len())) {
                halves.iter_mut().zip(pairs).for_each(|(half, pair)| *half = f16::from_le_bytes(*pair));
                halves[..values.len()].convert_to_f32_slice(values);
            }
        }
        Q1_0 => each(bytes, values, decode::q1_0),
        TQ1_0 => each(bytes, values, decode::tq1_0),
        TQ2_0 => each(bytes, values, decode::tq2_0),
        Q2_0 => each(bytes, values, decode::q2_0),
        Q4_0 => each(bytes, values, decode::q4_0),
        Q4_1 => each(bytes, values, decode::q4_1),
        Q5_0 => each(bytes, values, decode::q5_0),
        Q5_1 => each(bytes, values, decode::q5_1),
        Q8_0 => each(bytes, values, decode::q8_0),
        Q2_K => each(bytes, values, decode::q2_k),
        Q3_K => each(bytes, values, decode::q3_k),
        Q4_K => each(bytes, values, decode::q4_k),
        Q5_K => each(bytes, values, decode::q5_k),
        Q6_K => each(bytes, values, decode::q6_k),
        IQ4_NL => each(bytes, values, decode::iq4_nl),
        IQ4_XS => each(bytes, values, decode::iq4_xs),
        MXFP4 => each(bytes, values, decode::mxfp4),
        NVFP4 => each(bytes, values, decode::nvfp4),
        IQ1_S => each(bytes, values, decode_grid::iq1_s),
        IQ1_M => each(bytes, values, decode_grid::iq1_m),
        IQ2_XXS => each(bytes, values, decode_grid::iq2_xxs),
        IQ2_XS => each(bytes, values, decode_grid::iq2_xs),
        IQ2_S => each(bytes, values, decode_grid::iq2_s),
        IQ3_XXS => each(bytes, values, decode_grid::iq3_xxs),
        IQ3_S => each(bytes, values, decode_grid::iq3_s),
    }
}

impl WeightType {
    /// Whether [`quantize`] can write this type. The rest are of little use without calibration data.
    pub const fn can_quantize(self) -> bool {
        !matches!(self, IQ1_S | IQ1_M | TQ1_0 | TQ2_0 | Q1_0 | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | NVFP4)
    }
}

/// Stores values as blocks. The bytes are the same on every machine.
///
/// # Panics
/// If the type has no quantizer ([`WeightType::can_quantize`]), or the two slices do not hold the same whole number of
/// blocks.
pub fn quantize(ty: WeightType, values: &[f32], bytes: &mut [u8]) {
    fn each<const N: usize, const B: usize>(values: &[f32], bytes: &mut [u8], f: impl Fn(&[f32; N], &mut [u8; B])) {
        values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0).for_each(|(values, block)| f(values, block));
    }
    assert_lengths(ty, bytes.len(), values.len());
    // Encoders only set bits.
    bytes.fill(0);
    match ty {
        F32 => each(values, bytes, |[value], block| *block = value.to_le_bytes()),
        I32 => each(values, bytes, |[value], block| *block = (*value as i32).to_le_bytes()),
        F16 => each(values, bytes, |[value], block| *block = f16::from_f32(*value).to_le_bytes()),
        BF16 => each(values, bytes, |[value], block| *block = bf16::from_f32(*value).to_le_bytes()),
        Q2_0 => each(values, bytes, encode::q2_0),
        Q4_0 => each(values, bytes, encode::q4_0),
        Q4_1 => each(values, bytes, encode::q4_1),
        Q5_0 => each(values, bytes, encode::q5_0),
        Q5_1 => each(values, bytes, encode::q5_1),
        Q8_0 => each(values, bytes, encode::q8_0),
        Q2_K => each(values, bytes, encode::q2_k),
        Q3_K => each(values, bytes, encode::q3_k),
        Q4_K => each(values, bytes, encode::q4_k),
        Q5_K => each(values, bytes, encode::q5_k),
        Q6_K => each(values, bytes, encode::q6_k),
        IQ4_NL => each(values, bytes, encode::iq4_nl),
        IQ4_XS => each(values, bytes, encode::iq4_xs),
        MXFP4 => each(values, bytes, encode::mxfp4),
        IQ1_S | IQ1_M | TQ1_0 | TQ2_0 | Q1_0 | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | NVFP4 => {
            panic!("{ty} has no quantizer")
        }
    }
}

fn assert_lengths(ty: WeightType, bytes: usize, values: usize) {
    let matching = values.is_multiple_of(ty.block_len()) && bytes == ty.row_bytes(values);
    assert!(matching, "{bytes} bytes of {ty} do not hold {values} values");
}

/// The f16 at the start of `bytes`.
#[inline]
fn get_half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores an f16 at the start of `bytes`, and gives the value as stored.
#[inline]
fn put_half(bytes: &mut [u8], value: f32) -> f32 {
    let half = f16::from_f32(value);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}
