//! Vectors as AVX-512 registers.

use super::avx2::{sums_of_eight, transpose};
use super::{Floats, Ints, Line, Simd, WIDTH, intrinsics, operators, shift};
use crate::isa::{Isa, Verified};
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub struct Avx512(());

#[derive(Clone, Copy)]
pub struct F(__m512);

#[derive(Clone, Copy)]
pub struct I(__m512i);

impl Avx512 {
    #[inline]
    pub(crate) fn new(isa: Verified) -> Self {
        assert!(isa.get() == Isa::Avx512);
        Self(())
    }
}

operators! { intrinsics, [] F:
    Add::add(a, b: F) { F(_mm512_add_ps(a.0, b.0)) }
    Sub::sub(a, b: F) { F(_mm512_sub_ps(a.0, b.0)) }
    Mul::mul(a, b: F) { F(_mm512_mul_ps(a.0, b.0)) }
    Div::div(a, b: F) { F(_mm512_div_ps(a.0, b.0)) }
}

operators! { intrinsics, [] I:
    Add::add(a, b: I) { I(_mm512_add_epi32(a.0, b.0)) }
    BitOr::bitor(a, b: I) { I(_mm512_or_si512(a.0, b.0)) }
    BitXor::bitxor(a, b: I) { I(_mm512_xor_si512(a.0, b.0)) }
    BitAnd::bitand(a, b: u32) { I(_mm512_and_si512(a.0, _mm512_set1_epi32(b as i32))) }
    Mul::mul(a, b: u32) { I(_mm512_mullo_epi32(a.0, _mm512_set1_epi32(b as i32))) }
    Shl::shl(a, b: usize) { I(_mm512_sllv_epi32(a.0, _mm512_set1_epi32(shift(b) as i32))) }
    Shr::shr(a, b: usize) { I(_mm512_srlv_epi32(a.0, _mm512_set1_epi32(shift(b) as i32))) }
}

impl Simd for Avx512 {
    type F = F;
    type I = I;
    const BLOCK: usize = 8;
    const NARROW_DOT: bool = false;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { avx512(kernel) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F {
            F(_mm512_set1_ps(value))
        }

        fn splat_int(self, value: u32) -> I {
            I(_mm512_set1_epi32(value as i32))
        }

        fn load(self, line: &Line) -> F {
            F(_mm512_loadu_ps(line.as_ptr()))
        }

        fn load_halves(self, bytes: &[u8; 2 * WIDTH]) -> F {
            F(_mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast())))
        }

        fn load_words(self, bytes: &[u8; 4 * WIDTH]) -> I {
            I(_mm512_loadu_si512(bytes.as_ptr().cast()))
        }

        fn load_shorts(self, bytes: &[u8; 2 * WIDTH]) -> I {
            I(_mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast())))
        }

        fn load_bytes(self, bytes: &[u8; WIDTH]) -> I {
            I(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())))
        }

        fn load_signed_bytes(self, bytes: &[u8; WIDTH]) -> I {
            I(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())))
        }

        fn transpose(self, lines: &[Line], stride: usize, out: &mut [Line; WIDTH]) {
            transpose(lines, stride, out)
        }
    }
}

impl F {
    intrinsics! {
        fn fold(self) -> __m256 {
            _mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0))
        }
    }
}

impl Floats<Avx512> for F {
    intrinsics! {
        fn mul_add(self, factor: F, term: F) -> F {
            F(_mm512_fmadd_ps(self.0, factor.0, term.0))
        }

        fn max(self, other: F) -> F {
            F(_mm512_max_ps(self.0, other.0))
        }

        fn min(self, other: F) -> F {
            F(_mm512_min_ps(self.0, other.0))
        }

        fn unless_below(self, value: F, limit: F) -> F {
            F(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(value.0, limit.0), self.0))
        }

        fn round(self) -> I {
            I(_mm512_cvtps_epi32(self.0))
        }

        fn to_bits(self) -> I {
            I(_mm512_castps_si512(self.0))
        }

        fn store(self, line: &mut Line) {
            _mm512_storeu_ps(line.as_mut_ptr(), self.0);
        }

        fn sum(self) -> f32 {
            _mm512_reduce_add_ps(self.0)
        }

        fn sums(vectors: [F; 4]) -> [f32; 4] {
            sums_of_eight([vectors[0].fold(), vectors[1].fold(), vectors[2].fold(), vectors[3].fold()])
        }

        fn largest(self) -> f32 {
            _mm512_reduce_max_ps(self.0)
        }
    }
}

impl Ints<Avx512> for I {
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N]) -> I {
        const { assert!(N.is_power_of_two()) };
        // SAFETY: `self` proves that the processor has the instructions, and the mask keeps indices within the table.
        unsafe { I(_mm512_i32gather_epi32::<4>((self & (N as u32 - 1)).0, table.as_ptr().cast())) }
    }

    intrinsics! {
        fn to_floats(self) -> F {
            F(_mm512_cvtepi32_ps(self.0))
        }

        fn cast(self) -> F {
            F(_mm512_castsi512_ps(self.0))
        }

        fn cast_halves(self) -> F {
            F(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0)))
        }

        fn look_up(self, table: &[u8; 16]) -> I {
            I(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }

        fn store_bytes(self, bytes: &mut [u32; WIDTH / 4]) {
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), _mm512_cvtsepi32_epi8(self.0));
        }

        fn largest(self) -> u32 {
            _mm512_reduce_max_epu32(self.0)
        }

        fn dot(self, codes: I, x: I) -> I {
            I(_mm512_dpbusd_epi32(self.0, codes.0, x.0))
        }
    }
}
