//! Running the encoder. It is loaded for each turn that has an image, and holds no memory between them.

use super::Placed;
use super::decode::Header;
use super::resize::resize;
use super::rows::Rows;
use crate::Result;
use crate::plan::EncoderLayout;
use std::sync::Arc;
use strata_models::vision::Vision;
use strata_ops::{Backend, Batch, BatchKind, Limits, OpTime, Segment};

pub(crate) struct Encoder {
    pub(super) vision: Arc<Vision>,
    /// The stage that hosts it, and the limits of each pass.
    place: usize,
    limits: Vec<Limits>,
    /// While there is a profile, the times so far.
    times: Option<Vec<OpTime>>,
}

impl Encoder {
    pub(crate) fn new(vision: Arc<Vision>, layout: &EncoderLayout) -> Self {
        Self { vision, place: layout.stage, limits: layout.limits.clone(), times: None }
    }

    /// As [`Backend::profile`], with all its kernels as one.
    pub(crate) fn profile(&mut self, on: bool) -> Option<OpTime> {
        std::mem::replace(&mut self.times, on.then(Vec::new))?.into_iter().reduce(|mut sum, time| {
            sum.add(&time);
            OpTime { name: "image encoder", ..sum }
        })
    }

    /// For each tile, the pixels of its image at its scale. An image is decoded once.
    fn scale(&self, tiles: &[&mut Placed]) -> Result<Vec<Arc<[u8]>>> {
        let (mut scaled, token) = (Vec::new(), self.vision.merge() * self.vision.patch);
        for of_image in tiles.chunk_by(|one, next| Arc::ptr_eq(&one.file, &next.file)) {
            let header = Header::read(&of_image[0].file)?;
            let (size, pixels) = (header.size, header.decode()?);
            for alike in of_image.chunk_by(|one, next| one.tile.scaled == next.tile.scaled) {
                let pixels = resize(&pixels, size, alike[0].tile.scaled.map(|tokens| tokens * token));
                scaled.extend(std::iter::repeat_n(Arc::from(pixels), alike.len()));
            }
        }
        Ok(scaled)
    }

    /// Gives tiles the embedding of each of their tokens, in reading order.
    pub(super) fn encode(&mut self, tiles: Vec<&mut Placed>, host: &mut dyn Backend) -> Result<()> {
        if tiles.is_empty() {
            return Ok(());
        }
        let (vision, pixels, mut results) = (&*self.vision, self.scale(&tiles)?, vec![Vec::new(); tiles.len()]);
        for (pass, limits) in vision.passes.iter().zip(&self.limits) {
            host.host(self.place, &pass.program, limits, &mut |backend| {
                backend.profile(self.times.is_some())?;
                for ((placed, pixels), result) in tiles.iter().zip(&pixels).zip(&mut results) {
                    let (tile, rows) = (placed.tile, placed.tile.tokens() * pass.rows);
                    let feed = Rows { vision, pass, tile, pixels, before: result };
                    let segments = &[Segment { slot: 0, position: 0, rows, tentative: 0 }];
                    let batch = Batch { kind: BatchKind::Prompt, segments, tokens: &vec![0; rows], feed: Some(&feed) };
                    backend.run(pass.stage, &batch)?;
                    *result = backend.read(pass.out)?;
                }
                let times = backend.profile(false)?;
                self.times.iter_mut().for_each(|all| all.extend(times.clone()));
                Ok(())
            })?;
        }
        tiles.into_iter().zip(results).for_each(|(tile, embeddings)| tile.embeddings = embeddings);
        Ok(())
    }
}
