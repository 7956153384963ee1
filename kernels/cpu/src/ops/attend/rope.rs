//! Rotary positions.

use super::MAX_WIDTH;
use crate::math::{Rms, rms_norm};
use crate::memory::Plain;
use crate::ops::Pass;
use crate::simd::Simd;
use std::cell::Ref;
use strata_ops::{Pairing, Rope};

/// A chunk's rows of the stream that a rope reads, if it reads one, and the column of each pair.
#[derive(Clone, Copy)]
pub struct Positions<'a, Values>(Option<(Values, usize, &'a [usize])>);

impl<'a> Pass<'a> {
    pub(super) fn positions(&self, rope: &'a Rope) -> Positions<'a, Ref<'a, [f32]>> {
        Positions(
            rope.positions.as_ref().map(|fed| (self.read(fed.stream), self.buffers.width(fed.stream), &*fed.columns)),
        )
    }
}

impl<'a> Positions<'a, Ref<'a, [f32]>> {
    /// The same, in a form that threads can share.
    pub fn rows(&self) -> Positions<'a, &[f32]> {
        Positions(self.0.as_ref().map(|(values, width, columns)| (&**values, *width, *columns)))
    }
}

impl Positions<'_, &[f32]> {
    /// The position of each pair in a row of the chunk, which without a stream is `cell`.
    pub fn of(self, row: usize, cell: usize) -> impl Fn(usize) -> f64 {
        move |pair| self.0.map_or(cell as f64, |(values, width, columns)| values[row * width + columns[pair]].into())
    }
}

/// The rotary angles of one position.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Turn {
    sines: [f32; MAX_WIDTH / 2],
    cosines: [f32; MAX_WIDTH / 2],
}

// SAFETY: its fields are numbers of one size.
unsafe impl Plain for Turn {}

impl Turn {
    /// Angles are taken in f64: in f32, one at position 262,144 would be off by a hundredth of a radian.
    pub fn new(rope: &Rope, position: impl Fn(usize) -> f64) -> Self {
        let (mut sines, mut cosines) = ([0.0; _], [0.0; _]);
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let (sine, cosine) = (position(pair) * frequency).sin_cos();
            (sines[pair], cosines[pair]) = (sine as f32, cosine as f32);
        }
        Self { sines, cosines }
    }

    /// `out = rope(rms(head))`, where the norm is optional.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, s: S, rope: &Rope, head: &[f32], norm: Option<Rms>, out: &mut [f32]) {
        copy_normed(s, head, norm, out);
        self.rotate(rope, 1.0, out);
    }

    /// Turns a head back.
    #[inline(always)]
    pub fn undo(&self, rope: &Rope, head: &mut [f32]) {
        self.rotate(rope, -1.0, head);
    }

    /// Turns a whole head, whose pairs are taken from the halves of each of its sections.
    pub fn rotate_sections(&self, sections: usize, head: &mut [f32]) {
        let pairs = head.chunks_mut(head.len() / sections).flat_map(|section| {
            let (first, second) = section.split_at_mut(section.len() / 2);
            first.iter_mut().zip(second)
        });
        for ((a, b), (sine, cosine)) in pairs.zip(self.sines.iter().zip(&self.cosines)) {
            (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
        }
    }

    #[inline(always)]
    fn rotate(&self, rope: &Rope, sign: f32, head: &mut [f32]) {
        let (pairs, turned) = (rope.frequencies.len(), &mut head[rope.offset..]);
        let angles = self.sines[..pairs].iter().zip(&self.cosines);
        let turn = |a: f32, b: f32, (sine, cosine): (&f32, &f32)| {
            let sine = sign * sine;
            (a * cosine - b * sine, a * sine + b * cosine)
        };
        match rope.pairing {
            Pairing::Adjacent => {
                for ([a, b], angle) in turned.as_chunks_mut().0.iter_mut().zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
            Pairing::Halves => {
                let (first, second) = turned.split_at_mut(pairs);
                for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
                    (*a, *b) = turn(*a, *b, angle);
                }
            }
        }
    }
}

/// `out = rms(head)`, where the norm is optional.
#[inline(always)]
pub fn copy_normed<S: Simd>(s: S, head: &[f32], norm: Option<Rms>, out: &mut [f32]) {
    match norm {
        Some(norm) => rms_norm(s, head, norm, out),
        None => out.copy_from_slice(head),
    }
}
