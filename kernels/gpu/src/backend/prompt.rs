//! Runs a prompt batch.

use super::{GpuBackend, Setup};
use crate::address::Bump;
use crate::kernel::args;
use crate::layout::Frame;
use crate::lower::{Chunk, Step};
use crate::tiers::Staging;
use strata_ops::{Batch, BatchKind, Error, Result, Segment, StageId, Tap};

impl GpuBackend {
    /// Takes the batch through one layer at a time, so that a layer's missing experts cross PCIe once.
    pub(super) fn prompt(
        &mut self,
        setup: &Setup,
        stage: StageId,
        batch: &Batch,
        words: args::Segment,
        mut tap: Option<Tap>,
    ) -> Result<Frame> {
        let Setup { program, limits, layout, tiered, .. } = setup;
        let (stage, whole) = (&program[stage], batch.segments[0]);
        let workspace = Frame::prompt_bytes(program, limits, whole.rows);
        let mut staging = tiered.then(|| Staging::new(&layout.experts, stage, limits, whole.rows));
        let (start, staged) = (self.arena.room(workspace)?, staging.as_ref().map_or(0, Staging::bytes));
        let short = || Error::OutOfMemory(format!("the arena lacks {staged} bytes for a prompt's missing experts"));
        let room = start.checked_sub(staged.next_multiple_of(256)).ok_or_else(short)?;
        self.tiers.fit(room, &*self.executor.queue)?;
        let frame =
            Frame::take(&mut Bump::at(self.arena.space.at(start)), program, limits, BatchKind::Prompt, whole.rows);
        match &mut staging {
            Some(staging) => {
                staging.offset = room;
                self.tiers.begin_prompt(staging, layout)?;
            }
            None => self.tiers.publish(&*self.executor.queue)?,
        }

        let (mut earlier_ops, cells_in_ram) = (0, self.arena.cells_in_ram(whole.slot));
        let horizon = batch.horizon().unwrap_or(0);
        for layer in &stage.layers {
            let mut tapped = 0;
            for chunk in chunks(whole, limits.chunk) {
                let first = chunk.position - whole.position;
                let (held, replay) = if first == 0 { (words.held, words.replay) } else { (0, 0) };
                let part = Chunk { segment: chunk, first, held, replay, cells_in_ram, horizon };
                for step in setup.target().chunk(&frame, layer, part) {
                    match (step, &staging) {
                        (Step::Launch(launch), _) => {
                            self.executor.launch(&launch, BatchKind::Prompt, chunk.position + chunk.rows)?;
                        }
                        (Step::Fill { rows, to }, _) => {
                            self.executor.finish()?;
                            self.fill(&rows, batch, first..first + chunk.rows, to)?;
                        }
                        (Step::Routed(routed), Some(staging)) => {
                            self.tiers.await_experts(staging, layout, &routed, &mut self.host, &mut self.executor)?;
                        }
                        (Step::Shared(routed), _) => {
                            self.tiers.compute_share(
                                &routed,
                                (layout, &mut self.host),
                                &mut self.executor,
                                &mut self.runner,
                            )?;
                        }
                        (Step::Routed(_) | Step::Cut { .. }, _) => {}
                        (Step::Done(done), _) => {
                            if let Some(tap) = &mut tap {
                                self.tap_prompt(&layer[tapped..done], earlier_ops + tapped, &frame, chunk.rows, tap)?;
                                tapped = done;
                            }
                        }
                    }
                }
            }
            earlier_ops += layer.len();
            if let Some(staging) = staging.as_mut().filter(|_| layer.iter().any(|op| op.experts().is_some())) {
                self.tiers.end_layer(staging, layout, &mut self.executor)?;
            }
        }
        Ok(frame)
    }
}

/// Cuts a prompt batch into pieces of at most `size` rows.
fn chunks(whole: Segment, size: usize) -> impl Iterator<Item = Segment> {
    let chunk =
        move |first: usize| Segment { position: whole.position + first, rows: size.min(whole.rows - first), ..whole };
    (0..whole.rows).step_by(size).map(chunk)
}
