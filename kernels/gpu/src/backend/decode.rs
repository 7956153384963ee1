//! Runs a decode step, whole or cut.
//!
//! A step only overwrites what belongs to its own positions, and a recurrent state takes a step's rows with the next
//! batch. So a step that was given up at any point can be run again from its start.

use super::steps::Recorded;
use super::trace::Copies;
use super::{GpuBackend, Setup};
use crate::StepForm;
use crate::kernel::LONGEST;
use crate::kernel::args::Segment;
use crate::layout::BATCH_BYTES;
use crate::lower::{DecodeShape, Routed, take_orders};
use crate::mailbox::orders_ticket;
use std::time::{Duration, Instant};
use strata_ops::{Backend, Batch, BatchKind, Error, MAX_DECODE_ROWS, Result, StageId, Tap};

/// How long the host spins for a report before it also asks the driver, and offers its core to other threads.
const SPIN: Duration = Duration::from_millis(2);

impl GpuBackend {
    pub(super) fn decode(
        &mut self,
        setup: &Setup,
        stage: StageId,
        batch: &Batch,
        mut segments: Vec<Segment>,
        tap: Option<Tap>,
    ) -> Result<()> {
        let (target, rows) = (setup.target(), batch.tokens.len());
        let copies = tap.as_ref().map(|_| {
            Copies::new(&setup.program[stage], &setup.layout.decode, rows, |bytes| {
                self.tiers.pin(&*setup.device, bytes)
            })
        });
        let copies = copies.transpose()?;
        self.tiers.fit(self.arena.room(0)?, &*self.executor.queue)?;
        self.tiers.begin_step(&*self.executor.queue)?;
        let mut shape = DecodeShape { rows, segments: segments.len(), form: self.steps.next_form() };
        loop {
            let step = match &copies {
                Some(copies) => Recorded::new(target, &mut self.executor, stage.index(), shape, Some(copies))?,
                None => self.steps.take(target, &mut self.executor, stage.index(), shape)?,
            };
            let ended = self.run_step(setup, &step, batch, &segments);
            if copies.is_some() || ended.is_err() {
                // If the device has failed, its own error says more.
                self.finish()?;
            }
            if copies.is_none() {
                self.steps.keep(step);
            }
            if ended? {
                break;
            }
            self.steps.gave_up();
            shape.form = StepForm::Cut;
            // The states have taken the earlier rows, whatever became of the step's own.
            segments.iter_mut().for_each(|segment| (segment.held, segment.replay) = (0, 0));
        }
        copies.zip(tap).into_iter().for_each(|(copies, tap)| copies.hand_over(tap));
        Ok(())
    }

    /// Says whether the step has its results, or will have them. If not, it was given up.
    fn run_step(&mut self, setup: &Setup, step: &Recorded, batch: &Batch, segments: &[Segment]) -> Result<bool> {
        let (host, rows) = (&setup.layout.host, step.shape.rows);
        let (words, owners) =
            self.host.slice::<u8>(host.batch, BATCH_BYTES).split_at_mut(BATCH_BYTES - MAX_DECODE_ROWS);
        for (index, (segment, words)) in segments.iter().zip(words.chunks_mut(Segment::BYTES)).enumerate() {
            words.copy_from_slice(&segment.bytes());
            owners[segment.first_row..][..segment.rows].fill(index as u8);
        }
        step.fills.iter().try_for_each(|(source, to)| self.fill(source, batch, 0..rows, *to))?;
        host.mailbox.clear(&self.host);
        let cells = segments.iter().map(|segment| segment.position + segment.rows).sum();
        self.executor.replay(&step.start, cells)?;
        match step.shape.form {
            _ if !setup.tiered => {
                self.certain_hits += step.routed.iter().map(|routed| (rows * routed.used) as u64).sum::<u64>();
                Ok(true)
            }
            StepForm::Cut => self.run_pieces(setup, step, cells).map(|()| true),
            StepForm::Whole => {
                let answered = self.answer_whole(setup, step);
                let ended = self.end_whole(setup, step)?;
                answered.map(|()| ended)
            }
        }
    }

    fn run_pieces(&mut self, setup: &Setup, step: &Recorded, cells: usize) -> Result<()> {
        let mailbox = &setup.layout.host.mailbox;
        for (&routed, piece) in step.routed.iter().zip(&step.pieces) {
            let experts = self.routing(setup, routed, step.shape.rows)?;
            let shares = self.tiers.answer(routed, &experts, mailbox, &self.host)?;
            if shares.any_on_gpu() {
                piece.misses.iter().try_for_each(|launch| self.executor.launch(launch, BatchKind::Decode, cells))?;
                self.executor.flush()?;
            }
            self.tiers.compute(routed, &experts, &shares, (mailbox, &mut self.host), &mut self.runner);
            self.executor.replay(&piece.rest, cells)?;
        }
        Ok(())
    }

    /// Answers each layer as the device reaches it. Where the host stops, the device gives up at its next miss.
    fn answer_whole(&mut self, setup: &Setup, step: &Recorded) -> Result<()> {
        let (mailbox, start) = (&setup.layout.host.mailbox, Instant::now());
        for &routed in &step.routed {
            let experts = self.routing(setup, routed, step.shape.rows)?;
            // Many waits, each of them short, must not add up to what a watchdog would end.
            if mailbox.gave_up(&self.host).is_some() || start.elapsed() > LONGEST {
                break;
            }
            let shares = self.tiers.answer(routed, &experts, mailbox, &self.host)?;
            self.tiers.compute(routed, &experts, &shares, (mailbox, &mut self.host), &mut self.runner);
        }
        Ok(())
    }

    /// Waits for a whole step, and says whether it has its results.
    fn end_whole(&mut self, setup: &Setup, step: &Recorded) -> Result<bool> {
        self.finish()?;
        let mailbox = &setup.layout.host.mailbox;
        let Some(ticket) = mailbox.gave_up(&self.host) else { return Ok(true) };
        self.executor.queue.clear(setup.layout.resolved, size_of::<u32>())?;
        // The store takes its orders for done, so those that came too late are carried out now.
        let mut layers = setup.program.stages[step.stage].experts().zip(&step.routed);
        if let Some((op, _)) = layers.find(|(_, routed)| orders_ticket(routed.layer) == ticket)
            && mailbox.answered(&self.host) == ticket
        {
            let launches = take_orders(setup.target(), op, step.shape);
            launches.iter().try_for_each(|launch| self.executor.launch(launch, BatchKind::Decode, 0))?;
        }
        self.finish().map(|()| false)
    }

    /// Waits for a layer's report, and gives the expert of each pair. No clock ends the wait, since the process may have
    /// been stopped for any time.
    fn routing(&self, setup: &Setup, Routed { layer, used, .. }: Routed, rows: usize) -> Result<Vec<usize>> {
        let (report, start) = (|| setup.layout.host.mailbox.routing(&self.host, layer, rows * used), Instant::now());
        loop {
            if let Some(experts) = report() {
                return Ok(experts);
            }
            if start.elapsed() < SPIN {
                std::hint::spin_loop();
            } else if self.executor.queue.flush()? {
                return report()
                    .ok_or_else(|| Error::Device(format!("the GPU ended a step without routing layer {layer}")));
            } else {
                std::thread::yield_now();
            }
        }
    }
}
