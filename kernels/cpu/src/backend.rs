//! The backend: it checks batches, cuts them into chunks and hands each operation to its kernel.

use crate::buffers::{Buffers, chunk_rows};
use crate::forecast::{Forecast, forecasts};
use crate::ops::{Kernels, Pass, Piece};
use crate::sequences::Sequences;
use crate::weights::Weights;
use crate::{Cores, Options};
use std::ops::Range;
use std::time::Instant;
use strata_ops::sift::{Sieve, Sifted, TILE};
use strata_ops::*;

/// The most RAM that a backend takes, in bytes, besides KV pages and the experts' store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// All weights but routed experts and embeddings.
    pub weights: usize,
    /// The recurrent states, rings and windows of all sequences.
    pub state: usize,
    /// Activations, logits, the kernels' scratch and the embeddings in use.
    pub scratch: usize,
}

/// What [`open`] would take. It reads no weights.
pub fn footprint(program: &Program, limits: &Limits, threads: usize) -> Footprint {
    Footprint {
        weights: Weights::bytes(program),
        state: Sequences::bytes(program, limits),
        scratch: Buffers::bytes(program, limits) + Kernels::bytes(program, limits, threads.max(1)),
    }
}

/// The size of what [`Backend::save_state`] gives.
pub fn saved_state_bytes(program: &Program, limits: &Limits) -> usize {
    Sequences::saved_bytes(program, limits)
}

/// Loads a program's weights, and starts the threads that run it.
pub fn open(program: &Program, limits: &Limits, options: &Options) -> Result<Box<dyn Backend>> {
    open_on(Cores::new(options.threads, options.isa)?, program, limits, options)
}

/// As [`open`], on threads that other backends may have too.
pub fn open_on(cores: Cores, program: &Program, limits: &Limits, options: &Options) -> Result<Box<dyn Backend>> {
    program.validate()?;
    if chunk_rows(limits) == 0 {
        return Err(Error::Refused(format!("no row fits {limits:?}")));
    }
    let weights = Weights::load(program, &cores.pool)?;
    Ok(Box::new(Cpu {
        forecasts: program.stages.iter().map(|stage| forecasts(stage, &weights, cores.pool.threads())).collect(),
        weights,
        buffers: Buffers::new(program, limits)?,
        sequences: Sequences::new(program, limits, options.kv_whole)?,
        kernels: Kernels::new(program, limits, options, cores.pool.threads())?,
        cores,
        program: program.clone(),
        limits: limits.clone(),
        options: options.clone(),
        last: None,
        times: None,
    }))
}

/// The batch whose results the buffers hold.
struct Last {
    stage: StageId,
    kind: BatchKind,
    rows: usize,
    /// The rows that have logits.
    headed: Range<usize>,
}

struct Cpu {
    cores: Cores,
    program: Program,
    limits: Limits,
    options: Options,
    weights: Weights,
    /// By stage and operation.
    forecasts: Vec<Vec<Forecast>>,
    buffers: Buffers,
    sequences: Sequences,
    kernels: Kernels,
    last: Option<Last>,
    times: Option<Vec<OpTime>>,
}

fn no_batch() -> Error {
    Error::Refused("no batch has run".into())
}

impl Cpu {
    /// Checks a batch and makes room for it. A batch that is refused changes nothing. Gives its segments as pieces.
    fn admit(&mut self, stage: StageId, batch: &Batch) -> Result<Vec<Piece>> {
        let stage = &self.program[stage];
        batch.check(stage, &self.limits)?;
        let (mut pieces, mut advanced, mut first) = (Vec::new(), Vec::new(), 0);
        for segment in batch.segments {
            let mut progress = *self.sequences.progress(segment.slot);
            let replay = if stage.is_recurrent() { progress.advance(segment)? } else { 0 };
            pieces.push(Piece { segment: *segment, first, before: 0, after: 0, replay });
            advanced.push((segment.slot, progress));
            first += segment.rows;
        }
        if stage.ops().any(|op| matches!(op, Op::Attend(_) | Op::Pool(_) | Op::Select(_))) {
            self.sequences
                .grow(batch.segments.iter().map(|segment| (segment.slot, segment.position + segment.rows)))?;
        }
        advanced.into_iter().for_each(|(slot, progress)| *self.sequences.progress(slot) = progress);
        Ok(pieces)
    }

    fn run_batch(&mut self, stage: StageId, batch: &Batch, mut tap: Option<Tap>) -> Result<()> {
        let pieces = self.admit(stage, batch)?;
        let (kind, rows, step) = (batch.kind, batch.tokens.len(), chunk_rows(&self.limits));
        let chunk = |first: usize| {
            let rows = first..rows.min(first + step);
            (pieces.iter().filter_map(|piece| piece.within(&rows)).collect(), rows)
        };
        let chunks: Vec<(Vec<Piece>, _)> = (0..rows).step_by(step).map(chunk).collect();
        self.last = None;
        if cfg!(feature = "sanitize") {
            // Buffers that end with the batch show an overrun of its last row.
            let exact = Limits { chunk: rows.min(step), span: rows, decode_rows: 0, ..self.limits.clone() };
            self.buffers = Buffers::new(&self.program, &exact)?;
        }
        let mut earlier_ops = 0;
        for layer in &self.program[stage].layers {
            for (pieces, rows) in &chunks {
                let (cores, program, weights, buffers) = (&self.cores, &self.program, &self.weights, &self.buffers);
                let (tokens, feed, horizon) = (&batch.tokens[rows.clone()], batch.feed, batch.horizon());
                let pass =
                    Pass { cores, program, weights, buffers, kind, rows: rows.clone(), pieces, tokens, feed, horizon };
                for (op, place) in layer.iter().zip(earlier_ops..) {
                    let _turn = cores.turn();
                    let start = self.times.is_some().then(Instant::now);
                    let (name, bytes) =
                        self.kernels.run(op, &self.forecasts[stage.index()][place], &pass, &mut self.sequences)?;
                    if let Some((times, start)) = self.times.as_mut().zip(start) {
                        OpTime::record(times, kind, name, start.elapsed(), bytes);
                    }
                    if let Some(tap) = &mut tap {
                        op.writes()
                            .into_iter()
                            .for_each(|out| tap(place, out, buffers.read(out, rows.clone()).to_vec()));
                    }
                }
            }
            earlier_ops += layer.len();
        }
        self.last = Some(Last { stage, kind, rows, headed: 0..0 });
        Ok(())
    }
}

impl Cpu {
    fn logits_of(&self, row: usize) -> Result<&[f32]> {
        let Last { stage, headed, .. } = self.last.as_ref().ok_or_else(no_batch)?;
        match &self.program[*stage].head {
            Some(head) if headed.contains(&row) => Ok(self.kernels.logits(head, row - headed.start)),
            _ => Err(Error::Refused(format!("row {row} has no logits: the head covered {headed:?}"))),
        }
    }
}

impl Backend for Cpu {
    fn run(&mut self, stage: StageId, batch: &Batch) -> Result<()> {
        self.run_batch(stage, batch, None)
    }

    fn trace(&mut self, stage: StageId, batch: &Batch, tap: Tap) -> Result<()> {
        batch.check_traceable(&self.limits)?;
        self.run_batch(stage, batch, Some(tap))
    }

    fn roundings(&self) -> Roundings {
        Roundings { int8_products: true, q8_0_queries: self.limits.kv == kv::KvFormat::Q8_0, ..Roundings::default() }
    }

    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        let last = self.last.as_mut().ok_or_else(no_batch)?;
        let head =
            self.program[last.stage].head.as_ref().ok_or_else(|| Error::Refused("the stage has no head".into()))?;
        if rows.is_empty() || rows.end > last.rows || rows.len() > self.limits.decode_rows {
            let (batch, most) = (last.rows, self.limits.decode_rows);
            return Err(Error::Refused(format!("rows {rows:?} are not 1 to {most} of the last batch's {batch}")));
        }
        let (_turn, start) = (self.cores.turn(), Instant::now());
        let input = self.buffers.read(head.input, rows.clone());
        let choices = self.kernels.head(&self.cores, &self.weights, head, &input);
        last.headed = rows;
        if let Some(times) = &mut self.times {
            OpTime::record(times, last.kind, "head", start.elapsed(), head.matrix.tiled_bytes());
        }
        Ok(choices)
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        self.logits_of(row).map(<[f32]>::to_vec)
    }

    fn sift(&mut self, row: usize, sieve: &Sieve) -> Result<Sifted> {
        let logits = self.logits_of(row)?;
        let mut tiles = vec![None; logits.len().div_ceil(TILE)];
        let _turn = self.cores.turn();
        self.cores.for_rows(&mut tiles, 1, |index, out| out[0] = Some(sieve.tile(logits, index)));
        Ok(sieve.merge(tiles.into_iter().flatten().collect()))
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, buffer: Buffer) -> Result<Vec<f32>> {
        let rows = self.last.as_ref().ok_or_else(no_batch)?.rows;
        if self.program[buffer].lifetime == Lifetime::Local && rows > chunk_rows(&self.limits) {
            return Err(Error::Refused(format!("a local buffer does not hold all {rows} rows of the last batch")));
        }
        Ok(self.buffers.read(buffer, 0..rows).to_vec())
    }

    fn release(&mut self, slot: usize, cells: usize) -> Result<()> {
        self.sequences.release(slot, cells)
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        self.sequences.save_state(slot)
    }

    fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()> {
        self.sequences.load_state(slot, position, saved)
    }

    fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()> {
        self.sequences.save_pages(slot, first, out)
    }

    fn load_pages(&mut self, slot: usize, first: usize, pages: &[u8]) -> Result<()> {
        self.sequences.load_pages(slot, first, pages)
    }

    fn host(&mut self, _: usize, program: &Program, limits: &Limits, work: strata_ops::Guest) -> Result<()> {
        let options = Options { ram_slots: 0, kv_whole: false, expert_profile: None, ..self.options };
        work(&mut *open_on(self.cores.clone(), program, limits, &options)?)
    }

    fn counters(&mut self) -> ExpertCounters {
        self.kernels.store().counters()
    }

    fn save_expert_profile(&mut self) -> Result<()> {
        self.kernels.store().save_profile()
    }

    fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        Ok(std::mem::replace(&mut self.times, on.then(Vec::new)).unwrap_or_default())
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        crate::bandwidth::measure(&self.cores)
    }
}
