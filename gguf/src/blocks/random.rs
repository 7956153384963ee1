//! Seeded blocks of any type.

use super::{dequantize, put_half, quantize};
use crate::Rng;
use crate::WeightType::{self, *};
use crate::codebooks::{mxfp4_scale, nvfp4_scale};
use std::sync::LazyLock;

/// Fills `bytes` with valid blocks whose values have about mean 0 and the deviation `std`, the same on every machine.
///
/// Unlike a quantizer's output they use every code, every bit of the group scales, and block scales of both signs.
/// Block scales are f16, so `std` should lie between 0.001 and 1000.
///
/// # Panics
/// If `bytes` is not a whole number of blocks.
pub fn random_blocks(ty: WeightType, seed: u64, std: f32, bytes: &mut [u8]) {
    assert!(bytes.len().is_multiple_of(ty.block_bytes()), "{} bytes are not whole blocks of {ty}", bytes.len());
    fill(ty, Rng::new(seed), std / UNIT_DEVIATION[ty as usize], bytes);
}

/// The deviation of each type's blocks when their scale is about 1.
static UNIT_DEVIATION: LazyLock<Vec<f32>> = LazyLock::new(|| {
    const SAMPLE: usize = 1 << 16;
    let measure = |&ty: &WeightType| {
        let (mut bytes, mut values) = (vec![0; ty.row_bytes(SAMPLE)], vec![0.0; SAMPLE]);
        fill(ty, Rng::new(0), 1.0, &mut bytes);
        dequantize(ty, &bytes, &mut values);
        (values.iter().map(|&value| f64::from(value * value)).sum::<f64>() / SAMPLE as f64).sqrt() as f32
    };
    WeightType::ALL.iter().map(measure).collect()
});

fn fill(ty: WeightType, mut rng: Rng, typical: f32, bytes: &mut [u8]) {
    if ty.is_float() {
        for bytes in bytes.chunks_mut(ty.row_bytes(64)) {
            let values: [f32; 64] = std::array::from_fn(|_| rng.normal() * typical);
            quantize(ty, &values[..bytes.len() / ty.block_bytes()], bytes);
        }
        return;
    }
    rng.fill(bytes);
    for block in bytes.chunks_exact_mut(ty.block_bytes()) {
        let draw = rng.uniform() - 0.5;
        let scale = typical * (draw + 0.75f32.copysign(draw));
        // The second factor sets the scale of minimums against the mean code.
        let (at, per_min) = match ty {
            Q4_1 => (0, Some(-7.5)),
            Q5_1 => (0, Some(-15.5)),
            Q2_K => (80, Some(1.5)),
            Q4_K => (0, Some(7.5)),
            Q5_K => (0, Some(15.5)),
            Q3_K | Q6_K | TQ1_0 | TQ2_0 => (block.len() - 2, None),
            IQ1_M => {
                let bits = half::f16::from_f32(scale).to_bits();
                for (word, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (4 * word)) as u8) << 4;
                }
                continue;
            }
            MXFP4 => {
                block[0] = dither(&mut rng, scale.abs(), 250, mxfp4_scale);
                continue;
            }
            NVFP4 => {
                block[..4].fill_with(|| dither(&mut rng, scale.abs(), 0x7e, nvfp4_scale));
                continue;
            }
            _ => (0, None),
        };
        put_half(&mut block[at..], scale);
        if let Some(per_min) = per_min {
            put_half(&mut block[at + 2..], scale * per_min * (0.9 + 0.2 * rng.uniform()));
        }
    }
}

/// One of the two bytes up to `top` whose scales enclose `target`, chosen so that the mean square is the target's.
fn dither(rng: &mut Rng, target: f32, top: u8, scale: impl Fn(u8) -> f32) -> u8 {
    let below = (0..8).rev().fold(0, |byte, bit| match byte | 1 << bit {
        higher if higher < top && scale(higher) <= target => higher,
        _ => byte,
    });
    let (low, high) = (scale(below), scale(below + 1));
    below + u8::from(rng.uniform() * (high * high - low * low) < target * target - low * low)
}
