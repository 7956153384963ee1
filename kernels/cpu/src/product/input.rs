//! Activations, as products read them.

use crate::math::lines;
use crate::memory::Plain;
use crate::simd::{Floats, Ints, Simd};
use std::ops::Range;
use strata_ops::exact::GROUP;

/// An integer below 2²² that is added to the bits of this float gives those of their sum, with no conversion.
pub(super) const WHOLE: f32 = (3 << 22) as f32;

fn signed_start(sum: f32) -> u32 {
    (WHOLE - 128.0 * sum).to_bits()
}

/// A group of activations as int8, with the sums that offsets and biases of weights multiply.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Group {
    /// Four to a word, the first in the lowest byte.
    pub(super) codes: [u32; GROUP / 4],
    pub(super) scale: f32,
    pub(super) sum: f32,
    pub(super) scaled_sum: f32,
    pub(super) half_sums: [f32; 2],
    /// Where a dot starts whose codes are 128 too high: [`WHOLE`] less what that adds.
    pub(super) signed_start: u32,
}

impl Group {
    pub(super) fn new(scale: f32, codes: &[i8; GROUP]) -> Self {
        let half_sums = [0, GROUP / 2].map(|first| codes[first..][..GROUP / 2].iter().copied().map(f32::from).sum());
        let sum: f32 = half_sums.iter().sum();
        let codes = std::array::from_fn(|word| u32::from_le_bytes(codes.as_chunks().0[word].map(i8::cast_unsigned)));
        Self { codes, scale, sum, scaled_sum: scale * sum, half_sums, signed_start: signed_start(sum) }
    }
}

// SAFETY: its fields are numbers, and their sizes are multiples of its alignment.
unsafe impl Plain for Group {}

/// [`strata_ops::exact::quantize`] over whole groups, except that a NaN makes the scale NaN and is not lost.
#[inline(always)]
pub fn quantize<S: Simd>(s: S, values: &[f32], groups: &mut [Group]) {
    for ([low, high], group) in lines(values).as_chunks().0.iter().zip(groups) {
        let values = [s.load(low), s.load(high)];
        // Magnitudes order as their bits do, with NaN on top.
        let magnitudes = [values[0].to_bits() & (u32::MAX >> 1), values[1].to_bits() & (u32::MAX >> 1)];
        let largest = f32::from_bits(magnitudes[0].largest().max(magnitudes[1].largest()));
        let inverse = s.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
        for (half, bytes) in group.codes.as_chunks_mut().0.iter_mut().enumerate() {
            let codes = (values[half] * inverse).round();
            codes.store_bytes(bytes);
            group.half_sums[half] = codes.to_floats().sum();
        }
        group.scale = largest / 127.0;
        group.sum = group.half_sums[0] + group.half_sums[1];
        group.scaled_sum = group.scale * group.sum;
        group.signed_start = signed_start(group.sum);
    }
}

/// Rows of activations. Float weights read the values and quantized weights the groups; the other may be empty.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [f32],
    pub groups: &'a [Group],
    pub width: usize,
}

impl<'a> Input<'a> {
    #[inline(always)]
    pub(super) fn values(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.width..][..self.width]
    }

    #[inline(always)]
    pub(super) fn groups(&self, row: usize) -> &'a [Group] {
        let len = self.width / GROUP;
        &self.groups[row * len..][..len]
    }
}

/// Which rows of an input a product takes.
#[derive(Clone)]
pub enum Rows<'a> {
    Consecutive(Range<usize>),
    /// The first of each pair.
    Listed(&'a [(usize, usize)]),
}

impl Rows<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Consecutive(range) => range.len(),
            Self::Listed(pairs) => pairs.len(),
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> usize {
        match self {
            Self::Consecutive(range) => range.start + index,
            Self::Listed(pairs) => pairs[index].0,
        }
    }
}
