//! From the queue to a slot, and the disk's share of a turn.

use super::scores::shared;
use super::task::guarded;
use super::{Active, Job, Scheduler, Task};
use crate::conversations::{Restore, Start, checkpoint_positions};
use crate::{Result, Token};
use std::time::{Duration, Instant};

impl Scheduler {
    /// Whether a conversation is on its way to or from disk. No other request is admitted meanwhile.
    pub(super) fn waits_for_disk(&self) -> bool {
        self.restoring.is_some() || self.conversations.is_writing()
    }

    pub(super) fn admit(&mut self) {
        while !self.waits_for_disk()
            && let Some(job) = self.queue.pop_front()
        {
            match job {
                Job::Request(task) if self.active.len() < self.layout.plan.parallel => self.begin(*task),
                Job::Call(call) if self.active.is_empty() => call(self),
                job => return self.queue.push_front(job),
            }
        }
    }

    /// Writes or reads one record, and more until `time` has passed.
    pub(super) fn use_disk(&mut self, time: Duration) {
        let started = Instant::now();
        while self.waits_for_disk() {
            let write = || {
                self.conversations.write_next(&mut *self.backend);
                Ok(())
            };
            guarded("parking a conversation", write).unwrap_or_else(|error| tracing::warn!("{error}"));
            if let Some((task, restore)) = self.restoring.take() {
                self.proceed(task, restore);
            }
            if started.elapsed() >= time {
                break;
            }
        }
    }

    fn begin(&mut self, mut task: Task) {
        task.summary.queue_seconds = task.age();
        if task.is_over() {
            self.shared.stats().queued -= 1;
            return self.close(task);
        }
        if let (Some(alternatives), true) = (task.request.prompt_logprobs, task.request.cache_prompt) {
            task.scores = self.scores.known(&task.images.marked(&task.request.tokens), alternatives);
        }
        let restore = self.conversations.begin(reusable(&task));
        self.proceed(task, restore);
    }

    fn proceed(&mut self, mut task: Task, mut restore: Restore) {
        let ready = guarded("the engine", || {
            let start = self.conversations.proceed(&mut *self.backend, &mut restore)?;
            start.map(|start| self.fork(&task, start)).transpose()
        });
        match ready {
            Ok(None) => self.restoring = Some((task, restore)),
            Ok(Some(start)) => self.start(task, start),
            Err(error) => {
                self.free(restore.slot(), None);
                self.conversations.abandon(restore);
                self.shared.stats().queued -= 1;
                task.outcome = Some(Err(error));
                self.close(task);
            }
        }
    }

    /// Takes more of the prompt from the active request that has read most of it, if any has.
    fn fork(&mut self, task: &Task, start: Start) -> Result<Start> {
        let Some(prompt) = reusable(task) else { return Ok(start) };
        let donors = self.active.iter().filter(|active| active.task.request.cache_prompt && !active.task.is_over());
        let offers = donors.map(|Active { task, slot, prompt: read, .. }| {
            (shared(&task.images.marked(&task.request.tokens[..*read]), &prompt[..prompt.len() - 1]), *slot)
        });
        let Some((shared, donor)) = offers.max() else { return Ok(start) };
        self.conversations.fork(&mut *self.backend, start, donor, shared)
    }

    fn start(&mut self, mut task: Task, start: Start) {
        let (request, mut checkpoints) = (&task.request, Vec::new());
        if request.cache_prompt && self.conversations.takes_checkpoints() {
            let (length, span) = (request.tokens.len(), self.layout.limits.span);
            checkpoints =
                checkpoint_positions(&start, length, &request.boundaries, span, self.layout.checkpoint_spacing);
            checkpoints.iter_mut().for_each(|at| *at = task.images.mutual(*at).map_or(*at, |cells| cells.start));
            checkpoints.retain(|&at| at >= start.position);
            checkpoints.dedup();
        }
        task.summary.cached_tokens = start.position;
        let mut stats = self.shared.stats();
        stats.queued -= 1;
        stats.active += 1;
        stats.cached_tokens += start.position as u64;
        drop(stats);
        task.report(start.position);
        let Start { slot, position: held, prompt, .. } = start;
        self.active.push(Active { task, slot, held, prompt, checkpoints: checkpoints.into() });
    }
}

/// The start of a prompt, up to the first token whose logits are needed.
fn reusable(Task { request, images, scores, .. }: &Task) -> Option<Vec<Token>> {
    let length = if request.prompt_logprobs.is_some() { scores.len() + 1 } else { request.tokens.len() };
    request.cache_prompt.then(|| images.marked(&request.tokens[..length]))
}
