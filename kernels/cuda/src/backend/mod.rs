//! The backend: loading it, and its sequences' memory.

mod passes;
mod trace;

use crate::arena::Arena;
use crate::driver::{self, DeviceMemory, PinnedMemory};
use crate::executor::Executor;
use crate::layout::{Element, Frame, Layout};
use crate::standby::Standby;
use crate::tiers::Tiers;
use crate::upload::upload_weights;
use crate::{Gpu, Options, lower, probe};
use std::ops::Range;
use strata_cpu::ExpertRunner;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{
    Backend, Batch, BatchKind, Buffer, Choice, Error, ExpertCounters, Lifetime, Limits, OpTime, Program, Progress,
    Result, Roundings, StageId, Tap,
};

/// What does not change once the backend is open.
struct Setup {
    program: Program,
    limits: Limits,
    layout: Layout,
    gpu: Gpu,
    tiered: bool,
}

impl Setup {
    fn target(&self) -> lower::Target<'_> {
        let Self { program, limits, layout, gpu, tiered } = self;
        lower::Target { program, limits, layout, gpu, tiered: *tiered }
    }
}

/// The batch that ran last.
struct Last {
    stage: StageId,
    frame: Frame,
    rows: usize,
    /// The rows that the head was last asked for.
    scored: Range<usize>,
}

impl Last {
    /// The first row whose logits are on the device. A decode graph makes those of every row.
    fn first_on_device(&self) -> usize {
        if self.frame.kind == BatchKind::Decode { 0 } else { self.scored.start }
    }
}

pub struct Cuda {
    setup: std::sync::Arc<Setup>,
    /// The most recently used comes last.
    graphs: Vec<passes::DecodeGraph>,
    executor: Executor,
    tiers: Tiers,
    arena: Arena,
    fixed: DeviceMemory,
    host: PinnedMemory,
    runner: ExpertRunner,
    standby: Standby,
    progress: Vec<Progress>,
    last: Option<Last>,
    /// Experts looked up where none can miss. The routing stays on the device, so rows that share one count apart.
    certain_hits: u64,
}

impl Cuda {
    pub fn open(program: &Program, limits: &Limits, options: &Options) -> Result<Self> {
        let gpu = probe().map_err(|why| Error::Refused(why.to_string()))?;
        driver::bind()?;
        let sizes = Layout::unplaced(program, limits);
        let (fixed, host) = (DeviceMemory::new(sizes.bytes)?, PinnedMemory::new(sizes.host.bytes)?);
        let layout = Layout::new(program, limits, fixed.address(), host.address());
        let arena = Arena::new(&layout, limits, options)?;
        let least_room = arena.least_room(Frame::prompt_bytes(program, limits, limits.span))?;
        let tiered = layout.experts.slots_in(least_room).min(options.vram_slots) < layout.experts.total();

        let mut executor = Executor::new(&gpu)?;
        executor.load(&lower::kernels(program, limits, &gpu, tiered))?;
        executor.stream.clear(fixed.address() + layout.weight_bytes, layout.bytes - layout.weight_bytes)?;
        upload_weights(program, &layout.weights, options.threads, &executor.stream)?;
        let tiers = Tiers::load(&layout, limits, options, arena.base(), arena.room(0)?, tiered)?;
        executor.finish()?;
        let mut backend = Self {
            setup: Setup { program: program.clone(), limits: limits.clone(), layout, gpu, tiered }.into(),
            graphs: Vec::new(),
            executor,
            tiers,
            arena,
            fixed,
            host,
            runner: ExpertRunner::new(options.threads, options.isa),
            standby: Standby::new()?,
            progress: vec![Progress::default(); limits.sequences],
            last: None,
            certain_hits: 0,
        };
        backend.record_graphs().map(|()| backend)
    }

    fn last(&self) -> Result<&Last> {
        self.last.as_ref().ok_or_else(|| Error::Refused("no batch has run since the last change of memory".into()))
    }

    /// Waits for the device, and checks that a sequence exists.
    fn enter(&mut self, slot: usize) -> Result<()> {
        let count = self.setup.limits.sequences;
        if slot >= count {
            return Err(Error::Refused(format!("there is no slot {slot} among {count} sequences")));
        }
        self.finish()
    }

    /// How many whole pages some bytes are.
    fn page_count(&self, bytes: usize) -> Result<usize> {
        let page = self.setup.layout.page.bytes;
        let whole = bytes.is_multiple_of(page).then(|| bytes / page);
        whole.ok_or_else(|| Error::Refused(format!("{bytes} bytes are not whole pages of {page}")))
    }
}

impl Backend for Cuda {
    fn run(&mut self, stage: StageId, batch: &Batch) -> Result<()> {
        self.run_batch(stage, batch, None)
    }

    fn trace(&mut self, stage: StageId, batch: &Batch, tap: Tap) -> Result<()> {
        batch.check_traceable(&self.setup.limits)?;
        self.run_batch(stage, batch, Some(tap))
    }

    fn roundings(&self, kind: BatchKind) -> Roundings {
        let prompt = kind == BatchKind::Prompt;
        Roundings { int8_products: !prompt, half_values: prompt, q8_0_queries: false, half_attention: true }
    }

    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        self.score(rows)
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        self.finish()?;
        let (setup, last) = (&self.setup, self.last()?);
        let head = setup.program[last.stage].head.as_ref().filter(|_| last.scored.contains(&row));
        let vocabulary = head.ok_or_else(|| Error::Refused(format!("row {row} has no logits")))?.matrix.rows.len();
        let offset = 4 * (row - last.first_on_device()) * vocabulary.next_multiple_of(16);
        let (stream, pinned) = (&self.executor.stream, setup.layout.host.logits);
        stream.copy(pinned, setup.layout.logits + offset, 4 * vocabulary)?;
        stream.finish().map(|()| self.host.slice(pinned, vocabulary).to_vec())
    }

    fn finish(&mut self) -> Result<()> {
        driver::bind()?;
        self.executor.finish()?;
        if self.setup.layout.host.mailbox.timed_out(&self.host) {
            return Err(Error::Device("the GPU gave up waiting for an expert; load the model again".into()));
        }
        self.tiers.note_prompt(&self.setup.layout, &mut self.host)
    }

    fn read(&mut self, buffer: Buffer) -> Result<Vec<f32>> {
        self.finish()?;
        let (setup, last) = (&self.setup, self.last()?);
        let view = last.frame.buffers[buffer.index()];
        let chunked = view.element == Element::F16 && setup.program[buffer].lifetime == Lifetime::Local;
        self.download(view, if chunked { last.rows.min(setup.limits.chunk) } else { last.rows })
    }

    fn release(&mut self, slot: usize, cells: usize) -> Result<()> {
        self.enter(slot).map(|()| self.arena.release(slot, cells))
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        self.enter(slot)?;
        let sequences = &self.setup.layout.sequences;
        let mut saved = strata_system::zeroed_bytes(Progress::BYTES + sequences.slot_bytes);
        let (progress, state) = saved.split_at_mut(Progress::BYTES);
        progress.copy_from_slice(&self.progress[slot].to_bytes());
        self.executor.stream.download(state, sequences.start + slot * sequences.slot_bytes).map(|()| saved)
    }

    fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()> {
        self.enter(slot)?;
        let sequences = &self.setup.layout.sequences;
        let parts = saved.split_first_chunk().filter(|(_, state)| state.len() == sequences.slot_bytes);
        let foreign = || Error::Refused(format!("a saved state of {} bytes is not this model's", saved.len()));
        let (&progress, state) = parts.ok_or_else(foreign)?;
        let position = (!self.setup.program.states.is_empty()).then_some(position);
        self.progress[slot] = Progress::from_bytes(progress, position)?;
        self.executor.stream.upload(sequences.start + slot * sequences.slot_bytes, state)
    }

    fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()> {
        self.enter(slot)?;
        let mut parts = self.arena.parts(slot, first, self.page_count(out.len())?)?.into_iter();
        parts.try_for_each(|(address, range)| self.executor.stream.download(&mut out[range], address))
    }

    fn load_pages(&mut self, slot: usize, first: usize, pages: &[u8]) -> Result<()> {
        self.enter(slot)?;
        let (layout, stream, count) = (&self.setup.layout, &self.executor.stream, self.page_count(pages.len())?);
        if first + count > layout.pages_per_slot {
            return Err(Error::Refused(format!("{count} pages from page {first} lie beyond the context")));
        }
        // New pages may lie where the last prompt's workspace was.
        self.last = None;
        self.arena.grow(&[(slot, (first + count) * PAGE_CELLS)], layout, stream)?;
        self.tiers.fit(self.arena.room(0)?, stream)?;
        let mut parts = self.arena.parts(slot, first, count)?.into_iter();
        parts.try_for_each(|(address, range)| stream.upload(address, &pages[range]))
    }

    fn counters(&mut self) -> ExpertCounters {
        let (counters, certain) = (self.tiers.counters(), self.certain_hits);
        ExpertCounters { lookups: counters.lookups + certain, hits: counters.hits + certain, ..counters }
    }

    fn save_expert_profile(&mut self) -> Result<()> {
        self.tiers.save_profile()
    }

    fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        self.finish()?;
        self.graphs.clear();
        self.executor.profile(on)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        // The range must be well beyond any L2 cache. A small model has none so large, and leaves room for one.
        const BYTES: usize = 512 << 20;
        self.finish()?;
        let own = [(self.fixed.address(), self.setup.layout.bytes), (self.arena.base(), self.arena.room(0)?)];
        match own.into_iter().find(|&(_, bytes)| bytes >= BYTES) {
            Some((address, bytes)) => self.executor.read_rate(address, bytes.min(4 * BYTES)),
            None => self.executor.read_rate(DeviceMemory::new(BYTES)?.address(), BYTES),
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Queued work may still use the memory. If the device has failed, there is none.
        self.finish().ok();
    }
}
