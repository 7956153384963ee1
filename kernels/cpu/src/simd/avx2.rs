//! Vectors as pairs of AVX2 registers.

use super::{Floats, Ints, Line, Simd, WIDTH, intrinsics, operators, shift};
use crate::isa::{Isa, Verified};
use std::arch::x86_64::*;

/// With `VNNI`, the dots of bytes take AVX-VNNI.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub struct F<const VNNI: bool>(__m256, __m256);

#[derive(Clone, Copy)]
pub struct I<const VNNI: bool>(__m256i, __m256i);

impl<const VNNI: bool> Avx2<VNNI> {
    #[inline]
    pub(crate) fn new(isa: Verified) -> Self {
        assert!(isa.get() == Isa::AvxVnni || (isa.get() == Isa::Avx2 && !VNNI));
        Self(())
    }
}

/// Applies an intrinsic to both registers of each vector.
macro_rules! both {
    ($result:ident, $intrinsic:expr, $($vector:expr),+) => {
        $result($intrinsic($($vector.0),+), $intrinsic($($vector.1),+))
    };
}

operators! { intrinsics, [const VNNI: bool] F<VNNI>:
    Add::add(a, b: Self) { both!(F, _mm256_add_ps, a, b) }
    Sub::sub(a, b: Self) { both!(F, _mm256_sub_ps, a, b) }
    Mul::mul(a, b: Self) { both!(F, _mm256_mul_ps, a, b) }
    Div::div(a, b: Self) { both!(F, _mm256_div_ps, a, b) }
}

operators! { intrinsics, [const VNNI: bool] I<VNNI>:
    Add::add(a, b: Self) { both!(I, _mm256_add_epi32, a, b) }
    BitOr::bitor(a, b: Self) { both!(I, _mm256_or_si256, a, b) }
    BitXor::bitxor(a, b: Self) { both!(I, _mm256_xor_si256, a, b) }
    BitAnd::bitand(a, b: u32) { both!(I, _mm256_and_si256, a, Avx2::<VNNI>(()).splat_int(b)) }
    Mul::mul(a, b: u32) { both!(I, _mm256_mullo_epi32, a, Avx2::<VNNI>(()).splat_int(b)) }
    Shl::shl(a, b: usize) { both!(I, _mm256_sllv_epi32, a, Avx2::<VNNI>(()).splat_int(shift(b))) }
    Shr::shr(a, b: usize) { both!(I, _mm256_srlv_epi32, a, Avx2::<VNNI>(()).splat_int(shift(b))) }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F<VNNI>;
    type I = I<VNNI>;
    const BLOCK: usize = 4;
    const NARROW_DOT: bool = !VNNI;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { if const { VNNI } { vnni(kernel) } else { avx2(kernel) } }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F<VNNI> {
            F(_mm256_set1_ps(value), _mm256_set1_ps(value))
        }

        fn splat_int(self, value: u32) -> I<VNNI> {
            I(_mm256_set1_epi32(value as i32), _mm256_set1_epi32(value as i32))
        }

        fn load(self, line: &Line) -> F<VNNI> {
            both!(F, _mm256_loadu_ps, halves(line))
        }

        fn load_halves(self, bytes: &[u8; 2 * WIDTH]) -> F<VNNI> {
            both!(F, _mm256_cvtph_ps, both!(Pair, _mm_loadu_si128, halves(bytes)))
        }

        fn load_words(self, bytes: &[u8; 4 * WIDTH]) -> I<VNNI> {
            both!(I, _mm256_loadu_si256, halves(bytes))
        }

        fn load_shorts(self, bytes: &[u8; 2 * WIDTH]) -> I<VNNI> {
            both!(I, _mm256_cvtepu16_epi32, both!(Pair, _mm_loadu_si128, halves(bytes)))
        }

        fn load_bytes(self, bytes: &[u8; WIDTH]) -> I<VNNI> {
            both!(I, _mm256_cvtepu8_epi32, both!(Pair, _mm_loadl_epi64, halves(bytes)))
        }

        fn load_signed_bytes(self, bytes: &[u8; WIDTH]) -> I<VNNI> {
            both!(I, _mm256_cvtepi8_epi32, both!(Pair, _mm_loadl_epi64, halves(bytes)))
        }

        fn transpose(self, lines: &[Line], stride: usize, out: &mut [Line; WIDTH]) {
            transpose(lines, stride, out)
        }
    }
}

/// Takes four values of eight lines at a time. The loads pair the lines, so that no shuffle crosses a register's halves.
///
/// # Safety
/// The processor must have AVX.
#[inline(always)]
pub(super) unsafe fn transpose(lines: &[Line], stride: usize, out: &mut [Line; WIDTH]) {
    for first in [0, WIDTH / 2] {
        let eight: [_; 8] = std::array::from_fn(|line| &lines[(first + line) * stride]);
        for (four, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the instructions. Each load takes four values of a line, and each store
            // fills half of one.
            unsafe {
                let mut pairs = [_mm256_setzero_ps(); 4];
                for (line, pair) in pairs.iter_mut().enumerate() {
                    *pair = _mm256_loadu2_m128(eight[line + 4][4 * four..].as_ptr(), eight[line][4 * four..].as_ptr());
                }
                let [a, b, c, d] = pairs;
                let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                for ([even, odd], (ab, cd)) in out.as_chunks_mut().0.iter_mut().zip([low, high]) {
                    _mm256_storeu_ps(even[first..].as_mut_ptr(), _mm256_shuffle_ps::<0x44>(ab, cd));
                    _mm256_storeu_ps(odd[first..].as_mut_ptr(), _mm256_shuffle_ps::<0xee>(ab, cd));
                }
            }
        }
    }
}

struct Pair<T>(T, T);

/// The addresses of an array's two halves.
#[inline(always)]
fn halves<T, U, const N: usize>(array: &[T; N]) -> Pair<*const U> {
    Pair(array.as_ptr().cast(), array[N / 2..].as_ptr().cast())
}

impl<const VNNI: bool> Floats<Avx2<VNNI>> for F<VNNI> {
    intrinsics! {
        fn mul_add(self, factor: F<VNNI>, term: F<VNNI>) -> F<VNNI> {
            both!(F, _mm256_fmadd_ps, self, factor, term)
        }

        fn max(self, other: F<VNNI>) -> F<VNNI> {
            both!(F, _mm256_max_ps, self, other)
        }

        fn min(self, other: F<VNNI>) -> F<VNNI> {
            both!(F, _mm256_min_ps, self, other)
        }

        fn unless_below(self, value: F<VNNI>, limit: F<VNNI>) -> F<VNNI> {
            both!(F, _mm256_andnot_ps, both!(Pair, _mm256_cmp_ps::<_CMP_LT_OQ>, value, limit), self)
        }

        fn round(self) -> I<VNNI> {
            both!(I, _mm256_cvtps_epi32, self)
        }

        fn to_bits(self) -> I<VNNI> {
            both!(I, _mm256_castps_si256, self)
        }

        fn store(self, line: &mut Line) {
            _mm256_storeu_ps(line.as_mut_ptr(), self.0);
            _mm256_storeu_ps(line.as_mut_ptr().add(8), self.1);
        }

        fn sum(self) -> f32 {
            let eight = _mm256_add_ps(self.0, self.1);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn sums(vectors: [F<VNNI>; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            sums_of_eight([_mm256_add_ps(a.0, a.1), _mm256_add_ps(b.0, b.1), _mm256_add_ps(c.0, c.1), _mm256_add_ps(d.0, d.1)])
        }

        fn largest(self) -> f32 {
            let eight = _mm256_max_ps(self.0, self.1);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

/// The sums of four registers.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn sums_of_eight([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
    let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
    let sums = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all));
    // SAFETY: both types are four f32.
    unsafe { std::mem::transmute(sums) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut register: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) register, options(nomem, nostack, preserves_flags)) };
    register
}

impl<const VNNI: bool> Ints<Avx2<VNNI>> for I<VNNI> {
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N]) -> I<VNNI> {
        const { assert!(N.is_power_of_two()) };
        let (index, table) = (self & (N as u32 - 1), table.as_ptr().cast());
        // SAFETY: `self` proves that the processor has the instructions, and the mask keeps indices within the table.
        unsafe { I(_mm256_i32gather_epi32::<4>(table, index.0), _mm256_i32gather_epi32::<4>(table, index.1)) }
    }

    intrinsics! {
        fn to_floats(self) -> F<VNNI> {
            both!(F, _mm256_cvtepi32_ps, self)
        }

        fn cast(self) -> F<VNNI> {
            both!(F, _mm256_castsi256_ps, self)
        }

        fn cast_halves(self) -> F<VNNI> {
            let halves = _mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(self.0, self.1));
            F(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)))
        }

        fn look_up(self, table: &[u8; 16]) -> I<VNNI> {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            both!(I, _mm256_shuffle_epi8, Pair(table, table), self)
        }

        fn store_bytes(self, bytes: &mut [u32; WIDTH / 4]) {
            let shorts = _mm256_permute4x64_epi64::<0xd8>(_mm256_packs_epi32(self.0, self.1));
            let packed = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts));
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), packed);
        }

        fn largest(self) -> u32 {
            let eight = _mm256_max_epu32(self.0, self.1);
            let four = _mm_max_epu32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0x4e>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<0xb1>(two))) as u32
        }

        fn dot(self, codes: I<VNNI>, x: I<VNNI>) -> I<VNNI> {
            if const { VNNI } {
                both!(I, _mm256_dpbusd_avx_epi32, self, codes, x)
            } else {
                both!(I, _mm256_add_epi16, self, both!(Pair, _mm256_maddubs_epi16, codes, x))
            }
        }

        fn widen(self) -> I<VNNI> {
            if const { VNNI } { self } else { both!(I, _mm256_madd_epi16, self, Avx2::<VNNI>(()).splat_int(0x0001_0001)) }
        }

        fn pin(self) -> I<VNNI> {
            both!(I, pin, self)
        }

        fn move_signs(codes: I<VNNI>, x: I<VNNI>) -> (I<VNNI>, I<VNNI>) {
            (both!(I, _mm256_abs_epi8, codes), both!(I, _mm256_sign_epi8, x, codes))
        }
    }
}
