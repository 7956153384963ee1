//! The rows that the host makes for a pass of the encoder.

use super::tiles::Tile;
use std::ops::Range;
use strata_gguf::{Tensor, dequantize};
use strata_models::vision::{Pass, Step, Vision};
use strata_ops::{Buffer, Feed, Result};

pub(super) struct Rows<'a> {
    pub(super) vision: &'a Vision,
    pub(super) pass: &'a Pass,
    pub(super) tile: Tile,
    /// The whole image, scaled.
    pub(super) pixels: &'a [u8],
    /// What the pass before has made.
    pub(super) before: &'a [f32],
}

/// Adds some rows of a table, each with a weight.
fn add_rows(table: &Tensor, rows: &[(usize, f32)], out: &mut [f32]) {
    let (bytes, mut values) = (table.ty.row_bytes(table.columns()), vec![0.0; table.columns()]);
    for &(row, weight) in rows {
        dequantize(table.ty, &table.data()[row * bytes..][..bytes], &mut values);
        out.iter_mut().zip(&values).for_each(|(out, value)| *out += weight * value);
    }
}

impl Rows<'_> {
    /// The columns and rows of the tile's patches.
    fn grid(&self) -> [usize; 2] {
        self.tile.grid.map(|tokens| tokens * self.vision.merge())
    }

    /// The column and the row of a patch.
    fn place(&self, mut index: usize) -> [usize; 2] {
        let (mut place, mut step) = ([0; 2], 1);
        for &side in &self.vision.merges {
            place = [place[0] + index % side * step, place[1] + index / side % side * step];
            (index, step) = (index / (side * side), step * side);
        }
        let columns = self.tile.grid[0];
        [place[0] + index % columns * step, place[1] + index / columns * step]
    }

    fn cut(&self, place: [usize; 2], out: &mut [f32]) {
        let (patch, merge) = (self.vision.patch, self.vision.merge());
        let [column, row] = [0, 1].map(|axis| self.tile.corner[axis] * merge + place[axis]);
        for (line, out) in out.chunks_mut(patch).take(3 * patch).enumerate() {
            let first = ((row * patch + line % patch) * self.tile.scaled[0] * merge + column) * patch;
            let (colour, (mean, deviation)) = (line / patch, self.vision.colours[line / patch]);
            for (out, pixel) in out.iter_mut().zip(self.pixels[3 * first..].as_chunks::<3>().0) {
                *out = (f32::from(pixel[colour]) / 255.0 - mean) / deviation;
            }
        }
    }

    /// The four rows of a square table that lie around a patch, with their weights.
    fn around(&self, side: usize, place: [usize; 2]) -> [(usize, f32); 4] {
        let [[left, right], [top, bottom]] = [0, 1].map(|axis| {
            let (scaled, steps) = (place[axis] * (side - 1), self.grid()[axis] - 1);
            let share = (scaled % steps) as f32 / steps as f32;
            [(scaled / steps, 1.0 - share), (scaled.div_ceil(steps), share)]
        });
        [(left, top), (right, top), (left, bottom), (right, bottom)]
            .map(|((column, across), (row, down))| (row * side + column, across * down))
    }

    /// `vectors` are those of the step.
    fn take(&self, step: &Step, vectors: &[Vec<f32>], row: usize, out: &mut [f32]) {
        let (place, width) = (self.place(row), out.len());
        let share = self.before.len() / (self.tile.tokens() * self.pass.rows);
        let joined = &self.before[row * share..][..share];
        match step {
            Step::Scale(gain) => out.iter_mut().for_each(|value| *value *= gain),
            Step::Pixels => self.cut(place, out),
            Step::Place => out.copy_from_slice(&[place[1] as f32, place[0] as f32]),
            Step::Joined => out.copy_from_slice(joined),
            Step::Mean => {
                let mean = |at: usize| joined[at..].iter().step_by(width).sum::<f32>() / (share / width) as f32;
                out.iter_mut().enumerate().for_each(|(at, out)| *out = mean(at));
            }
            Step::AddBlended(table) => add_rows(table, &self.around(table.rows().isqrt(), place), out),
            Step::AddNearest(table) => {
                let side = table.rows().isqrt();
                let [column, row] = [0, 1].map(|axis| side * place[axis] / self.grid()[axis]);
                add_rows(table, &[(row * side + column, 1.0)], out);
            }
            Step::AddByAxis(table) => add_rows(table, &[(place[0], 1.0), (table.rows() / 2 + place[1], 1.0)], out),
            Step::Norm(norm) => {
                let mean = out.iter().map(|&value| f64::from(value)).sum::<f64>() / width as f64;
                let spread = out.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / width as f64;
                let (mean, factor) = (mean as f32, (spread as f32 + norm.eps).sqrt().recip());
                for ((out, weight), bias) in out.iter_mut().zip(&vectors[0]).zip(&vectors[1]) {
                    *out = (*out - mean) * factor * weight + bias;
                }
            }
            Step::Standardize(_) => {
                for ((out, shift), gain) in out.iter_mut().zip(&vectors[0]).zip(&vectors[1]) {
                    *out = (*out - shift) * gain;
                }
            }
        }
    }
}

impl Feed for Rows<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()> {
        let (_, steps) = self.pass.fed.iter().find(|(own, _)| *own == buffer).expect("the pass feeds the buffer");
        out.fill(0.0);
        for step in steps {
            let vectors = match step {
                Step::Norm(norm) => vec![norm.weight.to_f32(), norm.bias.to_f32()],
                Step::Standardize(both) => both.iter().map(Tensor::to_f32).collect(),
                _ => Vec::new(),
            };
            for (row, out) in rows.clone().zip(out.chunks_mut(stride)) {
                self.take(step, &vectors, row, &mut out[..self.pass.program[buffer].width]);
            }
            if let Step::AddBlended(table) | Step::AddNearest(table) | Step::AddByAxis(table) = step {
                table.drop_pages(0..table.bytes());
            }
        }
        Ok(())
    }
}
