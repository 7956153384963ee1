//! Continuous batching, on the engine's own thread.
//!
//! Each turn admits what has a slot, moves a part of a conversation to or from disk, reads one batch of one prompt,
//! and decodes one step for every request that is past its prompt. While any decodes, a batch is [kept short](stall),
//! and a prompt of several batches leaves a fifth of the time to decoding.

mod admit;
mod decode;
mod feed;
mod prompt;
mod scores;
mod stall;
mod task;

use self::scores::ScoreCache;
use self::stall::StallLimit;
pub(crate) use self::task::Task;
use self::task::guarded;
use crate::conversations::{Conversations, Disk, History, Restore};
use crate::drafts::Pacer;
use crate::images::Encoder;
use crate::ngram_table::NgramTable;
use crate::plan::Layout;
use crate::{Error, ExpertStats, OpTime, Result, Stats, Token};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use strata_models::Model;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Backend, Choice};
use strata_system::MappedFile;

const COUNTERS_INTERVAL: Duration = Duration::from_secs(1);

/// Work for the engine's thread.
pub(crate) enum Job {
    Request(Box<Task>),
    /// Runs when no request is active.
    Call(Box<dyn FnOnce(&mut Scheduler) + Send>),
}

/// What other threads read.
pub(crate) struct Shared {
    files: Vec<Arc<MappedFile>>,
    stats: Mutex<Stats>,
    /// Why no request can be answered any more.
    pub(crate) fault: OnceLock<Error>,
}

impl Shared {
    pub(crate) fn new(files: Vec<Arc<MappedFile>>) -> Self {
        Self { files, stats: Mutex::default(), fault: OnceLock::new() }
    }

    /// Stops the engine if one of the model's files has changed, since its weights are then those of no model.
    pub(crate) fn check_files(&self) -> Result<()> {
        let stop = |change| self.fault.get_or_init(|| Error::Stopped(format!("{change}; load it again"))).clone();
        self.files.iter().try_for_each(|file| file.check()).map_err(stop)
    }

    pub(crate) fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request that has a slot.
struct Active {
    task: Task,
    slot: usize,
    /// The tokens that the slot holds.
    held: usize,
    /// Where the last prompt among them ends. Until a batch is read, that is the earlier turn's.
    prompt: usize,
    /// The checkpoints still to save.
    checkpoints: VecDeque<usize>,
}

impl Active {
    fn is_reading(&self) -> bool {
        self.held < self.task.summary.prompt_tokens
    }

    fn is_at_a_checkpoint(&self) -> bool {
        self.checkpoints.front() == Some(&self.held)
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
    scores: ScoreCache,
    /// One for each number of sequences in a step.
    pacers: Vec<Pacer>,
    stall_limit: StallLimit,
    /// Until then, requests that decode have the model to themselves.
    decodes_until: Instant,
    queue: VecDeque<Job>,
    /// The request whose slot is being emptied to disk, or filled from there.
    restoring: Option<(Task, Restore)>,
    active: Vec<Active>,
    /// The steps that the earlier stages have begun, oldest first.
    under_way: VecDeque<decode::Drafted>,
    /// What the disk gets of the next turn.
    disk_time: Duration,
    shared: Arc<Shared>,
    counted: Instant,
}

impl Scheduler {
    pub(crate) fn new(
        backend: Box<dyn Backend>,
        model: Model,
        ngram_table: Option<NgramTable>,
        layout: Layout,
        end_tokens: Vec<Token>,
        disk: Option<Disk>,
        shared: Arc<Shared>,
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
            scores: ScoreCache::default(),
            pacers: vec![Pacer::new(); plan.parallel],
            stall_limit: StallLimit::default(),
            decodes_until: Instant::now(),
            backend,
            encoder: model.vision.clone().zip(layout.encoder.as_ref()).map(|(vision, at)| Encoder::new(vision, at)),
            model,
            ngram_table,
            layout,
            end_tokens,
            queue: VecDeque::new(),
            restoring: None,
            active: Vec::new(),
            under_way: VecDeque::new(),
            disk_time: Duration::ZERO,
            shared,
            counted: Instant::now(),
        };
        scheduler.publish(true);
        scheduler
    }

    /// Works until the sender of `jobs` is dropped, which cancels all that is left.
    pub(crate) fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            let idle = self.active.is_empty() && self.queue.is_empty() && !self.waits_for_disk();
            match if idle { jobs.recv().map_err(TryRecvError::from) } else { jobs.try_recv() } {
                Ok(job) => self.queue.push_back(job),
                Err(TryRecvError::Empty) => self.turn(),
                Err(TryRecvError::Disconnected) => break,
            }
        }
        (0..self.under_way.len()).for_each(|_| self.end_a_step());
        self.use_disk(Duration::MAX);
        self.retire(|_| true);
        let saved = self
            .conversations
            .close(&mut *self.backend)
            .map_err(|cause| Error::Failed(format!("cannot park the conversations that the sequences hold: {cause}")));
        for error in [saved.err(), self.backend.save_expert_profile().err().map(Into::into)].into_iter().flatten() {
            tracing::warn!("{error}");
        }
    }

    /// See [`Engine::profile`](crate::Engine::profile).
    pub(crate) fn profile(&mut self, on: bool) -> Result<Vec<OpTime>> {
        let mut times = self.backend.profile(on)?;
        if let Some(encoder) = &mut self.encoder {
            times.extend(encoder.profile(on));
        }
        Ok(times.into_iter().map(OpTime::new).collect())
    }

    /// The choices of some rows of the last batch, if they can be trusted.
    fn head(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        // The batch has read all that it takes from the files, and a GPU is still at work, so this costs it no time.
        self.shared.check_files()?;
        Ok(self.backend.head(rows)?)
    }

    fn turn(&mut self) {
        self.admit();
        self.use_disk(self.disk_time);
        // While both have work, the disk and the model get the same time.
        let started = self.waits_for_disk().then(Instant::now);
        self.read_a_prompt();
        self.retire(Task::is_over);
        self.decode_a_step();
        self.retire(Task::is_over);
        self.disk_time = started.map_or(Duration::ZERO, |started| started.elapsed());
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
        let (mut closed, busy) = (Vec::new(), self.slots_under_way());
        let ended: Vec<_> =
            self.active.extract_if(.., |active| over(&active.task) && !busy.contains(&active.slot)).collect();
        for Active { task, slot, held, prompt, .. } in ended {
            let keep = task.request.cache_prompt && !matches!(task.outcome, Some(Err(_)));
            let history = keep.then(|| History { tokens: task.images.marked(&task.request.tokens[..held]), prompt });
            self.free(slot, history);
            closed.push(task);
        }
        while let Some(index) = self.queue.iter().position(|job| matches!(job, Job::Request(task) if over(task))) {
            if let Some(Job::Request(task)) = self.queue.remove(index) {
                self.shared.stats().queued -= 1;
                closed.push(*task);
            }
        }
        self.publish(!closed.is_empty());
        closed.into_iter().for_each(|task| self.close(task));
    }

    /// Makes a slot idle, with what it now holds, or empty.
    fn free(&mut self, slot: usize, history: Option<History>) {
        let ended = guarded("the engine", || self.conversations.end(&mut *self.backend, slot, history));
        match ended.map_err(|error| self.diagnose(error)) {
            Ok(()) | Err(Error::Stopped(_)) => {}
            Err(error) => tracing::warn!("cannot free a sequence: {error}"),
        }
    }

    fn close(&mut self, mut task: Task) {
        task.outcome = task.outcome.map(|outcome| outcome.map_err(|error| self.diagnose(error)));
        task.close();
    }

    /// After a failure, finds out whether the files and the device can still be used. If not, that is the error from now
    /// on.
    pub(crate) fn diagnose(&mut self, error: Error) -> Error {
        if let Err(change) = self.shared.check_files() {
            return change;
        }
        // The first wait may only report what went wrong in the last batch.
        let mut wait = || guarded("the engine", || Ok(self.backend.finish()?));
        match wait().or_else(|_| wait()) {
            Ok(()) => error,
            Err(cause) => self.shared.fault.get_or_init(|| Error::Stopped(cause.to_string())).clone(),
        }
    }

    /// Reading the experts' counters may wait for the device, so that is done seldom unless `exact` asks for it.
    fn publish(&mut self, exact: bool) {
        let experts = (exact || self.counted.elapsed() > COUNTERS_INTERVAL).then(|| {
            self.counted = Instant::now();
            ExpertStats::new(self.backend.counters())
        });
        let pages = self.active.iter().map(|active| active.held.div_ceil(PAGE_CELLS)).sum::<usize>();
        let mut stats = self.shared.stats();
        stats.active = self.active.len();
        stats.kv_bytes = (pages + self.conversations.idle_pages()) * PAGE_CELLS * self.layout.plan.kv_bytes_per_token;
        stats.parked_bytes = self.conversations.bytes();
        stats.experts = experts.unwrap_or(stats.experts);
    }
}
