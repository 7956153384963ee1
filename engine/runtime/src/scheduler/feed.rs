//! Running a batch, with the rows that the runtime makes for it: n-grams, rotary positions and images.

use super::Scheduler;
use super::task::guarded;
use crate::images::Images;
use crate::ngram_table::Rows;
use crate::{Result, Token};
use std::ops::Range;
use strata_models::vision::{AXES, GROUP_SIZES};
use strata_ops::{Backend, Batch, BatchKind, Buffer, Feed, Inspection, Segment, StageId};

/// A segment, and the sequence that it continues.
pub(super) struct Piece<'a> {
    pub(super) segment: Segment,
    /// The sequence's tokens. For the main pass they reach the segment at least.
    pub(super) tokens: &'a [Token],
    pub(super) images: &'a Images,
}

struct Inputs<'a> {
    pieces: &'a [Piece<'a>],
    positions: Option<Buffer>,
    ngrams: Option<Rows<'a>>,
}

impl Inputs<'_> {
    /// The images of a row's sequence, and the row's cell in it.
    fn locate(&self, mut row: usize) -> (&Images, usize) {
        for Piece { segment, images, .. } in self.pieces {
            match row.checked_sub(segment.rows) {
                Some(later) => row = later,
                None => return (images, segment.position + row),
            }
        }
        unreachable!("the row is the batch's")
    }
}

impl Feed for Inputs<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> strata_ops::Result<()> {
        if Some(buffer) != self.positions {
            return self.ngrams.as_ref().expect("only n-grams are fed besides").fill(buffer, rows, stride, out);
        }
        for ((images, cell), out) in rows.map(|row| self.locate(row)).zip(out.chunks_mut(stride)) {
            for (bits, axes) in out.as_chunks_mut::<AXES>().0.iter_mut().take(GROUP_SIZES).enumerate() {
                *axes = images.rotary(cell >> bits << bits).map(|position| position as f32);
            }
        }
        Ok(())
    }

    fn embedding(&self, row: usize) -> Option<&[f32]> {
        let (images, cell) = self.locate(row);
        images.embedding(cell)
    }

    fn is_mutual(&self) -> bool {
        let (images, cell) = self.locate(0);
        images.mutual(cell).is_some()
    }
}

impl Scheduler {
    /// Runs a pass over `tokens`, which are the rows of the pieces.
    pub(super) fn run_pass(
        &mut self,
        stage: StageId,
        kind: BatchKind,
        pieces: &[Piece],
        tokens: &[Token],
    ) -> Result<()> {
        self.with_batch(stage, kind, pieces, tokens, |backend, batch| backend.run(stage, batch))
    }

    /// Says that the main pass will be run over these, so that all stages but the last can begin.
    pub(super) fn announce_pass(&mut self, kind: BatchKind, pieces: &[Piece], tokens: &[Token]) -> Result<()> {
        let main = self.model.passes.main;
        self.with_batch(main, kind, pieces, tokens, |backend, batch| backend.announce(main, batch))
    }

    /// Reads consecutive batches of a prompt, with as many under way as there are stages.
    pub(super) fn run_batches(
        &mut self,
        slot: usize,
        tokens: &[Token],
        images: &Images,
        batches: &[Range<usize>],
    ) -> Result<()> {
        let piece = |rows: &Range<usize>| {
            [Piece { segment: Segment { slot, position: rows.start, rows: rows.len(), tentative: 0 }, tokens, images }]
        };
        let mut unannounced = batches.iter().enumerate().filter(|_| batches.len() > 1).peekable();
        for (index, rows) in batches.iter().enumerate() {
            while let Some((_, rows)) = unannounced.next_if(|&(next, _)| next < index + self.layout.overlap.depth) {
                self.announce_pass(BatchKind::Prompt, &piece(rows), &tokens[rows.clone()])?;
            }
            self.run_pass(self.model.passes.main, BatchKind::Prompt, &piece(rows), &tokens[rows.clone()])?;
        }
        Ok(())
    }

    fn with_batch(
        &mut self,
        stage: StageId,
        kind: BatchKind,
        pieces: &[Piece],
        tokens: &[Token],
        work: impl FnOnce(&mut dyn Backend, &Batch) -> strata_ops::Result<()>,
    ) -> Result<()> {
        let mut rest = tokens;
        let contexts = pieces.iter().map(|Piece { segment, tokens, .. }| {
            [&tokens[..segment.position], rest.split_off(..segment.rows).expect("each row has a token")]
        });
        let table = self.ngram_table.as_ref().filter(|_| stage == self.model.passes.main);
        let inputs =
            Inputs { pieces, positions: self.model.positions, ngrams: table.map(|table| table.feed(contexts)) };
        let segments: Vec<_> = pieces.iter().map(|piece| piece.segment).collect();
        Ok(work(&mut *self.backend, &Batch { kind, segments: &segments, tokens, feed: Some(&inputs) })?)
    }

    /// See [`Engine::inspect`](crate::Engine::inspect).
    pub(crate) fn inspect<T>(
        &mut self,
        tokens: &[Token],
        work: impl FnOnce(Inspection) -> strata_ops::Result<T>,
    ) -> Result<T> {
        let restore = self.conversations.begin(None);
        let slot = restore.slot();
        let result = guarded("the engine", || {
            self.conversations.complete(&mut *self.backend, restore)?;
            let segment = Segment { slot, position: 0, rows: tokens.len(), tentative: 0 };
            let pieces = [Piece { segment, tokens, images: &Images::default() }];
            let ngrams = self.ngram_table.as_ref().map(|table| table.feed([[&[], tokens]]));
            let feed = &Inputs { pieces: &pieces, positions: self.model.positions, ngrams };
            let (program, limits, stage) = (&self.model.program, &self.layout.limits, self.model.passes.main);
            Ok(work(Inspection { backend: &mut *self.backend, program, limits, stage, slot, tokens, feed })?)
        });
        self.free(slot, None);
        self.publish(true);
        result
    }
}
