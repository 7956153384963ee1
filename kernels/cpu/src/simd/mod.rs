//! Vectors of sixteen lanes, over which every kernel is written once.
//!
//! A kernel is an `#[inline(always)]` function, generic over [`Simd`], and [`with_simd`] compiles it for each
//! instruction set. A closure or an iterator adapter that handles vectors may be left out of line, where the
//! instructions are not enabled and each becomes a call; kernels use plain loops instead.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

/// Lanes in a vector.
pub const WIDTH: usize = strata_ops::tile::ROWS;

/// A vector of floats in memory.
pub type Line = [f32; WIDTH];

/// An instruction set. A value of this type, or of its vectors, proves that the processor has it.
pub trait Simd: Copy {
    /// Sixteen f32.
    type F: Floats<Self>;
    /// Sixteen 32-bit integers, or sixteen times four bytes.
    type I: Ints<Self>;
    /// How many vectors a kernel should accumulate in at once: 1, 4 or 8.
    const BLOCK: usize;
    /// Whether [`Ints::dot`] sums in 16 bits, two sums to a lane.
    const NARROW_DOT: bool;
    /// Whether [`Ints::dot`] takes its codes as signed bytes.
    const SIGNED_DOT: bool = false;

    /// Calls `kernel`, which must be `#[inline(always)]`, with the instructions enabled.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn splat_int(self, value: u32) -> Self::I;
    fn load(self, line: &Line) -> Self::F;
    /// Little-endian f16.
    fn load_halves(self, bytes: &[u8; 2 * WIDTH]) -> Self::F;
    /// Little-endian u32.
    fn load_words(self, bytes: &[u8; 4 * WIDTH]) -> Self::I;
    /// Little-endian u16.
    fn load_shorts(self, bytes: &[u8; 2 * WIDTH]) -> Self::I;
    fn load_bytes(self, bytes: &[u8; WIDTH]) -> Self::I;
    fn load_signed_bytes(self, bytes: &[u8; WIDTH]) -> Self::I;
    /// `out[i][j] = lines[j · stride][i]`.
    fn transpose(self, lines: &[Line], stride: usize, out: &mut [Line; WIDTH]);
}

/// Arithmetic on floats. All but the sums across lanes give the same bits in every instruction set.
pub trait Floats<S: Simd>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self · factor + term`, rounded once.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// Zero in the lanes where `value < limit`.
    fn unless_below(self, value: Self, limit: Self) -> Self;
    /// The nearest integers, ties to even.
    fn round(self) -> S::I;
    fn to_bits(self) -> S::I;
    fn store(self, line: &mut Line);
    fn sum(self) -> f32;
    /// The sums of four vectors, each added in [`SUM_ORDER`].
    fn sums(vectors: [Self; 4]) -> [f32; 4];
    fn largest(self) -> f32;
}

/// The lanes in the order in which [`Floats::sums`] adds them: neighbours in this list first, then neighbouring sums.
pub const SUM_ORDER: [usize; WIDTH] = [0, 8, 2, 10, 1, 9, 3, 11, 4, 12, 6, 14, 5, 13, 7, 15];

/// Arithmetic on integers. It wraps, and `>>` shifts in zeros.
pub trait Ints<S: Simd>:
    Copy
    + Add<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + BitAnd<u32, Output = Self>
    + Mul<u32, Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    /// Converts from i32.
    fn to_floats(self) -> S::F;
    /// Takes the bits as f32.
    fn cast(self) -> S::F;
    /// Takes each lane, which is below 2^16, as an f16.
    fn cast_halves(self) -> S::F;
    /// Replaces each byte, which is below 16, with its entry.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Replaces each lane with its entry, modulo `N`, which is a power of two.
    fn gather<const N: usize>(self, table: &[u32; N]) -> Self;
    /// Stores lanes that fit an i8, four to a word.
    fn store_bytes(self, bytes: &mut [u32; WIDTH / 4]);
    /// The largest lane, as u32.
    fn largest(self) -> u32;
    /// Adds the products of each lane's four bytes in `codes`, which are unsigned unless [`Simd::SIGNED_DOT`], and four
    /// signed bytes in `x`. Those are above −128, and the same in all lanes but for [moved signs](Self::move_signs).
    fn dot(self, codes: Self, x: Self) -> Self;

    /// Turns what [`dot`](Self::dot) has summed into one i32 a lane.
    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    /// The same value, but computed by this point. Left alone, the compiler regroups a kernel's interleaved sums into
    /// one after another, and spills all that they share.
    #[inline(always)]
    fn pin(self) -> Self {
        self
    }

    /// Moves the signs of the bytes of `codes` to those of `x`, which are above −128, so that [`dot`](Self::dot) can
    /// take them. Only a [narrow](Simd::NARROW_DOT) dot needs it.
    fn move_signs(_codes: Self, _x: Self) -> (Self, Self) {
        unreachable!("a wide dot takes codes with their signs or with an offset")
    }
}

/// The same pointer, of which the compiler then knows nothing. It would give the arrays of a loop one index, and an Intel
/// core splits an instruction that has an index in two.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
pub fn opaque<T>(mut pointer: *const T) -> *const T {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, readonly, nostack, preserves_flags));
    }
    pointer
}

/// Evaluates `$body` with `$s` bound to the [`Simd`] of a [`Verified`](crate::isa::Verified) instruction set.
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $body:expr) => {{
        let isa = $isa;
        $crate::simd::select_simd!(isa, |$s| $crate::simd::Simd::enable(
            $s,
            #[inline(always)]
            || $body
        ))
    }};
}

/// As [`with_simd`], for a body that calls [`Simd::enable`] itself.
macro_rules! select_simd {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.get() {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => {
                let $s = $crate::simd::Avx512::new($isa);
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 | $crate::Isa::AvxVnni => {
                let $s = $crate::simd::Avx2::<false>::new($isa);
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon | $crate::Isa::NeonDot => {
                let $s = $crate::simd::Neon::<false>::new($isa);
                $body
            }
            _ => {
                let $s = $crate::simd::Portable;
                $body
            }
        }
    };
}

/// Defines methods that are one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: a receiver or argument proves that the processor has the instructions. Loads and stores are
            // unaligned, and stay within the arrays that they are given.
            unsafe { $body }
        }
    )*};
}

/// The count of a shift. It is below 32, and knowing so spares the compiler a test in every shift.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn shift(count: usize) -> u32 {
    count as u32 % u32::BITS
}

/// Implements binary operators, given a macro that wraps their methods and the vector's generic parameters.
macro_rules! operators {
    ($wrap:ident, $generics:tt $vector:ty: $($trait:ident::$method:ident $operands:tt $body:block)*) => {$(
        operators! { @one $wrap, $generics $vector: $trait::$method $operands $body }
    )*};
    (@one $wrap:ident, [$($generics:tt)*] $vector:ty: $trait:ident::$method:ident($a:ident, $b:ident: $right:ty) $body:block) => {
        impl<$($generics)*> std::ops::$trait<$right> for $vector {
            type Output = Self;

            $wrap! {
                fn $method(self, $b: $right) -> Self {
                    let $a = self;
                    $body
                }
            }
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
use operators;
pub(crate) use {select_simd, with_simd};
