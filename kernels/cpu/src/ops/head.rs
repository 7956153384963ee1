//! Logits, and the best token of each row.

use super::project::{Projector, Target, Write};
use crate::Cores;
use crate::forecast::Starts;
use crate::math::{rms_norm, soft_cap, softmax_weight};
use crate::memory::Region;
use crate::simd::{Floats, Simd, WIDTH, with_simd};
use crate::weights::Weights;
use strata_ops::{Choice, Head, Program, Result};

/// Logits that are summed up together. It is fixed, so that a probability does not depend on the threads.
const PIECE: usize = 2048;

pub struct Logits {
    normed: Region<f32>,
    values: Region<f32>,
}

/// The lengths of the normed rows and of the logits, which are capped in whole pieces.
fn lengths(program: &Program, rows: usize) -> [usize; 2] {
    let longest = |width: fn(&Head) -> usize| rows * program.heads().map(width).max().unwrap_or(0);
    [longest(|head| head.matrix.tensor.columns()), longest(|head| head.matrix.rows.len()).next_multiple_of(PIECE)]
}

impl Logits {
    pub fn bytes(program: &Program, rows: usize) -> usize {
        lengths(program, rows).iter().sum::<usize>() * size_of::<f32>()
    }

    pub fn new(program: &Program, rows: usize) -> Result<Self> {
        let [normed, values] = lengths(program, rows);
        Ok(Self { normed: Region::new(normed)?, values: Region::new(values)? })
    }

    pub fn row(&self, head: &Head, row: usize) -> &[f32] {
        &self.values[row * head.matrix.rows.len()..][..head.matrix.rows.len()]
    }

    pub fn run(
        &mut self,
        cores: &Cores,
        weights: &Weights,
        head: &Head,
        input: &[f32],
        projector: &mut Projector,
    ) -> Vec<Choice> {
        let (matrix, norm) = (weights.matrix(&head.matrix), weights.optional_norm(&head.norm));
        let (width, vocabulary) = (matrix.shape.columns, matrix.shape.rows);
        let (rows, normed) = (input.len() / width, &mut self.normed[..input.len()]);
        if let Some(norm) = norm {
            cores.for_rows(normed, width, |row, out| {
                with_simd!(cores.isa, |s| rms_norm(s, &input[row * width..][..width], norm, out));
            });
        }
        let input = if norm.is_some() { normed } else { input };
        projector.run(
            cores,
            input,
            &mut [Target::new(matrix, &mut self.values, Write::Store(head.scale))],
            Starts::NONE,
        );
        if let Some(cap) = head.cap {
            let values = &mut self.values[..(rows * vocabulary).next_multiple_of(PIECE)];
            cores.for_rows(values, PIECE, |_, logits| with_simd!(cores.isa, |s| soft_cap(s, logits, cap)));
        }

        let pieces = vocabulary.div_ceil(PIECE);
        let mut summaries = vec![Summary::default(); rows * pieces];
        cores.for_rows(&mut summaries, 1, |index, out| {
            let logits = &self.row(head, index / pieces)[index % pieces * PIECE..];
            out[0] = with_simd!(cores.isa, |s| summarize(s, &logits[..logits.len().min(PIECE)]));
        });
        summaries.chunks(pieces).enumerate().map(|(row, summaries)| choose(self.row(head, row), summaries)).collect()
    }
}

#[derive(Clone, Copy, Default)]
struct Summary {
    largest: f32,
    /// `Σ exp(logit − largest)`.
    sum: f32,
}

#[inline(always)]
fn summarize<S: Simd>(s: S, logits: &[f32]) -> Summary {
    let (lines, rest) = logits.as_chunks();
    let mut last = [f32::NEG_INFINITY; WIDTH];
    last[..rest.len()].copy_from_slice(rest);
    // A finite floor gives a piece that is all −∞ a sum of zero, and not NaN.
    let mut largest = s.load(&last).max(s.splat(f32::MIN));
    for line in lines {
        largest = s.load(line).max(largest);
    }
    let largest = largest.largest();
    let mut sum = softmax_weight(s, s.load(&last) - s.splat(largest));
    for line in lines {
        sum = sum + softmax_weight(s, s.load(line) - s.splat(largest));
    }
    Summary { largest, sum: sum.sum() }
}

fn choose(logits: &[f32], summaries: &[Summary]) -> Choice {
    let largest = summaries.iter().map(|summary| summary.largest).fold(f32::MIN, f32::max);
    let first = PIECE * summaries.iter().position(|summary| summary.largest == largest).unwrap_or(0);
    let token = first + logits[first..].iter().position(|&logit| logit == largest).unwrap_or(0);
    let sum: f32 = summaries.iter().map(|summary| summary.sum * (summary.largest - largest).exp()).sum();
    Choice { token: token as u32, probability: 1.0 / sum }
}
