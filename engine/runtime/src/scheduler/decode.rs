//! One decode step: draft, verify, and keep the drafts that were right.

use super::feed::Piece;
use super::task::Ends;
use super::{Active, Scheduler};
use crate::drafts::Step;
use crate::{Result, Token};
use std::time::Instant;
use strata_ops::{BatchKind, ExpertCounters, Segment, StageId};

/// A sequence's known token, and its drafts.
type Window = Vec<Token>;

impl Active {
    /// Rows that start `ahead` of what the slot holds. All but the first may be taken back.
    fn piece(&self, ahead: usize, rows: usize) -> Piece<'_> {
        let segment = Segment { slot: self.slot, position: self.held + ahead, rows, tentative: rows - 1 };
        Piece { segment, tokens: &self.task.request.tokens, images: &self.task.images }
    }
}

/// A step whose drafts are made.
pub(super) struct Drafted {
    slots: Vec<usize>,
    windows: Vec<Window>,
    started: Instant,
    before: ExpertCounters,
}

impl Drafted {
    fn rows<'a>(&self, batch: &'a [Active]) -> (Vec<Piece<'a>>, Vec<Token>) {
        let pieces = batch.iter().zip(&self.windows).map(|(active, window)| active.piece(0, window.len()));
        (pieces.collect(), self.windows.concat())
    }
}

impl Scheduler {
    /// One step for every request that is past its prompt. With several stages they go in groups: while the last stage
    /// verifies one group's step, the earlier ones have begun the others'.
    pub(super) fn decode_a_step(&mut self) {
        let decoding = self.active.iter().filter(|active| !active.is_reading()).count();
        let groups = self.layout.overlap.groups.min(decoding);
        if groups <= 1 && self.under_way.is_empty() {
            let step = |this: &mut Self, batch: &mut [Active]| this.draft(batch).and_then(|it| this.verify(batch, it));
            return self.work_on(|active| !active.is_reading(), step);
        }
        for _ in 0..groups {
            if groups > 1 {
                (self.under_way.len()..groups).for_each(|_| self.begin_a_step(decoding.div_ceil(groups)));
            }
            self.end_a_step();
        }
    }

    /// The slots whose step has begun. Their stages are at different positions until it ends.
    pub(super) fn slots_under_way(&self) -> Vec<usize> {
        self.under_way.iter().flat_map(|step| &step.slots).copied().collect()
    }

    /// For at most so many of the requests that have none.
    fn begin_a_step(&mut self, most: usize) {
        let busy = self.slots_under_way();
        let is_due = |active: &&Active| !active.is_reading() && !active.task.is_over() && !busy.contains(&active.slot);
        let slots: Vec<_> = self.active.iter().filter(is_due).map(|active| active.slot).take(most).collect();
        self.work_on(
            |active| slots.contains(&active.slot),
            |this, batch| {
                let step = this.draft(batch)?;
                let (pieces, tokens) = step.rows(batch);
                this.announce_pass(BatchKind::Decode, &pieces, &tokens)?;
                this.under_way.push_back(step);
                Ok(())
            },
        );
    }

    /// Ends the step that began first, if any is under way.
    pub(super) fn end_a_step(&mut self) {
        let Some(step) = self.under_way.pop_front() else { return };
        let slots = step.slots.clone();
        // Requests that are worked on together keep their order.
        self.work_on(|active| slots.contains(&active.slot), |this, batch| this.verify(batch, step));
    }

    fn draft(&mut self, batch: &mut [Active]) -> Result<Drafted> {
        let (started, before) = (Instant::now(), self.expert_counters());
        let (drafting, limits, pacer) = (self.layout.drafting, &self.layout.limits, batch.len() - 1);
        let (context, most) = (limits.context, drafting.most.min(limits.decode_rows / batch.len() - 1));
        let wanted = if drafting.paced { self.pacers[pacer].choose(most) } else { most };
        let counts: Vec<_> = batch.iter().map(|active| wanted.min(active.task.room_for_drafts(context))).collect();
        let mut windows: Vec<Window> =
            batch.iter().map(|active| vec![active.task.request.tokens[active.held]]).collect();
        if let Some(stage) = self.model.passes.draft {
            self.draft_with_block(stage, batch, &counts, &mut windows)?;
        } else {
            for ((Active { task, .. }, window), &count) in batch.iter_mut().zip(&mut windows).zip(&counts) {
                window.extend(task.lookup.draft(&task.request.tokens, count));
            }
        }
        Ok(Drafted { slots: batch.iter().map(|active| active.slot).collect(), windows, started, before })
    }

    fn verify(&mut self, batch: &mut [Active], step: Drafted) -> Result<()> {
        let (pieces, tokens) = step.rows(batch);
        self.run_pass(self.model.passes.main, BatchKind::Decode, &pieces, &tokens)?;
        let choices = self.head(0..tokens.len())?;

        let (Drafted { windows, started, before, .. }, pacer) = (step, batch.len() - 1);
        let ends = Ends { tokens: &self.end_tokens, context: self.layout.limits.context };
        let (mut first_row, mut generated, mut all_accepted) = (0, 0, 0);
        for (Active { task, held, .. }, window) in batch.iter_mut().zip(&windows) {
            let (drafts, mut accepted) = (&window[1..], 0);
            // A row counts only if every draft before it is the very token that was chosen in its place.
            while let Some(token) =
                task.advance(&mut *self.backend, first_row + accepted, choices[first_row + accepted], ends)
            {
                *held += 1;
                generated += 1;
                if task.is_over() || drafts.get(accepted) != Some(&token) {
                    break;
                }
                accepted += 1;
            }
            first_row += window.len();
            all_accepted += accepted;
            task.summary.drafted += drafts.len();
            task.summary.accepted += accepted;
            self.pacers[pacer].verified(drafts.len(), accepted);
        }
        let longest = windows.iter().map(Vec::len).max().unwrap_or(1);
        let (seconds, after) = (started.elapsed().as_secs_f64(), self.expert_counters());
        let [lookups, hits] = [after.lookups - before.lookups, after.hits - before.hits].map(|count| count as f64);
        let cpu_misses = (after.cpu_experts - before.cpu_experts) as f64;
        let cpu_seconds = (after.cpu_time - before.cpu_time).as_secs_f64();
        let step = Step { drafts: longest - 1, seconds, lookups, misses: lookups - hits, cpu_misses, cpu_seconds };
        self.pacers[pacer].stepped(step);
        let mut stats = self.shared.stats();
        stats.steps += 1;
        stats.generated_tokens += generated;
        stats.drafted += (tokens.len() - batch.len()) as u64;
        stats.accepted += all_accepted as u64;
        Ok(())
    }

    /// The counters, where the pacer has a use for them.
    fn expert_counters(&mut self) -> ExpertCounters {
        if self.layout.streams && self.layout.drafting.paced {
            self.backend.counters()
        } else {
            ExpertCounters::default()
        }
    }

    /// Lengthens each window by up to its count, one pass of the MTP block for each draft.
    fn draft_with_block(
        &mut self,
        stage: StageId,
        batch: &[Active],
        counts: &[usize],
        windows: &mut [Window],
    ) -> Result<()> {
        for depth in 0.. {
            let going: Vec<_> = (0..batch.len()).filter(|&i| depth < counts[i] && depth < windows[i].len()).collect();
            if going.is_empty() {
                break;
            }
            let pieces: Vec<_> = going.iter().map(|&i| batch[i].piece(depth, 1)).collect();
            let tokens: Vec<_> = going.iter().map(|&i| windows[i][depth]).collect();
            self.run_pass(stage, BatchKind::Decode, &pieces, &tokens)?;
            for (&i, choice) in going.iter().zip(self.backend.head(0..going.len())?) {
                if choice.probability.is_finite() && choice.probability >= self.layout.drafting.min_probability {
                    windows[i].push(choice.token);
                }
            }
        }
        Ok(())
    }
}
