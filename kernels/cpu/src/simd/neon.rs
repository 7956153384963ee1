//! Vectors as four NEON registers.

use super::{Floats, Ints, Line, Simd, WIDTH, intrinsics, operators, shift};
use crate::isa::{Isa, Verified};
use std::arch::aarch64::*;
use std::mem::transmute;

/// With `DOT`, the dots of bytes take the dot-product extension.
#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

#[derive(Clone, Copy)]
pub struct F<const DOT: bool>([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub struct I<const DOT: bool>([uint32x4_t; 4]);

impl<const DOT: bool> Neon<DOT> {
    #[inline]
    pub(crate) fn new(isa: Verified) -> Self {
        assert!(isa.get() == Isa::NeonDot || (isa.get() == Isa::Neon && !DOT));
        Self(())
    }
}

/// An array of `$body` for each of a vector's registers, which `$at` counts.
macro_rules! each {
    (|$at:ident| $body:expr) => {
        each!(@registers $at, $body, 0 1 2 3)
    };
    (@registers $at:ident, $body:expr, $($register:literal)*) => {
        [$({
            let $at: usize = $register;
            $body
        }),*]
    };
}

operators! { intrinsics, [const DOT: bool] F<DOT>:
    Add::add(a, b: Self) { F(each!(|at| vaddq_f32(a.0[at], b.0[at]))) }
    Sub::sub(a, b: Self) { F(each!(|at| vsubq_f32(a.0[at], b.0[at]))) }
    Mul::mul(a, b: Self) { F(each!(|at| vmulq_f32(a.0[at], b.0[at]))) }
    Div::div(a, b: Self) { F(each!(|at| vdivq_f32(a.0[at], b.0[at]))) }
}

operators! { intrinsics, [const DOT: bool] I<DOT>:
    Add::add(a, b: Self) { I(each!(|at| vaddq_u32(a.0[at], b.0[at]))) }
    BitOr::bitor(a, b: Self) { I(each!(|at| vorrq_u32(a.0[at], b.0[at]))) }
    BitXor::bitxor(a, b: Self) { I(each!(|at| veorq_u32(a.0[at], b.0[at]))) }
    BitAnd::bitand(a, b: u32) { I(each!(|at| vandq_u32(a.0[at], vdupq_n_u32(b)))) }
    Mul::mul(a, b: u32) { I(each!(|at| vmulq_n_u32(a.0[at], b))) }
    Shl::shl(a, b: usize) { I(each!(|at| vshlq_u32(a.0[at], vdupq_n_s32(shift(b) as i32)))) }
    Shr::shr(a, b: usize) { I(each!(|at| vshlq_u32(a.0[at], vdupq_n_s32(-(shift(b) as i32))))) }
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type F = F<DOT>;
    type I = I<DOT>;
    const BLOCK: usize = 4;
    const NARROW_DOT: bool = false;
    const SIGNED_DOT: bool = true;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn dotprod<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        if const { DOT } { unsafe { dotprod(kernel) } } else { kernel() }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F<DOT> {
            F([vdupq_n_f32(value); 4])
        }

        fn splat_int(self, value: u32) -> I<DOT> {
            I([vdupq_n_u32(value); 4])
        }

        fn load(self, line: &Line) -> F<DOT> {
            F(each!(|at| vld1q_f32(line[4 * at..].as_ptr())))
        }

        fn load_halves(self, bytes: &[u8; 2 * WIDTH]) -> F<DOT> {
            let [low, high] = transmute::<[u8; 2 * WIDTH], [float16x8_t; 2]>(*bytes);
            F([
                vcvt_f32_f16(vget_low_f16(low)),
                vcvt_high_f32_f16(low),
                vcvt_f32_f16(vget_low_f16(high)),
                vcvt_high_f32_f16(high),
            ])
        }

        fn load_words(self, bytes: &[u8; 4 * WIDTH]) -> I<DOT> {
            I(each!(|at| vreinterpretq_u32_u8(vld1q_u8(bytes[16 * at..].as_ptr()))))
        }

        fn load_shorts(self, bytes: &[u8; 2 * WIDTH]) -> I<DOT> {
            I(each!(|at| vmovl_u16(vreinterpret_u16_u8(vld1_u8(bytes[8 * at..].as_ptr())))))
        }

        fn load_bytes(self, bytes: &[u8; WIDTH]) -> I<DOT> {
            let bytes = vld1q_u8(bytes.as_ptr());
            let (low, high) = (vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes));
            I([vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)])
        }

        fn load_signed_bytes(self, bytes: &[u8; WIDTH]) -> I<DOT> {
            let bytes = vld1q_s8(bytes.as_ptr().cast());
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            let words =
                [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)];
            I(each!(|at| vreinterpretq_u32_s32(words[at])))
        }

        fn transpose(self, lines: &[Line], stride: usize, out: &mut [Line; WIDTH]) {
            for first in (0..WIDTH).step_by(4) {
                let four = each!(|line| self.load(&lines[(first + line) * stride]));
                for (at, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    for (out, column) in out.iter_mut().zip(transpose(each!(|line| four[line].0[at]))) {
                        vst1q_f32(out[first..][..4].as_mut_ptr(), column);
                    }
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn transpose([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let (ac, bd) = (vzipq_f32(a, c), vzipq_f32(b, d));
    let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
    [low.0, low.1, high.0, high.1]
}

/// The sums of four registers, each as `(0 + 2) + (1 + 3)`.
#[inline]
#[target_feature(enable = "neon")]
fn sums_of_four(registers: [float32x4_t; 4]) -> float32x4_t {
    let [a, b, c, d] = each!(|at| vadd_f32(vget_low_f32(registers[at]), vget_high_f32(registers[at])));
    vpaddq_f32(vcombine_f32(a, b), vcombine_f32(c, d))
}

impl<const DOT: bool> Floats<Neon<DOT>> for F<DOT> {
    intrinsics! {
        fn mul_add(self, factor: F<DOT>, term: F<DOT>) -> F<DOT> {
            F(each!(|at| vfmaq_f32(term.0[at], self.0[at], factor.0[at])))
        }

        // Given a NaN, `fmax` takes it and `fmaxnm` avoids it, whichever operand it is. So these two compare and select.
        fn max(self, other: F<DOT>) -> F<DOT> {
            F(each!(|at| vbslq_f32(vcgtq_f32(self.0[at], other.0[at]), self.0[at], other.0[at])))
        }

        fn min(self, other: F<DOT>) -> F<DOT> {
            F(each!(|at| vbslq_f32(vcltq_f32(self.0[at], other.0[at]), self.0[at], other.0[at])))
        }

        fn unless_below(self, value: F<DOT>, limit: F<DOT>) -> F<DOT> {
            I(each!(|at| vbicq_u32(self.to_bits().0[at], vcltq_f32(value.0[at], limit.0[at])))).cast()
        }

        fn round(self) -> I<DOT> {
            I(each!(|at| vreinterpretq_u32_s32(vcvtnq_s32_f32(self.0[at]))))
        }

        fn to_bits(self) -> I<DOT> {
            I(each!(|at| vreinterpretq_u32_f32(self.0[at])))
        }

        fn store(self, line: &mut Line) {
            each!(|at| vst1q_f32(line[4 * at..].as_mut_ptr(), self.0[at]));
        }

        // In the order of AVX2, so that norms round as they do there.
        fn sum(self) -> f32 {
            let [a, b, c, d] = self.0;
            let four = vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }

        fn sums(vectors: [F<DOT>; 4]) -> [f32; 4] {
            let even = sums_of_four(each!(|at| vaddq_f32(vectors[at].0[0], vectors[at].0[2])));
            let odd = sums_of_four(each!(|at| vaddq_f32(vectors[at].0[1], vectors[at].0[3])));
            transmute::<float32x4_t, [f32; 4]>(vaddq_f32(even, odd))
        }

        fn largest(self) -> f32 {
            let [a, b, c, d] = self.0;
            vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a, b), vmaxnmq_f32(c, d)))
        }
    }
}

/// Adds to each lane of `sum` the dot of its bytes in `codes` and the bytes of `x`, all signed.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: uint32x4_t, codes: uint32x4_t, x: u32) -> uint32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers. Its intrinsic is unstable in Rust 1.95.
    unsafe {
        std::arch::asm!(
            "sdot {sum:v}.4s, {codes:v}.16b, {x:v}.4b[0]",
            sum = inout(vreg) sum,
            codes = in(vreg) codes,
            x = in(vreg) f32::from_bits(x),
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// [`sdot`] for a core that lacks it. The bytes of `x` are above −128, so two products fit 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn long_dot(sum: uint32x4_t, codes: uint32x4_t, x: uint32x4_t) -> uint32x4_t {
    let (codes, x) = (vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(x));
    let pairs = vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(x)), vmull_high_s8(codes, x));
    vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sum), pairs))
}

#[inline(always)]
fn pin(mut register: uint32x4_t) -> uint32x4_t {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0:v} */", inout(vreg) register, options(nomem, nostack, preserves_flags)) };
    register
}

impl<const DOT: bool> Ints<Neon<DOT>> for I<DOT> {
    /// NEON has no gather, so each lane is loaded alone.
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N]) -> I<DOT> {
        // SAFETY: both types are sixteen u32.
        let mut lanes = unsafe { transmute::<[uint32x4_t; 4], [u32; WIDTH]>(self.0) };
        for lane in &mut lanes {
            *lane = table[*lane as usize % N];
        }
        // SAFETY: as above.
        I(unsafe { transmute::<[u32; WIDTH], [uint32x4_t; 4]>(lanes) })
    }

    #[inline(always)]
    fn pin(self) -> I<DOT> {
        I(each!(|at| pin(self.0[at])))
    }

    intrinsics! {
        fn to_floats(self) -> F<DOT> {
            F(each!(|at| vcvtq_f32_s32(vreinterpretq_s32_u32(self.0[at]))))
        }

        fn cast(self) -> F<DOT> {
            F(each!(|at| vreinterpretq_f32_u32(self.0[at])))
        }

        fn cast_halves(self) -> F<DOT> {
            F(each!(|at| vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(self.0[at])))))
        }

        fn look_up(self, table: &[u8; 16]) -> I<DOT> {
            let table = vld1q_u8(table.as_ptr());
            I(each!(|at| vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(self.0[at])))))
        }

        fn store_bytes(self, bytes: &mut [u32; WIDTH / 4]) {
            let [a, b, c, d] = self.0;
            let (low, high) = (vmovn_high_u32(vmovn_u32(a), b), vmovn_high_u32(vmovn_u32(c), d));
            vst1q_u8(bytes.as_mut_ptr().cast(), vmovn_high_u16(vmovn_u16(low), high));
        }

        fn largest(self) -> u32 {
            let [a, b, c, d] = self.0;
            vmaxvq_u32(vmaxq_u32(vmaxq_u32(a, b), vmaxq_u32(c, d)))
        }

        fn dot(self, codes: I<DOT>, x: I<DOT>) -> I<DOT> {
            if const { DOT } {
                I(each!(|at| sdot(self.0[at], codes.0[at], vgetq_lane_u32::<0>(x.0[0]))))
            } else {
                // If the compiler sees that the halves of `x` are equal, it moves those of the codes to use just one.
                let x = pin(x.0[0]);
                I(each!(|at| long_dot(self.0[at], codes.0[at], x)))
            }
        }
    }
}
