//! A queue gathers commands, and submits them to one of the device's engines. A timeline counts its submissions.

use super::commands::Commands;
use super::{Buffer, Context, Dispatch, failed, lock};
use ash::vk;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use strata_gpu::kernel::{Args, Launch};
use strata_gpu::{Address, Handle, Queued};
use strata_ops::Result;

/// The commands that are submitted unasked, so that the GPU works while more are recorded.
const BATCH: usize = 48;

/// The pinned RAM that other RAM passes through.
const STAGING_BYTES: usize = 8 << 20;

/// How long a wait spins before it sleeps in the driver, from which a thread wakes late.
const SPIN: Duration = Duration::from_millis(5);

/// Calls its last argument with each dispatch of a launch, given the launch's function.
pub type Dispatches = fn(&Handle, &Launch, &mut dyn FnMut(Dispatch) -> Result<()>) -> Result<()>;

struct Timeline {
    raw: vk::Semaphore,
    context: Arc<Context>,
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: every submission that uses it keeps it.
        unsafe { self.context.raw.destroy_semaphore(self.raw, None) };
    }
}

/// A submission, by its number.
#[derive(Clone)]
struct Fence(Arc<Timeline>, u64);

/// What a submission keeps until it has ended.
struct Submission {
    number: u64,
    commands: Vec<Arc<Commands>>,
    _waits: Vec<Fence>,
}

struct State {
    timeline: Arc<Timeline>,
    /// A queue has the engine that only copies, until it is given anything else.
    engine: usize,
    open: Option<Commands>,
    waits: Vec<Fence>,
    submitted: u64,
    running: VecDeque<Submission>,
    staging: Option<Buffer>,
    staged_bytes: usize,
}

impl State {
    fn submit(&mut self, recording: Option<Arc<Commands>>) -> Result<()> {
        let commands: Vec<_> = self.open.take().map(Commands::end).transpose()?.into_iter().chain(recording).collect();
        if commands.is_empty() {
            return Ok(());
        }
        let (context, waits) = (&self.timeline.context, std::mem::take(&mut self.waits));
        let (awaited, values): (Vec<_>, Vec<_>) = waits.iter().map(|fence| (fence.0.raw, fence.1)).unzip();
        let (stages, buffers) = (
            vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()],
            commands.iter().map(|it| it.raw).collect::<Vec<_>>(),
        );
        let (own, number) = ([self.timeline.raw], [self.submitted + 1]);
        let mut numbers =
            vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&values).signal_semaphore_values(&number);
        let submission = vk::SubmitInfo::default()
            .wait_semaphores(&awaited)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&buffers)
            .signal_semaphores(&own)
            .push_next(&mut numbers);
        let queue = lock(&context.engines[self.engine].queue);
        // SAFETY: the engine is locked, and all that the submission names is kept until it has ended.
        unsafe { context.raw.queue_submit(*queue, &[submission], vk::Fence::null()) }
            .map_err(failed("vkQueueSubmit"))?;
        self.submitted += 1;
        self.running.push_back(Submission { number: self.submitted, commands, _waits: waits });
        Ok(())
    }

    /// Lets go of what has ended, and says whether that is all.
    fn poll(&mut self) -> Result<bool> {
        if self.running.is_empty() {
            return Ok(true);
        }
        // SAFETY: the semaphore is live.
        let reached = unsafe { self.timeline.context.raw.get_semaphore_counter_value(self.timeline.raw) };
        // Some drivers tell of a lost device by raising every timeline as far as it goes.
        let reached = reached
            .and_then(|value| if value > self.submitted { Err(vk::Result::ERROR_DEVICE_LOST) } else { Ok(value) });
        let reached = reached.map_err(failed("vkGetSemaphoreCounterValue"))?;
        while let Some(ended) = self.running.pop_front_if(|submission| submission.number <= reached) {
            ended.commands.iter().try_for_each(|commands| commands.read_stamps())?;
        }
        Ok(self.running.is_empty())
    }

    fn finish(&mut self) -> Result<()> {
        self.submit(None)?;
        let (start, own, number) = (Instant::now(), [self.timeline.raw], [self.submitted]);
        while !self.poll()? {
            let context = &self.timeline.context;
            if context.spins && start.elapsed() < SPIN {
                std::hint::spin_loop();
            } else {
                // SAFETY: the semaphore is live. The wait ends if the device is lost.
                let waited = unsafe {
                    context
                        .raw
                        .wait_semaphores(&vk::SemaphoreWaitInfo::default().semaphores(&own).values(&number), u64::MAX)
                };
                waited.map_err(failed("vkWaitSemaphores"))?;
            }
        }
        self.staged_bytes = 0;
        Ok(())
    }

    fn move_to_kernels(&mut self) -> Result<()> {
        if self.engine != 0 {
            self.finish()?;
            self.engine = 0;
        }
        Ok(())
    }

    fn add(&mut self, record: impl FnOnce(&mut Commands) -> Result<()>) -> Result<()> {
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(Commands::new(&self.timeline.context, self.engine)?),
        };
        record(open)?;
        if open.count >= BATCH { self.submit(None).and_then(|()| self.poll().map(drop)) } else { Ok(()) }
    }

    /// Room in the staging buffer, which is not handed out again before all queued work has ended.
    fn stage(&mut self, bytes: usize) -> Result<(Address, *mut u8)> {
        if self.staged_bytes + bytes > STAGING_BYTES {
            self.finish()?;
        }
        let staging = match &mut self.staging {
            Some(staging) => staging,
            none => none.insert(Buffer::host(&self.timeline.context, STAGING_BYTES)?),
        };
        let at = self.staged_bytes;
        self.staged_bytes += bytes.next_multiple_of(64);
        Ok((staging.address() + at, staging.pointer().wrapping_add(at)))
    }
}

pub struct Queue {
    state: Mutex<State>,
    dispatches: Dispatches,
    context: Arc<Context>,
}

impl Queue {
    pub fn new(context: &Arc<Context>, dispatches: Dispatches) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the device is live.
        let raw =
            unsafe { context.raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None) };
        let state = State {
            timeline: Timeline { raw: raw.map_err(failed("vkCreateSemaphore"))?, context: context.clone() }.into(),
            engine: context.engines.len() - 1,
            open: None,
            waits: Vec::new(),
            submitted: 0,
            running: VecDeque::new(),
            staging: None,
            staged_bytes: 0,
        };
        Ok(Self { state: state.into(), dispatches, context: context.clone() })
    }

    /// Queues a dispatch that is no launch's.
    pub fn dispatch(&self, dispatch: Dispatch) -> Result<()> {
        self.add_kernel(|commands| commands.dispatch(dispatch))
    }

    fn add_kernel(&self, record: impl FnOnce(&mut Commands) -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.move_to_kernels()?;
        state.add(record)
    }

    fn record_launch(&self, commands: &mut Commands, Queued { function, launch, .. }: Queued) -> Result<()> {
        match &launch.args {
            Args::Stamp(stamp) => commands.stamp(stamp.time),
            _ => (self.dispatches)(function, launch, &mut |dispatch| commands.dispatch(dispatch)),
        }
    }
}

impl strata_gpu::Queue for Queue {
    fn clear(&self, to: Address, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.add_kernel(|commands| commands.clear(to, bytes)) }
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { lock(&self.state).add(|commands| commands.copy(to, from, bytes)) }
    }

    fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        if let Some(pinned) = self.context.buffers.pinned(from) {
            return self.copy(to, pinned, from.len());
        }
        let mut state = lock(&self.state);
        from.chunks(STAGING_BYTES).enumerate().try_for_each(|(index, piece)| {
            let (staged, pointer) = state.stage(piece.len())?;
            // SAFETY: the room is this call's.
            unsafe { pointer.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            state.add(|commands| commands.copy(to + index * STAGING_BYTES, staged, piece.len()))
        })
    }

    fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        let mut state = lock(&self.state);
        to.chunks_mut(STAGING_BYTES).enumerate().try_for_each(|(index, piece)| {
            let (staged, pointer) = state.stage(piece.len())?;
            state.add(|commands| commands.copy(staged, from + index * STAGING_BYTES, piece.len()))?;
            // SAFETY: the copy has ended, and the queue is still locked.
            state.finish().map(|()| unsafe { pointer.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) })
        })
    }

    fn launch(&self, launch: Queued) -> Result<()> {
        self.add_kernel(|commands| self.record_launch(commands, launch))
    }

    fn record(&self, launches: &[Queued]) -> Result<Handle> {
        let mut commands = Commands::new(&self.context, 0)?;
        launches.iter().try_for_each(|&launch| self.record_launch(&mut commands, launch))?;
        commands.end().map(Handle::new)
    }

    fn replay(&self, recording: &Handle) -> Result<()> {
        let mut state = lock(&self.state);
        state.move_to_kernels()?;
        state.submit(Some(recording.get::<Arc<Commands>>().clone()))
    }

    fn fence(&self) -> Result<Handle> {
        let mut state = lock(&self.state);
        state.submit(None).map(|()| Handle::new(Fence(state.timeline.clone(), state.submitted)))
    }

    fn wait_for(&self, fence: &Handle) -> Result<()> {
        let mut state = lock(&self.state);
        state.submit(None).map(|()| state.waits.push(fence.get::<Fence>().clone()))
    }

    fn flush(&self) -> Result<bool> {
        let mut state = lock(&self.state);
        state.submit(None).and_then(|()| state.poll())
    }

    fn finish(&self) -> Result<()> {
        lock(&self.state).finish()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // What was never submitted may name memory that is gone. If the device has failed, nothing runs.
        let mut state = lock(&self.state);
        state.open = None;
        state.finish().ok();
    }
}
