//! Sifts a row of logits on the device.

use super::GpuBackend;
use crate::layout::Sifting;
use crate::lower::sift;
use strata_ops::sift::{Sieve, Sifted, TILE, Tile};
use strata_ops::{Backend, BatchKind, Result};

impl GpuBackend {
    pub(super) fn sift_row(&mut self, row: usize, sieve: &Sieve) -> Result<Sifted> {
        if sieve.count > Sifting::MOST_BEST || sieve.changes.len() > Sifting::MOST_CHANGES {
            return Ok(sieve.row(&self.logits(row)?));
        }
        let ((logits, vocabulary), places) = (self.logits_of(row)?, self.setup.layout.host.sifting);
        let tiles = vocabulary.div_ceil(TILE);
        self.send_sieve(sieve, places, tiles);
        self.executor.launch(&sift(logits, vocabulary, places, sieve), BatchKind::Decode, 0)?;
        self.finish()?;

        let words = self.host.slice::<u32>(places.tiles, Sifting::TILE_WORDS * tiles).to_vec();
        let best: &[[u32; 2]] = self.host.slice(places.best, 2 * sieve.count * tiles).as_chunks().0;
        let tile = |(index, words): (usize, &[u32; Sifting::TILE_WORDS])| {
            let [largest, plain, tempered, probed, _, logit] = words.map(f32::from_bits);
            let best =
                best[index * sieve.count..][..sieve.count].iter().map(|&[token, logit]| (token, f32::from_bits(logit)));
            let best = best.take_while(|&(_, logit)| logit > f32::NEG_INFINITY);
            Tile { best, largest, masses: [plain, tempered], drawn: (words[4], logit), probed }
        };
        Ok(sieve.merge(words.as_chunks().0.iter().enumerate().map(tile).collect()))
    }

    fn send_sieve(&mut self, sieve: &Sieve, places: Sifting, tiles: usize) {
        let host = &mut self.host;
        for (words, it) in
            host.slice(places.changes, 4 * sieve.changes.len()).as_chunks_mut().0.iter_mut().zip(sieve.changes)
        {
            *words = [it.token, it.bias.to_bits(), it.divisor.to_bits(), it.penalty.to_bits()];
        }
        if let Some(mask) = sieve.mask {
            let words = host.slice(places.mask, tiles * TILE / 32);
            let (given, lacking) = words.split_at_mut(mask.len().min(words.len()));
            given.copy_from_slice(&mask[..given.len()]);
            lacking.fill(0);
        }
    }
}
