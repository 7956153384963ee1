//! The tables that give a block's codes their values.
//!
//! The numbers are part of the format, as ggml defines it (<https://github.com/ggml-org/ggml>, MIT licence). A grid
//! entry holds one value a byte, the first in the lowest byte.

mod iq1;
mod iq2;
mod iq3;

pub use iq1::IQ1_GRID;
pub use iq2::{IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID};
pub use iq3::{IQ3_S_GRID, IQ3_XXS_GRID};

/// IQ4_NL and IQ4_XS: the value of each nibble.
pub static IQ4_NL_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// MXFP4 and NVFP4: twice the E2M1 value of each nibble.
pub static FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// IQ2_XXS, IQ2_XS and IQ3_XXS: eight sign bits from seven, the last making the number of minus signs even.
pub static EVEN_SIGNS: [u8; 128] = {
    let mut signs = [0; 128];
    let mut stored = 0u8;
    while stored < 128 {
        signs[stored as usize] = stored | (stored.count_ones() as u8 & 1) << 7;
        stored += 1;
    }
    signs
};

/// What multiplies [`FP4_VALUES`] in an MXFP4 block with this exponent byte: 2^(byte - 128).
pub const fn mxfp4_scale(byte: u8) -> f32 {
    let byte = byte as u32;
    f32::from_bits(if byte < 2 { 1 << (21 + byte) } else { (byte - 1) << 23 })
}

/// What multiplies [`FP4_VALUES`] in an NVFP4 group with this scale byte: half its unsigned E4M3 value. NaN reads as 0.
pub const fn nvfp4_scale(byte: u8) -> f32 {
    let (exponent, mantissa) = (byte as u32 >> 3 & 15, byte as u32 & 7);
    match (byte, exponent) {
        (0x7f, _) => 0.0,
        (_, 0) => mantissa as f32 / 1024.0,
        _ => f32::from_bits((exponent + 119) << 23 | mantissa << 20),
    }
}
