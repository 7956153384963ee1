//! Dequantizers, quantizers and seeded blocks.

use proptest::prelude::*;
use strata_gguf::WeightType::{self, *};
use strata_gguf::{Rng, dequantize, quantize, random_blocks};

fn expand(ty: WeightType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / ty.block_bytes() * ty.block_len()];
    dequantize(ty, bytes, &mut values);
    values
}

fn compress(ty: WeightType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; ty.row_bytes(values.len())];
    quantize(ty, values, &mut bytes);
    bytes
}

fn seeded(ty: WeightType, std: f32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; ty.row_bytes(len)];
    random_blocks(ty, 7, std, &mut bytes);
    bytes
}

fn bell(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = Rng::new(seed);
    (0..len).map(|_| rng.normal()).collect()
}

fn fnv1a(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf29ce484222325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3))
}

fn rms(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let len = values.len() as f64;
    (values.map(|value| f64::from(value).powi(2)).sum::<f64>() / len).sqrt()
}

fn relative_error(ty: WeightType, values: &[f32]) -> f64 {
    let stored = expand(ty, &compress(ty, values));
    rms(values.iter().zip(stored).map(|(value, stored)| value - stored)) / rms(values.iter().copied())
}

/// FNV-1a of the values that ggml (llama.cpp f5e6915c2) makes of `seeded(ty, 0.05, 1 << 18)`.
const GGML_VALUES: [(WeightType, u64); 28] = [
    (F32, 0x8b68ac600193eeb5),
    (F16, 0x7dcf903cb32f40a4),
    (Q4_0, 0x886480b020cb6e51),
    (Q4_1, 0x4863c6d79f8eefb8),
    (Q5_0, 0xaf7a0b43c946563d),
    (Q5_1, 0x6c5cc4cdb1719dc7),
    (Q8_0, 0x04cbfbb4ae61f2d5),
    (Q2_K, 0x9a63281be0b52642),
    (Q3_K, 0x2d1023be36be6871),
    (Q4_K, 0xf371220747697ffa),
    (Q5_K, 0xa9230454bd61a61e),
    (Q6_K, 0xcfc4299fa7bb6c30),
    (IQ2_XXS, 0xc70e91d4c2ee9bcd),
    (IQ2_XS, 0x89d668c7c0df9585),
    (IQ3_XXS, 0xdc261d6e27c3e40f),
    (IQ1_S, 0x51979e52fc492bae),
    (IQ4_NL, 0xc1f9ad5bbb5eaf11),
    (IQ3_S, 0x093ca8f63627a531),
    (IQ2_S, 0x8551d479e20a16ef),
    (IQ4_XS, 0xdac388253c09e905),
    (IQ1_M, 0x8d88a4000d176290),
    (BF16, 0xf77a11c5566863e2),
    (TQ1_0, 0x6c4124c8e5a2e6e3),
    (TQ2_0, 0x5e43c644d7b2f0d1),
    (MXFP4, 0xadf326ca330aa0f7),
    (NVFP4, 0xf6825a4c4a8cc12b),
    (Q1_0, 0xdeb6fcc4e984c2a5),
    (Q2_0, 0xa734a36aaf117b63),
];

/// FNV-1a of the blocks that ggml's reference quantizers make of `bell(1, 1 << 16)`.
const GGML_BLOCKS: [(WeightType, u64); 8] = [
    (F16, 0x2579bf7abf185401),
    (Q4_0, 0x785cf838e702ead5),
    (Q4_1, 0xbd784d952cd5afdb),
    (Q5_0, 0x49b592f0d5741135),
    (Q5_1, 0x8843c9fe5c54338b),
    (Q8_0, 0x68ae16ba2cf94568),
    (BF16, 0x5c81efdc140b8b74),
    (Q2_0, 0xfab3d3b708e9bc52),
];

/// The relative error of ggml's reference quantizers on `bell(1, 1 << 16)`.
const GGML_ERRORS: [(WeightType, f64); 16] = [
    (F16, 2.088e-4),
    (Q4_0, 8.211e-2),
    (Q4_1, 7.590e-2),
    (Q5_0, 4.063e-2),
    (Q5_1, 3.674e-2),
    (Q8_0, 5.106e-3),
    (Q2_K, 2.869e-1),
    (Q3_K, 1.458e-1),
    (Q4_K, 6.888e-2),
    (Q5_K, 3.489e-2),
    (Q6_K, 1.697e-2),
    (IQ4_NL, 7.656e-2),
    (IQ4_XS, 7.437e-2),
    (BF16, 1.661e-3),
    (MXFP4, 1.154e-1),
    (Q2_0, 6.916e-1),
];

#[test]
fn every_type_dequantizes_as_ggml_does() {
    assert_eq!(GGML_VALUES.map(|(ty, _)| ty), WeightType::ALL);
    for (ty, expected) in GGML_VALUES {
        let values = expand(ty, &seeded(ty, 0.05, 1 << 18));
        assert_eq!(fnv1a(values.iter().flat_map(|value| value.to_le_bytes())), expected, "{ty}");
    }
}

#[test]
fn rounding_quantizers_give_ggmls_bytes() {
    for (ty, expected) in GGML_BLOCKS {
        assert_eq!(fnv1a(compress(ty, &bell(1, 1 << 16))), expected, "{ty}");
    }
}

#[test]
fn quantizers_are_as_accurate_as_ggmls() {
    for (ty, reference) in GGML_ERRORS {
        let error = relative_error(ty, &bell(1, 1 << 16));
        assert!(error < 1.02 * reference, "{ty}: {error} against {reference}");
    }
}

#[test]
fn q8_0_rounds_ties_away_from_zero() {
    let mut values = [0.0; 32];
    values[..5].copy_from_slice(&[127.0, 0.5, -0.5, 2.5, 0.5f32.next_down()]);
    assert_eq!(expand(Q8_0, &compress(Q8_0, &values))[..5], [127.0, 1.0, -1.0, 3.0, 0.0]);
}

#[test]
fn zeros_stay_zeros() {
    for &ty in WeightType::ALL.iter().filter(|ty| ty.can_quantize()) {
        assert_eq!(expand(ty, &compress(ty, &[0.0; 256])), [0.0; 256], "{ty}");
    }
}

#[test]
fn seeded_blocks_have_the_asked_statistics() {
    for (&ty, std) in WeightType::ALL.iter().flat_map(|ty| [0.004, 0.05, 30.0].map(|std| (ty, std))) {
        let values = expand(ty, &seeded(ty, std, 1 << 18));
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        assert!(mean.abs() < 0.03 * std, "{ty}: mean {mean} at {std}");
        let deviation = rms(values.into_iter()) as f32;
        assert!((deviation / std - 1.0).abs() < 0.05, "{ty}: deviation {deviation} in place of {std}");
    }
}

#[test]
fn seeded_blocks_hold_what_no_quantizer_writes() {
    assert!(seeded(Q8_0, 1.0, 4096).chunks(34).any(|block| block[2..].contains(&(-128i8 as u8))));
    let q2_0 = seeded(Q2_0, 1.0, 4096);
    assert!(q2_0.chunks(18).any(|block| block[1] >= 0x80 && block[2] & 3 == 3));
    assert!(q2_0.chunks(18).any(|block| block[1] < 0x80));
}

#[test]
fn forks_are_independent_of_use_and_of_each_other() {
    let root = Rng::new(3);
    assert_eq!(root.fork(1).next_u64(), root.fork(1).next_u64());
    assert_ne!(root.fork(1).next_u64(), root.fork(2).next_u64());
    assert_ne!(root.fork(1).fork(2).next_u64(), root.fork(2).fork(1).next_u64());
}

#[test]
fn names_parse_in_either_case() {
    assert_eq!("iq2_Xs".parse::<WeightType>().unwrap(), IQ2_XS);
    assert!("q7".parse::<WeightType>().unwrap_err().to_string().contains("q4_k"));
}

proptest! {
    #[test]
    fn the_error_is_bounded_at_any_scale(seed: u64, exponent in -7..8, offset in -0.5f32..0.5) {
        let values: Vec<_> = bell(seed, 1024).iter().map(|value| (value + offset) * 2f32.powi(exponent)).collect();
        prop_assert_eq!(relative_error(F32, &values), 0.0);
        for (ty, typical) in GGML_ERRORS {
            let error = relative_error(ty, &values);
            prop_assert!(error < 1.4 * typical, "{ty}: {error}");
        }
    }

    #[test]
    fn no_input_panics(bits in prop::collection::vec(any::<u32>(), 256)) {
        let values: Vec<_> = bits.iter().map(|&bits| f32::from_bits(bits)).collect();
        let bytes: Vec<_> = bits.iter().flat_map(|bits| bits.to_le_bytes()).collect();
        for &ty in WeightType::ALL {
            prop_assert_eq!(expand(ty, &bytes[..ty.row_bytes(256)]).len(), 256);
            if ty.can_quantize() {
                compress(ty, &values);
            }
        }
    }
}
