//! Reading prompts, and the logits of given tokens.

use super::feed::Piece;
use super::task::{Ends, check_finite, guarded};
use super::{Active, Scheduler};
use crate::drafts::Pacer;
use crate::images::Images;
use crate::{Finish, Result, Token};
use std::ops::{ControlFlow, Range};
use std::time::Instant;
use strata_ops::{BatchKind, Segment};

/// Between two batches of a prompt, the others decode for the time of the first divided by this.
const PROMPT_OVER_DECODE: u32 = 4;

impl Scheduler {
    /// Reads one batch for the request that has waited longest for one. A checkpoint takes RAM, so it waits until the
    /// disk is done.
    pub(super) fn read_a_prompt(&mut self) {
        if self.is_decoding() && Instant::now() < self.decodes_until {
            return;
        }
        let must_wait = |active: &Active| {
            self.waits_for_disk() && (active.is_at_a_checkpoint() || self.conversations.is_overfull())
        };
        let is_due = |active: &&Active| active.is_reading() && !active.task.is_over() && !must_wait(active);
        let slot = self.active.iter().find(is_due).map(|active| active.slot);
        self.work_on(|active| Some(active.slot) == slot, |this, batch| this.read(&mut batch[0]));
    }

    fn is_decoding(&self) -> bool {
        !self.active.iter().all(Active::is_reading)
    }

    /// The most rows of a batch that starts at `position`.
    fn batch_rows(&self, position: usize) -> usize {
        let limits = &self.layout.limits;
        match (self.is_decoding(), self.layout.streams) {
            (false, _) => self.layout.overlap.turn_rows(),
            // Each batch fetches most of the missing experts again, so a shorter one would take nearly as long.
            (true, true) => limits.chunk,
            (true, false) => limits.chunk.min(self.stall_limit.rows(position)),
        }
    }

    fn read(&mut self, active: &mut Active) -> Result<()> {
        self.pacers.iter_mut().for_each(Pacer::interrupted);
        if active.is_at_a_checkpoint() {
            active.checkpoints.pop_front();
            self.conversations.checkpoint(&mut *self.backend, active.slot, active.held)?;
            if self.conversations.is_overfull() {
                return Ok(());
            }
        }
        let (task, rows, started) = (&mut active.task, self.batch_rows(active.held), Instant::now());
        // A row that is scored costs a pass through the head, and a request can be cancelled only between batches.
        let rows = if task.request.prompt_logprobs.is_some() { rows.min(self.layout.limits.chunk) } else { rows };
        let length = task.summary.prompt_tokens;
        let mut range = active.held..active.checkpoints.front().copied().unwrap_or(length).min(active.held + rows);
        if let Some(encoder) = &mut self.encoder {
            range = task.images.turn(range, encoder);
            task.images.prepare(&range, encoder, &mut *self.backend)?;
        }
        // The head reaches only the rows of the last batch.
        let is_one = task.request.prompt_logprobs.is_some() || task.images.mutual(range.start).is_some();
        let batches = if is_one { vec![range.clone()] } else { self.layout.overlap.batches(range.clone()) };
        self.run_batches(active.slot, &task.request.tokens, &task.images, &batches)?;
        task.images.release(range.end);
        (active.held, active.prompt) = (range.end, range.end);
        self.shared.stats().prompt_tokens += range.len() as u64;
        if let Some(alternatives) = task.request.prompt_logprobs {
            self.score(task, &range, alternatives)?;
            if range.end == length {
                task.report(length);
            }
        }

        if range.end < length || task.request.max_tokens == 0 {
            self.backend.finish()?;
            self.shared.check_files()?;
            task.summary.prompt_seconds = task.age() - task.summary.queue_seconds;
            if range.end < length {
                task.report(range.end);
            } else {
                task.outcome = Some(Ok(Finish::Length));
            }
        } else {
            let row = batches[batches.len() - 1].len() - 1;
            let choice = self.head(row..row + 1)?[0];
            let ends = Ends { tokens: &self.end_tokens, context: self.layout.limits.context };
            let token = task.advance(&mut *self.backend, row, choice, ends);
            self.shared.stats().generated_tokens += u64::from(token.is_some());
        }
        self.stall_limit.learn(range.start, range.len(), started.elapsed());
        if range.end < length {
            self.decodes_until = Instant::now() + started.elapsed() / PROMPT_OVER_DECODE;
        }
        Ok(())
    }

    fn run_rows(&mut self, kind: BatchKind, slot: usize, tokens: &[Token], range: Range<usize>) -> Result<()> {
        let images = &Images::default();
        let segment = Segment { slot, position: range.start, rows: range.len(), tentative: 0 };
        self.run_pass(self.model.passes.main, kind, &[Piece { segment, tokens, images }], &tokens[range])
    }

    /// See [`Engine::logits`](crate::Engine::logits).
    pub(crate) fn logits(
        &mut self,
        tokens: &[Token],
        prompt: usize,
        first: usize,
        mut each: impl FnMut(usize, Vec<f32>) -> ControlFlow<()>,
    ) -> Result<()> {
        let restore = self.conversations.begin(None);
        let slot = restore.slot();
        let (span, head_rows) = (self.layout.limits.span, self.layout.limits.decode_rows);
        let scored = guarded("the engine", || {
            self.conversations.complete(&mut *self.backend, restore)?;
            let mut start = 0;
            while start < tokens.len() {
                let (kind, end) = if start < prompt {
                    (BatchKind::Prompt, prompt.min(start + span))
                } else {
                    (BatchKind::Decode, start + 1)
                };
                self.run_rows(kind, slot, tokens, start..end)?;
                for from in (first.max(start)..end).step_by(head_rows) {
                    let choices = self.head(from - start..end.min(from + head_rows) - start)?;
                    for (position, choice) in (from..).zip(choices) {
                        check_finite(choice, position)?;
                        if each(position, self.backend.logits(position - start)?).is_break() {
                            return Ok(());
                        }
                    }
                }
                start = end;
            }
            Ok(self.backend.finish()?)
        });
        self.free(slot, None);
        self.publish(true);
        scored
    }
}
