//! Writing and reading the cells of a page, in every [`Encoding`].

use crate::memory::Parts;
use crate::prefetch::{CACHE_LINE, prefetch};
use crate::simd::{Floats, Ints, Line, Simd, WIDTH};
use half::f16;
use half::slice::HalfFloatSliceExt;
use std::ops::Range;
use strata_ops::CacheSpec;
use strata_ops::kv::{Encoding, PAGE_CELLS};

/// The widest head.
pub const MAX_WIDTH: usize = 512;

/// Cells that are expanded together. Their scales fill whole vectors.
pub const STRIP: usize = WIDTH;

/// Values that are rotated together.
const VALUE_ROTATION: usize = 64;

/// The keys or the values of one cache.
#[derive(Clone, Copy)]
pub struct Plane {
    pub encoding: Encoding,
    pub width: usize,
    /// Where its first head starts in a page.
    pub offset: usize,
    /// The cells in a page.
    cells: usize,
    /// Values that are rotated together, if the encoding rotates.
    rotation: usize,
}

impl Plane {
    pub fn keys(spec: &CacheSpec, encoding: Encoding, offset: usize) -> Self {
        Self { encoding, width: spec.width, offset, cells: spec.page_cells(), rotation: spec.width }
    }

    pub fn values(spec: &CacheSpec, encoding: Encoding, offset: usize) -> Self {
        Self { rotation: VALUE_ROTATION, ..Self::keys(spec, encoding, offset) }
    }

    #[inline(always)]
    pub fn head_bytes(self) -> usize {
        self.encoding.head_bytes(self.width, self.cells)
    }

    /// The codes and scales of one head.
    #[inline(always)]
    pub fn head(self, page: &[u8], head: usize) -> &[u8] {
        &page[self.offset + head * self.head_bytes()..][..self.head_bytes()]
    }

    /// Where a head has the codes of some cells, and where their scales.
    #[inline(always)]
    pub fn parts(self, cells: Range<usize>) -> [Range<usize>; 2] {
        let (code_bytes, scale_bytes) = (self.encoding.code_bytes(self.width), 2 * self.encoding.scales(self.width));
        let part = |start: usize, size: usize| start + cells.start * size..start + cells.end * size;
        [part(0, code_bytes), part(self.cells * code_bytes, scale_bytes)]
    }

    /// Turns a head into what is encoded. It is its own inverse.
    #[inline(always)]
    pub fn rotate(self, head: &mut [f32]) {
        if self.encoding == Encoding::Q4_0 {
            for values in head.chunks_exact_mut(self.rotation) {
                hadamard(values);
            }
        }
    }

    /// Fits a query to these keys. For Q8_0 it is rounded as they are, which is what ggml's integer product computes.
    #[inline(always)]
    pub fn match_query(self, query: &mut [f32]) {
        self.rotate(query);
        if self.encoding == Encoding::Q8_0 {
            for group in query.as_chunks_mut::<32>().0 {
                let scale = round_to_int8(group).to_f32();
                group.iter_mut().for_each(|code| *code *= scale);
            }
        }
    }

    /// Encodes one head of a cell, using up `values`.
    ///
    /// # Safety
    /// No other thread may use this cell.
    #[inline(always)]
    pub unsafe fn store(self, page: &Parts<u8>, head: usize, cell: usize, values: &mut [f32]) {
        let start = self.offset + head * self.head_bytes();
        // SAFETY: both parts belong to the caller's cell.
        let [codes, scales] =
            self.parts(cell..cell + 1).map(|part| unsafe { page.take(start + part.start, part.len()) });
        let scales = scales.as_chunks_mut().0;
        match self.encoding {
            Encoding::F32 => codes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, x)| *to = x.to_le_bytes()),
            Encoding::F16 => {
                let halves = &mut [f16::ZERO; MAX_WIDTH][..values.len()];
                halves.convert_from_f32_slice(values);
                codes.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(to, half)| *to = half.to_le_bytes());
            }
            Encoding::Q8_0 | Encoding::Int8 => {
                for (group, scale) in values.chunks_exact_mut(self.width / scales.len()).zip(scales) {
                    *scale = round_to_int8(group).to_le_bytes();
                }
                codes.iter_mut().zip(values).for_each(|(code, value)| *code = *value as i8 as u8);
            }
            Encoding::Q4_0 => {
                for ((group, codes), scale) in values.as_chunks().0.iter().zip(codes.as_chunks_mut().0).zip(scales) {
                    *scale = encode_nibbles(group, codes).to_le_bytes();
                }
            }
        }
    }

    /// Expands one strip of a tile to rows of `stride` lines, and prefetches that strip of the tile read `next`.
    /// Cells that were never written give anything.
    #[inline(always)]
    pub fn expand<S: Simd>(self, s: S, head: &[u8], strip: usize, out: &mut [Line], stride: usize, next: &[u8]) {
        let (code_bytes, scales_in_cell) = (self.encoding.code_bytes(self.width), self.encoding.scales(self.width));
        let mut scales = [[0.0; WIDTH]; MAX_WIDTH / 32];
        let stored = &head[PAGE_CELLS * code_bytes..].as_chunks().0[strip * scales_in_cell..][..scales_in_cell];
        for (halves, scales) in stored.iter().zip(&mut scales) {
            s.load_halves(halves).store(scales);
        }
        let share = next.len().div_ceil(PAGE_CELLS);
        for cell in 0..STRIP {
            prefetch(next.as_ptr().wrapping_add((strip * STRIP + cell) * share), share.div_ceil(CACHE_LINE));
            let codes = &head[(strip * STRIP + cell) * code_bytes..][..code_bytes];
            let scales = &scales.as_flattened()[cell * scales_in_cell..];
            self.expand_cell(s, codes, scales, &mut out[cell * stride..][..self.width / WIDTH]);
        }
    }

    #[inline(always)]
    pub fn expand_cell<S: Simd>(self, s: S, codes: &[u8], scales: &[f32], out: &mut [Line]) {
        match self.encoding {
            Encoding::F32 => {
                for (bytes, out) in codes.as_chunks().0.iter().zip(out) {
                    s.load_words(bytes).cast().store(out);
                }
            }
            Encoding::F16 => {
                for (bytes, out) in codes.as_chunks().0.iter().zip(out) {
                    s.load_halves(bytes).store(out);
                }
            }
            Encoding::Q8_0 => expand_int8::<S, 2>(s, codes, scales, out),
            Encoding::Int8 => expand_int8::<S, 4>(s, codes, scales, out),
            Encoding::Q4_0 => {
                for ((bytes, &scale), [low, high]) in codes.as_chunks().0.iter().zip(scales).zip(out.as_chunks_mut().0)
                {
                    let (bytes, zero, scale) = (s.load_bytes(bytes), s.splat(-8.0 * scale), s.splat(scale));
                    (bytes & 15).to_floats().mul_add(scale, zero).store(low);
                    (bytes >> 4).to_floats().mul_add(scale, zero).store(high);
                }
            }
        }
    }
}

#[inline(always)]
fn expand_int8<S: Simd, const LINES: usize>(s: S, codes: &[u8], scales: &[f32], out: &mut [Line]) {
    let groups = codes.as_chunks().0.as_chunks::<LINES>().0.iter().zip(out.as_chunks_mut::<LINES>().0);
    for ((codes, out), &scale) in groups.zip(scales) {
        for line in 0..LINES {
            (s.load_signed_bytes(&codes[line]).to_floats() * s.splat(scale)).store(&mut out[line]);
        }
    }
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Replaces a group with its codes, and gives its scale.
#[inline(always)]
fn round_to_int8(group: &mut [f32]) -> f16 {
    // Magnitudes order as their bits do, with NaN on top.
    let scale = f32::from_bits(group.iter().fold(0, |largest, value| value.abs().to_bits().max(largest))) / 127.0;
    let inverse = inverse(scale);
    group.iter_mut().for_each(|value| *value = (*value * inverse).round());
    f16::from_f32(scale)
}

#[inline(always)]
fn encode_nibbles(group: &[f32; 32], codes: &mut [u8; 16]) -> f16 {
    let magnitude = |value: f32| value.abs().to_bits();
    let scale =
        group.iter().fold(0.0, |best, &value| if magnitude(value) > magnitude(best) { value } else { best }) / -8.0;
    let inverse = inverse(scale);
    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    *codes = std::array::from_fn(|index| code(group[index]) | code(group[index + 16]) << 4);
    f16::from_f32(scale)
}

/// Multiplies by the orthonormal Hadamard matrix of the slice's length, a power of two of at least sixteen.
#[inline(always)]
fn hadamard(values: &mut [f32]) {
    #[inline(always)]
    fn butterflies(values: &mut [f32], distance: usize) {
        for run in values.chunks_exact_mut(2 * distance) {
            let (first, second) = run.split_at_mut(distance);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = (values.len() as f32).sqrt().recip();
    // Constant distances let the compiler keep a line in registers.
    for line in values.as_chunks_mut::<WIDTH>().0 {
        butterflies(line, 1);
        butterflies(line, 2);
        butterflies(line, 4);
        butterflies(line, 8);
    }
    (WIDTH.ilog2()..values.len().ilog2()).for_each(|level| butterflies(values, 1 << level));
    values.iter_mut().for_each(|value| *value *= factor);
}
