//! Vectors as arrays, which the compiler maps to whatever the target has.

use super::{Floats, Ints, Line, Simd, WIDTH, operators};
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct F(Line);

#[derive(Clone, Copy)]
pub struct I([u32; WIDTH]);

macro_rules! inline {
    ($method:item) => {
        #[inline]
        $method
    };
}

operators! { inline, [] F:
    Add::add(a, b: F) { F(from_fn(|i| a.0[i] + b.0[i])) }
    Sub::sub(a, b: F) { F(from_fn(|i| a.0[i] - b.0[i])) }
    Mul::mul(a, b: F) { F(from_fn(|i| a.0[i] * b.0[i])) }
    Div::div(a, b: F) { F(from_fn(|i| a.0[i] / b.0[i])) }
}

operators! { inline, [] I:
    Add::add(a, b: I) { I(from_fn(|i| a.0[i].wrapping_add(b.0[i]))) }
    BitOr::bitor(a, b: I) { I(from_fn(|i| a.0[i] | b.0[i])) }
    BitXor::bitxor(a, b: I) { I(from_fn(|i| a.0[i] ^ b.0[i])) }
    BitAnd::bitand(a, b: u32) { I(from_fn(|i| a.0[i] & b)) }
    Mul::mul(a, b: u32) { I(from_fn(|i| a.0[i].wrapping_mul(b))) }
    Shl::shl(a, b: usize) { I(from_fn(|i| a.0[i] << b)) }
    Shr::shr(a, b: usize) { I(from_fn(|i| a.0[i] >> b)) }
}

impl Simd for Portable {
    type F = F;
    type I = I;
    const BLOCK: usize = 1;
    const NARROW_DOT: bool = false;

    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat(self, value: f32) -> F {
        F([value; WIDTH])
    }

    #[inline]
    fn splat_int(self, value: u32) -> I {
        I([value; WIDTH])
    }

    #[inline]
    fn load(self, line: &Line) -> F {
        F(*line)
    }

    fn load_halves(self, bytes: &[u8; 2 * WIDTH]) -> F {
        self.load_shorts(bytes).cast_halves()
    }

    #[inline]
    fn load_words(self, bytes: &[u8; 4 * WIDTH]) -> I {
        I(from_fn(|i| u32::from_le_bytes(bytes.as_chunks().0[i])))
    }

    fn load_shorts(self, bytes: &[u8; 2 * WIDTH]) -> I {
        I(from_fn(|i| u16::from_le_bytes(bytes.as_chunks().0[i]).into()))
    }

    fn transpose(self, lines: &[Line], stride: usize, out: &mut [Line; WIDTH]) {
        *out = from_fn(|i| from_fn(|j| lines[j * stride][i]));
    }

    fn load_bytes(self, bytes: &[u8; WIDTH]) -> I {
        I(bytes.map(u32::from))
    }

    fn load_signed_bytes(self, bytes: &[u8; WIDTH]) -> I {
        I(bytes.map(|byte| byte as i8 as u32))
    }
}

impl Floats<Portable> for F {
    // On x86-64 this and `round` are sixteen calls each, which gain nothing from inlining but build time.
    #[cfg_attr(target_arch = "x86_64", inline(never))]
    fn mul_add(self, factor: F, term: F) -> F {
        F(from_fn(|i| self.0[i].mul_add(factor.0[i], term.0[i])))
    }

    fn max(self, other: F) -> F {
        F(from_fn(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] }))
    }

    fn min(self, other: F) -> F {
        F(from_fn(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }))
    }

    fn unless_below(self, value: F, limit: F) -> F {
        F(from_fn(|i| if value.0[i] < limit.0[i] { 0.0 } else { self.0[i] }))
    }

    #[cfg_attr(target_arch = "x86_64", inline(never))]
    fn round(self) -> I {
        I(self.0.map(|value| value.round_ties_even() as i32 as u32))
    }

    fn to_bits(self) -> I {
        I(self.0.map(f32::to_bits))
    }

    #[inline]
    fn store(self, line: &mut Line) {
        *line = self.0;
    }

    fn sum(self) -> f32 {
        self.0.into_iter().sum()
    }

    fn sums(vectors: [F; 4]) -> [f32; 4] {
        vectors.map(|vector| {
            let mut sums = super::SUM_ORDER.map(|lane| vector.0[lane]);
            for len in [8, 4, 2, 1] {
                (0..len).for_each(|at| sums[at] = sums[2 * at] + sums[2 * at + 1]);
            }
            sums[0]
        })
    }

    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

impl Ints<Portable> for I {
    fn to_floats(self) -> F {
        F(self.0.map(|lane| lane as i32 as f32))
    }

    fn cast(self) -> F {
        F(self.0.map(f32::from_bits))
    }

    #[inline(never)]
    fn cast_halves(self) -> F {
        F(self.0.map(|lane| f16::from_bits(lane as u16).to_f32()))
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16]) -> I {
        I(self.0.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(|byte| table[usize::from(byte & 15)]))))
    }

    #[inline(never)]
    fn gather<const N: usize>(self, table: &[u32; N]) -> I {
        I(self.0.map(|lane| table[lane as usize % N]))
    }

    fn store_bytes(self, bytes: &mut [u32; WIDTH / 4]) {
        *bytes = from_fn(|word| u32::from_le_bytes(from_fn(|byte| self.0[4 * word + byte] as u8)));
    }

    fn largest(self) -> u32 {
        self.0.into_iter().fold(0, u32::max)
    }

    #[inline(never)]
    fn dot(self, codes: I, x: I) -> I {
        let product =
            |i: usize, shift: u32| i32::from((codes.0[i] >> shift) as u8) * i32::from((x.0[i] >> shift) as i8);
        I(from_fn(|i| self.0[i].wrapping_add_signed(product(i, 0) + product(i, 8) + product(i, 16) + product(i, 24))))
    }
}
