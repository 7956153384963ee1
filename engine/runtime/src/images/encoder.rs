//! Running the encoder, on a backend of its own.

use super::Placed;
use super::decode::Header;
use super::resize::resize;
use crate::Result;
use std::ops::Range;
use std::sync::Arc;
use strata_models::vision::{MERGE, Vision};
use strata_ops::{Backend, Batch, BatchKind, Buffer, Feed, OpTime, Segment};

pub(crate) struct Encoder {
    backend: Box<dyn Backend>,
    pub(super) vision: Arc<Vision>,
    table: Vec<f32>,
}

impl Encoder {
    pub(crate) fn new(vision: Arc<Vision>, backend: Box<dyn Backend>) -> Self {
        Self { backend, table: vision.table.to_f32(), vision }
    }

    /// As [`Backend::profile`], with all its kernels as one.
    pub(crate) fn profile(&mut self, on: bool) -> Result<Option<OpTime>> {
        Ok(self.backend.profile(on)?.into_iter().reduce(|mut sum, time| {
            sum.add(&time);
            OpTime { name: "image encoder", ..sum }
        }))
    }

    /// The embedding of each of an image's tokens, in reading order.
    pub(super) fn encode(&mut self, image: &Placed) -> Result<Vec<f32>> {
        let (vision, header) = (&*self.vision, Header::read(&image.file)?);
        let (size, grid) = (header.size, image.grid.map(|tokens| tokens * MERGE));
        let pixels = resize(&header.decode()?, size, grid.map(|patches| patches * vision.patch));
        let (patches, rows) = (Patches { vision, table: &self.table, pixels, grid }, grid[0] * grid[1]);
        let segments = &[Segment { slot: 0, position: 0, rows, tentative: 0 }];
        let batch = Batch { kind: BatchKind::Prompt, segments, tokens: &vec![0; rows], feed: Some(&patches) };
        self.backend.run(vision.stage, &batch)?;
        Ok(self.backend.read(vision.out)?)
    }
}

/// A scaled image, as the encoder's rows.
struct Patches<'a> {
    vision: &'a Vision,
    table: &'a [f32],
    pixels: Vec<u8>,
    /// Columns and rows of patches.
    grid: [usize; 2],
}

impl Patches<'_> {
    /// The column and the row of a patch.
    fn place(&self, index: usize) -> [usize; 2] {
        let (token, within, columns) = (index / (MERGE * MERGE), index % (MERGE * MERGE), self.grid[0] / MERGE);
        [token % columns * MERGE + within % MERGE, token / columns * MERGE + within / MERGE]
    }

    /// A patch's pixels: all its red ones, then the green and the blue.
    fn cut(&self, [column, row]: [usize; 2], out: &mut [f32]) {
        let Vision { patch, colours, .. } = *self.vision;
        for (line, out) in out.chunks_mut(patch).take(3 * patch).enumerate() {
            let (colour, first) = (line / patch, ((row * patch + line % patch) * self.grid[0] + column) * patch);
            let (mean, deviation) = colours[colour];
            for (out, pixel) in out.iter_mut().zip(self.pixels[3 * first..].as_chunks::<3>().0) {
                *out = (f32::from(pixel[colour]) / 255.0 - mean) / deviation;
            }
        }
    }

    /// The learned rows around a patch, blended. The corners of the table lie on those of the image.
    fn blend(&self, place: [usize; 2], out: &mut [f32]) {
        let (width, side) = (self.vision.table.columns(), self.vision.table.rows().isqrt());
        let [(left, right, across), (top, bottom, down)] = [0, 1].map(|axis| {
            let (scaled, steps) = (place[axis] * (side - 1), self.grid[axis] - 1);
            (scaled / steps, scaled.div_ceil(steps), (scaled % steps) as f32 / steps as f32)
        });
        let [a, b, c, d] = [(left, top), (right, top), (left, bottom), (right, bottom)]
            .map(|(column, row)| &self.table[(row * side + column) * width..][..width]);
        for (at, out) in out[..width].iter_mut().enumerate() {
            let (upper, lower) = (a[at] + across * (b[at] - a[at]), c[at] + across * (d[at] - c[at]));
            *out = upper + down * (lower - upper);
        }
    }
}

impl Feed for Patches<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> strata_ops::Result<()> {
        for (place, out) in rows.map(|index| self.place(index)).zip(out.chunks_mut(stride)) {
            match buffer {
                _ if buffer == self.vision.pixels => self.cut(place, out),
                _ if buffer == self.vision.places => out[..2].copy_from_slice(&[place[1] as f32, place[0] as f32]),
                _ => self.blend(place, out),
            }
        }
        Ok(())
    }
}
