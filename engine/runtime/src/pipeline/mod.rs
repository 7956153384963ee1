//! Several backends as one. Each runs a range of the model's blocks, and hands the streams that cross to the next.
//!
//! A batch that is simply run goes through the stages on the caller's thread. One that was announced goes through all
//! but the last on threads of their own, so that the stages work on different batches at once.

mod ahead;
mod saved;
mod stage;

use self::ahead::Ahead;
pub(crate) use self::stage::{Stage, blame};
use std::ops::Range;
use std::sync::Arc;
use strata_ops::sift::{Sieve, Sifted};
use strata_ops::{
    Backend, Batch, Buffer, Choice, ExpertCounters, Guest, Limits, OpTime, Program, Result, Roundings, StageId, Tap,
};

pub(crate) struct Pipeline {
    ahead: Ahead,
    /// All but the last.
    earlier: Vec<Arc<Stage>>,
    last: Stage,
    /// The pass that is cut. The others, which draft, are the last stage's alone.
    main: StageId,
}

impl Pipeline {
    pub(crate) fn new(mut stages: Vec<Stage>, main: StageId) -> Result<Self> {
        let last = stages.pop().expect("there is a stage");
        let earlier: Vec<_> = stages.into_iter().map(Arc::new).collect();
        Ok(Self { ahead: Ahead::start(&earlier)?, earlier, last, main })
    }

    fn stages(&self) -> impl DoubleEndedIterator<Item = &Stage> + Clone {
        self.earlier.iter().map(|stage| &**stage).chain([&self.last])
    }

    /// Calls every stage's backend, even after one has failed.
    fn each<T>(&self, mut work: impl FnMut(&mut dyn Backend) -> Result<T>) -> Result<Vec<T>> {
        let results: Vec<_> = self.stages().map(|stage| stage.with(&mut work)).collect();
        results.into_iter().collect()
    }

    fn run_batch(&mut self, pass: StageId, batch: &Batch, mut tap: Option<Tap>) -> Result<()> {
        if pass != self.main {
            return self.last.with(|backend| match tap {
                Some(tap) => backend.trace(pass, batch, tap),
                None => backend.run(pass, batch),
            });
        }
        let announced = self.ahead.take(batch).transpose()?;
        let to_run = if announced.is_some() { &[][..] } else { &self.earlier };
        let mut hidden = announced.unwrap_or_default();
        let mut stages = to_run.iter().map(|stage| &**stage).chain([&self.last]);
        stages.try_for_each(|stage| match &mut tap {
            Some(tap) => stage.run(pass, batch, &mut hidden, Some(tap)),
            None => stage.run(pass, batch, &mut hidden, None),
        })
    }
}

impl Backend for Pipeline {
    fn run(&mut self, pass: StageId, batch: &Batch) -> Result<()> {
        self.run_batch(pass, batch, None)
    }

    fn announce(&mut self, pass: StageId, batch: &Batch) -> Result<()> {
        self.ahead.send(&self.earlier, pass, batch)
    }

    fn trace(&mut self, pass: StageId, batch: &Batch, tap: Tap) -> Result<()> {
        self.run_batch(pass, batch, Some(tap))
    }

    fn roundings(&self) -> Roundings {
        self.stages().map(|stage| stage.roundings).fold(Roundings::default(), |all, one| Roundings {
            int8_products: all.int8_products || one.int8_products,
            q8_0_queries: all.q8_0_queries || one.q8_0_queries,
            half_attention: all.half_attention || one.half_attention,
        })
    }

    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        self.last.with(|backend| backend.head(rows))
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        self.last.with(|backend| backend.logits(row))
    }

    fn sift(&mut self, row: usize, sieve: &Sieve) -> Result<Sifted> {
        self.last.with(|backend| backend.sift(row, sieve))
    }

    fn finish(&mut self) -> Result<()> {
        self.each(|backend| backend.finish()).map(drop)
    }

    fn read(&mut self, buffer: Buffer) -> Result<Vec<f32>> {
        self.stages().rfind(|stage| stage.writes(buffer)).unwrap_or(&self.last).with(|backend| backend.read(buffer))
    }

    fn release(&mut self, slot: usize, cells: usize) -> Result<()> {
        self.ahead.abandon(slot);
        self.each(|backend| backend.release(slot, cells)).map(drop)
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        saved::save_state(self.stages(), slot)
    }

    fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()> {
        saved::load_state(self.stages(), slot, position, saved)
    }

    fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()> {
        saved::save_pages(self.stages(), slot, first, out)
    }

    fn load_pages(&mut self, slot: usize, first: usize, pages: &[u8]) -> Result<()> {
        saved::load_pages(self.stages(), slot, first, pages)
    }

    fn host(&mut self, place: usize, program: &Program, limits: &Limits, work: Guest) -> Result<()> {
        let stage = self.stages().nth(place).unwrap_or(&self.last);
        stage.with(|backend| backend.host(0, program, limits, work))
    }

    fn counters(&mut self) -> ExpertCounters {
        self.stages().map(Stage::counters).fold(ExpertCounters::default(), |all, one| ExpertCounters {
            lookups: all.lookups + one.lookups,
            hits: all.hits + one.hits,
            replacements: all.replacements + one.replacements,
            cpu_experts: all.cpu_experts + one.cpu_experts,
            cpu_time: all.cpu_time + one.cpu_time,
            repeated_steps: all.repeated_steps + one.repeated_steps,
            pcie_bytes: all.pcie_bytes + one.pcie_bytes,
            disk_bytes: all.disk_bytes + one.disk_bytes,
            disk_time: all.disk_time + one.disk_time,
            vram_slots: all.vram_slots + one.vram_slots,
            ram_slots: all.ram_slots + one.ram_slots,
        })
    }

    fn save_expert_profile(&mut self) -> Result<()> {
        self.each(|backend| backend.save_expert_profile()).map(drop)
    }

    fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        let mut all = Vec::<OpTime>::new();
        for time in self.each(|backend| backend.profile(on))?.into_iter().flatten() {
            match all.iter_mut().find(|row| (row.kind, row.name) == (time.kind, time.name)) {
                Some(row) => row.add(&time),
                None => all.push(time),
            }
        }
        Ok(all)
    }

    /// The rate at which the stages, one after another, would read the weights of a token.
    fn measure_bandwidth(&mut self) -> Result<f64> {
        let rates = self.each(|backend| backend.measure_bandwidth())?;
        let bytes = self.stages().map(|stage| stage.bytes_per_token as f64);
        Ok(bytes.clone().sum::<f64>() / bytes.zip(rates).map(|(bytes, rate)| bytes / rate).sum::<f64>())
    }
}
