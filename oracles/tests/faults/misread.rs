//! A backend with a fault in its decode batches.

use std::ops::Range;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;
use strata_oracles::pages::{Codec, Side};

/// Each of these cells is one of the last attention layer that is read.
#[derive(Clone, Copy)]
pub enum Misread {
    /// Its key and value read as zeros.
    LostCell(usize),
    /// It reads as the cell a page before.
    StaleCell(usize),
    /// As `LostCell`, but not in a traced batch, as with a race between kernels.
    Untraced(usize),
    /// One position gets token 0.
    StaleToken,
}

/// Beyond every cell that is misread.
const STALE_POSITION: usize = 157;

pub struct Misreading<'a> {
    backend: &'a mut dyn Backend,
    misread: Misread,
    codec: Codec,
    cache: Cache,
}

impl<'a> Misreading<'a> {
    pub fn new(backend: &'a mut dyn Backend, misread: Misread, program: &Program, kv: KvFormat) -> Self {
        let caches = program.stages[0].ops().filter_map(|op| match op {
            Op::Attend(op) => op.out.map(|_| op.cache),
            _ => None,
        });
        Self { backend, misread, codec: Codec::new(program, kv), cache: caches.last().expect("the model attends") }
    }

    fn page(&mut self, slot: usize, cell: usize) -> Result<Vec<u8>> {
        let mut page = self.codec.blank();
        self.backend.save_pages(slot, cell / PAGE_CELLS, &mut page).map(|()| page)
    }

    /// Spoils the cache, and gives the batch's tokens as they are misread.
    fn spoil(&mut self, batch: &Batch, traced: bool) -> Result<Vec<u32>> {
        let (Segment { slot, position, .. }, mut tokens) = (batch.segments[0], batch.tokens.to_vec());
        let (cell, source, factor) = match self.misread {
            _ if batch.kind == BatchKind::Prompt => return Ok(tokens),
            Misread::Untraced(_) if traced => return Ok(tokens),
            Misread::LostCell(cell) | Misread::Untraced(cell) => (cell, cell, 0.0),
            Misread::StaleCell(cell) => (cell, cell - PAGE_CELLS, 1.0),
            Misread::StaleToken => {
                STALE_POSITION
                    .checked_sub(position)
                    .and_then(|row| tokens.get_mut(row))
                    .into_iter()
                    .for_each(|token| *token = 0);
                return Ok(tokens);
            }
        };
        if cell < position {
            let (mut page, from) = (self.page(slot, cell)?, self.page(slot, source)?);
            for side in Side::BOTH {
                let row: Vec<f64> =
                    self.codec.read(&from, self.cache, side, source).iter().map(|x| factor * x).collect();
                self.codec.write(&mut page, self.cache, side, cell, &row);
            }
            self.backend.load_pages(slot, cell / PAGE_CELLS, &page)?;
        }
        Ok(tokens)
    }
}

macro_rules! unchanged {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> $result {
            self.backend.$name($($argument),*)
        }
    )*};
}

impl Backend for Misreading<'_> {
    fn run(&mut self, stage: StageId, batch: &Batch) -> Result<()> {
        let tokens = self.spoil(batch, false)?;
        self.backend.run(stage, &Batch { tokens: &tokens, ..*batch })
    }

    fn trace(&mut self, stage: StageId, batch: &Batch, tap: Tap) -> Result<()> {
        let tokens = self.spoil(batch, true)?;
        self.backend.trace(stage, &Batch { tokens: &tokens, ..*batch }, tap)
    }

    fn roundings(&self) -> Roundings {
        self.backend.roundings()
    }

    unchanged! {
        head(rows: Range<usize>) -> Result<Vec<Choice>>;
        logits(row: usize) -> Result<Vec<f32>>;
        finish() -> Result<()>;
        read(buffer: Buffer) -> Result<Vec<f32>>;
        release(slot: usize, cells: usize) -> Result<()>;
        save_state(slot: usize) -> Result<Vec<u8>>;
        load_state(slot: usize, position: usize, saved: &[u8]) -> Result<()>;
        save_pages(slot: usize, first: usize, out: &mut [u8]) -> Result<()>;
        load_pages(slot: usize, first: usize, pages: &[u8]) -> Result<()>;
        counters() -> ExpertCounters;
        save_expert_profile() -> Result<()>;
        profile(on: bool) -> Result<Vec<OpTime>>;
        measure_bandwidth() -> Result<f64>;
    }
}
