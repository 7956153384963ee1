//! The backend: loading it, and its sequences' memory.

mod decode;
mod guest;
mod head;
mod host_rows;
mod outbox;
mod patience;
mod prompt;
mod sift;
mod steps;
mod trace;

pub use self::guest::guest_bytes;
use crate::arena::Arena;
use crate::executor::{Executor, PROFILE_BYTES};
use crate::kernel::args;
use crate::layout::{Frame, Layout};
use crate::memory::{Pinned, vram};
use crate::tiers::Tiers;
use crate::upload::upload_weights;
use crate::{Address, Allocation, Device, Options, StepForm, lower};
use std::ops::Range;
use std::sync::Arc;
use strata_cpu::{Cores, ExpertRunner};
use strata_ops::kv::PAGE_CELLS;
use strata_ops::sift::{Sieve, Sifted};
use strata_ops::{
    Backend, Batch, BatchKind, Buffer, Choice, Error, ExpertCounters, Lifetime, Limits, OpTime, Program, Progress,
    Result, Roundings, StageId, Tap,
};

/// What does not change once the backend is open.
struct Setup {
    program: Program,
    limits: Limits,
    layout: Layout,
    device: Arc<dyn Device>,
    tiered: bool,
    options: Options,
}

impl Setup {
    fn target(&self) -> lower::Target<'_> {
        let Self { program, limits, layout, device, tiered, .. } = self;
        lower::Target { program, limits, layout, gpu: device.gpu(), tiered: *tiered }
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
    /// The first row whose logits are on the device. A decode step makes those of every row.
    fn first_on_device(&self) -> usize {
        if self.frame.kind == BatchKind::Decode { 0 } else { self.scored.start }
    }
}

/// How far a sequence's recurrent states have come.
#[derive(Clone, Copy, Default)]
struct Recurrence {
    progress: Progress,
    /// How many of its firm rows the states have yet to take.
    held: usize,
}

struct GpuBackend {
    steps: steps::Steps,
    executor: Executor,
    tiers: Tiers,
    arena: Arena,
    fixed: Vec<Allocation>,
    host: Pinned,
    outbox: Option<outbox::Outbox>,
    runner: ExpertRunner,
    waiter: patience::Waiter,
    sequences: Vec<Recurrence>,
    last: Option<Last>,
    /// Experts looked up where none can miss. The routing stays on the device, so rows that share one count apart.
    certain_hits: u64,
    setup: Arc<Setup>,
}

/// Builds a program's kernels, and loads its weights on a device.
pub fn open(
    device: &Arc<dyn Device>,
    program: &Program,
    limits: &Limits,
    options: &Options,
) -> Result<Box<dyn Backend>> {
    load(device, Cores::new(options.threads, options.isa)?, program, limits, options).map(Loaded::start)
}

/// A backend whose experts in RAM are not pinned yet. They may take all that the driver pins, so they wait until every
/// backend of an engine has its buffers.
pub struct Loaded {
    backend: GpuBackend,
    pin_experts: bool,
}

impl Loaded {
    /// The backend, with its experts pinned as far as the options and the driver allow.
    pub fn start(self) -> Box<dyn Backend> {
        let Self { mut backend, pin_experts } = self;
        if pin_experts {
            backend.tiers.pin_experts(&*backend.setup.device);
        }
        Box::new(backend)
    }
}

/// All of [`open`] but the pinning of experts, with threads that other backends may have too.
pub fn load(
    device: &Arc<dyn Device>,
    cores: Cores,
    program: &Program,
    limits: &Limits,
    options: &Options,
) -> Result<Loaded> {
    program.validate()?;
    let (gpu, workspace) = (device.gpu(), Frame::prompt_bytes(program, limits, limits.span).max(options.guest_bytes));
    let sizes = Layout::new(program, limits, gpu.largest_allocation, &[], Address::NULL);
    let fixed = sizes.pieces.iter().map(|&bytes| vram(&**device, bytes)).collect::<Result<Vec<_>>>()?;
    let (bases, host): (Vec<_>, _) =
        (fixed.iter().map(|piece| piece.address).collect(), Pinned::new(&**device, sizes.host.bytes)?);
    let layout = Layout::new(program, limits, gpu.largest_allocation, &bases, host.address());
    let arena = Arena::new(&**device, &layout, limits, options, workspace)?;
    let least_room = arena.least_room(workspace)?;
    let lacking = layout.experts.total() - layout.experts.slots_in(least_room).min(options.vram_slots);
    let tiered = lacking > 0;
    let form = match options.step_form {
        Some(StepForm::Whole) if !gpu.may_wait => {
            let name = &gpu.name;
            return Err(Error::Refused(format!(
                "--decode-step whole cannot be used: no kernel may wait for the host on {name} here"
            )));
        }
        _ if !tiered => StepForm::Whole,
        Some(form) => form,
        None if gpu.may_wait && options.ram_slots >= lacking => StepForm::Whole,
        None => StepForm::Cut,
    };

    let mut executor = Executor::new(device)?;
    executor.load(&lower::launches(program, limits, gpu, tiered, false))?;
    executor.queue.clear(layout.sequences.start, layout.bytes - layout.weight_bytes)?;
    upload_weights(&**device, program, &layout.weights, options.threads, &*executor.queue)?;
    executor.finish()?;
    let mut backend = GpuBackend {
        steps: steps::Steps::new(form),
        executor,
        tiers: Tiers::load(&**device, &layout, limits, options, arena.space.clone(), arena.room(0)?, tiered)?,
        arena,
        fixed,
        host,
        runner: ExpertRunner::on(cores),
        outbox: outbox::Outbox::new(&**device, program, limits)?,
        waiter: patience::Waiter::default(),
        sequences: vec![Recurrence::default(); limits.sequences],
        last: None,
        certain_hits: 0,
        setup: Setup {
            program: program.clone(),
            limits: limits.clone(),
            layout,
            device: device.clone(),
            tiered,
            options: options.clone(),
        }
        .into(),
    };
    backend.steps.record_ahead(backend.setup.target(), &mut backend.executor)?;
    Ok(Loaded { backend, pin_experts: options.pin_experts })
}

impl GpuBackend {
    fn run_batch(&mut self, stage: StageId, batch: &Batch, tap: Option<Tap>) -> Result<()> {
        let setup = self.setup.clone();
        batch.check(&setup.program[stage], &setup.limits)?;
        let (mut sequences, mut segments, mut rows) = (self.sequences.clone(), Vec::new(), 0);
        for segment in batch.segments {
            let mut words = args::Segment::new(segment, rows);
            if setup.program[stage].is_recurrent() {
                let Recurrence { progress, held } = &mut sequences[segment.slot];
                (words.replay, words.held) =
                    (progress.advance(segment)?, if segment.position == 0 { 0 } else { *held });
                *held = if batch.kind == BatchKind::Decode { words.firm } else { 0 };
            }
            segments.push(words);
            rows += segment.rows;
        }

        self.finish()?;
        self.grow(&segments.iter().map(|segment| (segment.slot, segment.position + segment.rows)).collect::<Vec<_>>())?;
        (self.sequences, self.last) = (sequences, None);
        let frame = match batch.kind {
            BatchKind::Decode => {
                self.decode(&setup, stage, batch, segments, tap).map(|()| setup.layout.decode.clone())?
            }
            BatchKind::Prompt => {
                self.prompt(&setup, stage, batch, segments[0], tap).inspect_err(|_| self.tiers.abandon_prompt())?
            }
        };
        self.last = Some(Last { stage, frame, rows, scored: 0..0 });
        Ok(())
    }

    /// Gives each of some sequences pages for a number of cells.
    fn grow(&mut self, needs: &[(usize, usize)]) -> Result<()> {
        let Setup { layout, device, .. } = &*self.setup;
        self.arena.grow(needs, layout, &*self.executor.queue, |bytes| self.tiers.pin(&**device, bytes))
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

impl Backend for GpuBackend {
    fn run(&mut self, stage: StageId, batch: &Batch) -> Result<()> {
        self.run_batch(stage, batch, None)
    }

    fn trace(&mut self, stage: StageId, batch: &Batch, tap: Tap) -> Result<()> {
        batch.check_traceable(&self.setup.limits)?;
        self.run_batch(stage, batch, Some(tap))
    }

    fn roundings(&self) -> Roundings {
        Roundings { int8_products: true, q8_0_queries: false, half_attention: true }
    }

    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        self.score(rows)
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let ((logits, vocabulary), pinned) = (self.logits_of(row)?, self.setup.layout.host.logits);
        self.executor.queue.copy(pinned, logits, 4 * vocabulary)?;
        self.finish().map(|()| self.host.slice(pinned, vocabulary).to_vec())
    }

    fn sift(&mut self, row: usize, sieve: &Sieve) -> Result<Sifted> {
        self.sift_row(row, sieve)
    }

    fn finish(&mut self) -> Result<()> {
        self.executor.finish()?;
        self.tiers.note_prompt(&self.setup.layout, &mut self.host)
    }

    fn read(&mut self, buffer: Buffer) -> Result<Vec<f32>> {
        let (setup, last) = (&self.setup, self.last()?);
        let (view, rows) = (last.frame.buffers[buffer.index()], last.rows);
        let values = match (last.frame.kind, setup.program[buffer].lifetime, &mut self.outbox) {
            (BatchKind::Decode, Lifetime::Stream, Some(outbox)) => outbox.fetch(view, rows, &mut self.executor)?,
            (BatchKind::Prompt, Lifetime::Local, _) => self.download(view, rows.min(setup.limits.chunk))?,
            _ => self.download(view, rows)?,
        };
        self.finish().map(|()| values)
    }

    fn release(&mut self, slot: usize, cells: usize) -> Result<()> {
        self.enter(slot).map(|()| self.arena.release(slot, cells))
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        self.enter(slot)?;
        if let held @ 1.. = std::mem::take(&mut self.sequences[slot].held) {
            let launches = self.setup.target().catch_up(slot, held);
            launches.iter().try_for_each(|launch| self.executor.launch(launch, BatchKind::Prompt, 0))?;
        }
        let sequences = &self.setup.layout.sequences;
        let mut saved = strata_system::zeroed_bytes(Progress::BYTES + sequences.saved_bytes);
        let (progress, state) = saved.split_at_mut(Progress::BYTES);
        progress.copy_from_slice(&self.sequences[slot].progress.to_bytes());
        self.executor.queue.download(state, sequences.start + slot * sequences.slot_bytes).map(|()| saved)
    }

    fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()> {
        self.enter(slot)?;
        let sequences = &self.setup.layout.sequences;
        let parts = saved.split_first_chunk().filter(|(_, state)| state.len() == sequences.saved_bytes);
        let foreign = || Error::Refused(format!("a saved state of {} bytes is not this model's", saved.len()));
        let (&progress, state) = parts.ok_or_else(foreign)?;
        let position = (!self.setup.program.states.is_empty()).then_some(position);
        self.sequences[slot] = Recurrence { progress: Progress::from_bytes(progress, position)?, held: 0 };
        self.executor.queue.upload(sequences.start + slot * sequences.slot_bytes, state)
    }

    fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()> {
        self.enter(slot)?;
        let mut parts = self.arena.parts(slot, first, self.page_count(out.len())?)?.into_iter();
        parts.try_for_each(|(address, range)| self.executor.queue.download(&mut out[range], address))
    }

    fn load_pages(&mut self, slot: usize, first: usize, pages: &[u8]) -> Result<()> {
        self.enter(slot)?;
        let count = self.page_count(pages.len())?;
        if first + count > self.setup.layout.pages_per_slot {
            return Err(Error::Refused(format!("{count} pages from page {first} lie beyond the context")));
        }
        // New pages may lie where the last prompt's workspace was.
        self.last = None;
        self.grow(&[(slot, (first + count) * PAGE_CELLS)])?;
        let queue = &*self.executor.queue;
        self.tiers.fit(self.arena.room(0)?, queue)?;
        let mut parts = self.arena.parts(slot, first, count)?.into_iter();
        parts.try_for_each(|(address, range)| queue.upload(address, &pages[range]))
    }

    fn host(&mut self, _: usize, program: &Program, limits: &Limits, work: strata_ops::Guest) -> Result<()> {
        work(&mut *self.load_guest(program, limits)?)
    }

    fn counters(&mut self) -> ExpertCounters {
        let (counters, certain) = (self.tiers.counters(), self.certain_hits);
        let repeated_steps = self.steps.repeated();
        ExpertCounters {
            lookups: counters.lookups + certain,
            hits: counters.hits + certain,
            repeated_steps,
            ..counters
        }
    }

    fn save_expert_profile(&mut self) -> Result<()> {
        self.tiers.save_profile()
    }

    fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        self.finish()?;
        self.steps.forget();
        let stamps = on.then(|| self.tiers.pin(&*self.setup.device, PROFILE_BYTES)).transpose()?;
        self.executor.profile(stamps)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        // The range must be well beyond any L2 cache. A small model has none so large, and leaves room for one.
        const BYTES: usize = 512 << 20;
        self.finish()?;
        let own =
            [(self.fixed[0].address, self.setup.layout.pieces[0]), self.arena.space.longest_below(self.arena.room(0)?)];
        match own.into_iter().find(|&(_, bytes)| bytes >= BYTES) {
            Some((address, bytes)) => self.executor.read_rate(address, bytes.min(4 * BYTES)),
            None => self.executor.read_rate(vram(&*self.setup.device, BYTES)?.address, BYTES),
        }
    }
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        // Queued work may still use the memory. If the device has failed, there is none.
        self.finish().ok();
    }
}
