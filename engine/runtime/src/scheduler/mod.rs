//! Continuous batching, on the engine's own thread.
//!
//! Each turn admits what has a slot, reads one batch of one prompt, and decodes one step for every request that is
//! past its prompt.

mod decode;
mod feed;
mod prompt;
mod task;

pub(crate) use self::task::Task;
use self::task::guarded;
use crate::conversations::{Conversations, Disk, History, stops};
use crate::drafts::Pacer;
use crate::models::Model;
use crate::ngram_table::NgramTable;
use crate::pictures::Encoder;
use crate::plan::Layout;
use crate::{Event, OpTime, Result, Stats, Token};
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use strata_ops::Backend;
use strata_ops::kv::PAGE_CELLS;

const COUNTERS_INTERVAL: Duration = Duration::from_secs(1);

/// Work for the engine's thread.
pub(crate) enum Job {
    Request(Box<Task>),
    /// Runs when no request is active.
    Call(Box<dyn FnOnce(&mut Scheduler) + Send>),
}

/// The statistics that other threads read.
#[derive(Clone, Default)]
pub(crate) struct SharedStats(Arc<Mutex<Stats>>);

impl SharedStats {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Stats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request that has a slot.
struct Active {
    task: Task,
    slot: usize,
    /// The tokens that the slot holds.
    held: usize,
    /// The checkpoints still to save.
    stops: VecDeque<usize>,
}

impl Active {
    fn is_reading(&self) -> bool {
        self.held < self.task.summary.prompt_tokens
    }
}

pub(crate) struct Scheduler {
    pub(crate) backend: Box<dyn Backend>,
    encoder: Option<Encoder>,
    model: Model,
    ngram_table: Option<NgramTable>,
    layout: Layout,
    end_tokens: Vec<Token>,
    conversations: Conversations,
    /// One for each number of sequences in a step.
    pacers: Vec<Pacer>,
    queue: VecDeque<Job>,
    active: Vec<Active>,
    stats: SharedStats,
    counted: Instant,
}

impl Scheduler {
    pub(crate) fn new(
        (backend, encoder): (Box<dyn Backend>, Option<Encoder>),
        model: Model,
        ngram_table: Option<NgramTable>,
        layout: Layout,
        end_tokens: Vec<Token>,
        disk: Option<Disk>,
        stats: SharedStats,
    ) -> Self {
        let plan = &layout.plan;
        let page_bytes = plan.kv_bytes_per_token * PAGE_CELLS;
        let mut scheduler = Self {
            conversations: Conversations::new(
                plan.parallel,
                layout.park_bytes,
                page_bytes,
                model.program.is_stateful(),
                disk,
            ),
            pacers: vec![Pacer::new(); plan.parallel],
            backend,
            encoder,
            model,
            ngram_table,
            layout,
            end_tokens,
            queue: VecDeque::new(),
            active: Vec::new(),
            stats,
            counted: Instant::now(),
        };
        scheduler.publish(true);
        scheduler
    }

    /// Works until the sender of `jobs` is dropped, which cancels all that is left.
    pub(crate) fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            let idle = self.active.is_empty() && self.queue.is_empty();
            match if idle { jobs.recv().map_err(TryRecvError::from) } else { jobs.try_recv() } {
                Ok(job) => self.queue.push_back(job),
                Err(TryRecvError::Empty) => self.turn(),
                Err(TryRecvError::Disconnected) => break,
            }
        }
        self.retire(|_| true);
        let saved = self.conversations.close(&mut *self.backend);
        for error in [saved.err(), self.backend.save_expert_profile().err().map(Into::into)].into_iter().flatten() {
            tracing::warn!("{error}");
        }
    }

    /// See [`Engine::profile`](crate::Engine::profile).
    pub(crate) fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        let mut times = self.backend.profile(on)?;
        if let Some(encoder) = &mut self.encoder {
            times.extend(encoder.profile(on)?);
        }
        Ok(times)
    }

    fn turn(&mut self) {
        self.admit();
        self.read_a_prompt();
        self.retire(Task::is_over);
        self.decode_a_step();
        self.retire(Task::is_over);
    }

    fn admit(&mut self) {
        while let Some(job) = self.queue.pop_front() {
            match job {
                Job::Request(task) if self.active.len() < self.layout.plan.parallel => self.start(*task),
                Job::Call(call) if self.active.is_empty() => call(self),
                job => return self.queue.push_front(job),
            }
        }
    }

    fn start(&mut self, mut task: Task) {
        task.summary.queue_seconds = task.age();
        self.stats.lock().queued -= 1;
        if task.is_over() {
            return task.close();
        }
        let request = &task.request;
        let prompt = request.cache_prompt.then(|| task.pictures.marked(&request.tokens));
        let start = match guarded("the engine", || self.conversations.begin(&mut *self.backend, prompt.as_deref())) {
            Ok(start) => start,
            Err(error) => {
                task.outcome = Some(Err(error));
                return task.close();
            }
        };
        let mut checkpoints = Vec::new();
        if request.cache_prompt && self.conversations.takes_checkpoints() {
            let (length, span) = (request.tokens.len(), self.layout.limits.span);
            checkpoints = stops(&start, length, &request.boundaries, span, self.layout.checkpoint_spacing);
        }
        task.summary.cached_tokens = start.position;
        let mut stats = self.stats.lock();
        stats.active += 1;
        stats.cached_tokens += start.position as u64;
        drop(stats);
        task.emit(Event::Progress { cached: start.position, read: start.position });
        self.active.push(Active { task, slot: start.slot, held: start.position, stops: checkpoints.into() });
    }

    /// Runs `work` on the active requests that `chosen` picks. If it fails, they all do.
    fn work_on(
        &mut self,
        mut chosen: impl FnMut(&Active) -> bool,
        work: impl FnOnce(&mut Self, &mut [Active]) -> Result<()>,
    ) {
        let mut batch: Vec<_> = self.active.extract_if(.., |active| chosen(active)).collect();
        if !batch.is_empty()
            && let Err(error) = guarded("the engine", || work(self, &mut batch))
        {
            batch.iter_mut().for_each(|active| active.task.outcome = Some(Err(error.clone())));
        }
        self.active.append(&mut batch);
    }

    /// Closes the requests that are `over`, active or queued. The statistics count each before its caller hears of it.
    fn retire(&mut self, over: impl Fn(&Task) -> bool) {
        let mut closed = Vec::new();
        for Active { task, slot, held, .. } in self.active.extract_if(.., |active| over(&active.task)) {
            let keep = task.request.cache_prompt && !matches!(task.outcome, Some(Err(_)));
            let prompt = held.min(task.summary.prompt_tokens);
            let history = keep.then(|| History { tokens: task.pictures.marked(&task.request.tokens[..held]), prompt });
            if let Err(error) = self.conversations.end(&mut *self.backend, slot, history) {
                tracing::warn!("cannot free a sequence: {error}");
            }
            closed.push(task);
        }
        while let Some(index) = self.queue.iter().position(|job| matches!(job, Job::Request(task) if over(task))) {
            if let Some(Job::Request(task)) = self.queue.remove(index) {
                self.stats.lock().queued -= 1;
                closed.push(*task);
            }
        }
        self.publish(!closed.is_empty());
        closed.into_iter().for_each(Task::close);
    }

    /// Reading the experts' counters may wait for the device, so that is done seldom unless `exact` asks for it.
    fn publish(&mut self, exact: bool) {
        let experts = (exact || self.counted.elapsed() > COUNTERS_INTERVAL).then(|| {
            self.counted = Instant::now();
            self.backend.counters()
        });
        let pages = self.active.iter().map(|active| active.held.div_ceil(PAGE_CELLS)).sum::<usize>();
        let mut stats = self.stats.lock();
        stats.active = self.active.len();
        stats.kv_bytes = (pages + self.conversations.idle_pages()) * PAGE_CELLS * self.layout.plan.kv_bytes_per_token;
        stats.parked_bytes = self.conversations.bytes();
        stats.experts = experts.unwrap_or(stats.experts);
    }
}
