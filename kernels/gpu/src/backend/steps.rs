//! The recordings of decode steps, and the form that the next takes.

use super::trace::Copies;
use crate::executor::{Executor, Recording};
use crate::kernel::Launch;
use crate::layout::max_steps;
use crate::lower::{DecodeShape, HostRows, Routed, Step, Target};
use crate::{Address, StepForm};
use strata_ops::{Experts, MAX_WINDOW, Result};

/// How many steps are cut after the first that was given up, and after any.
const FIRST_PENALTY: usize = 16;
const MOST_PENALTY: usize = 4096;

/// What follows a router in a cut step.
pub struct Piece {
    /// The layer's misses, as far as the GPU computes them. They are too few to be worth the VRAM of a recording.
    pub misses: Vec<Launch>,
    /// All up to the hits of the next layer.
    pub rest: Recording,
}

/// A recorded decode step, with the host's part in it.
pub struct Recorded {
    pub stage: usize,
    pub shape: DecodeShape,
    /// All of a whole step. Of a cut one, all up to the hits of its first layer of experts.
    pub start: Recording,
    /// In a cut step, one for each of `routed`.
    pub pieces: Vec<Piece>,
    pub fills: Vec<(HostRows, Address)>,
    pub routed: Vec<Routed>,
}

impl Recorded {
    /// With `copies`, it also brings each operation's results to the host.
    pub fn new(
        target: Target,
        executor: &mut Executor,
        stage: usize,
        shape: DecodeShape,
        copies: Option<&Copies>,
    ) -> Result<Self> {
        let ops = &target.program.stages[stage];
        let steps = target.decode(ops, shape);
        // Runs of launches: the start, and then the misses and the rest of each piece.
        let (mut runs, mut fills) = (vec![Vec::new()], Vec::new());
        for step in if let Some(copies) = copies { copies.among(steps) } else { steps } {
            match step {
                Step::Launch(launch) => runs.last_mut().expect("there is the start").push(*launch),
                Step::Cut { misses } => runs.extend([misses, Vec::new()]),
                Step::Fill { rows, to } => fills.push((rows, to)),
                Step::Routed(_) | Step::Shared(_) | Step::Done(_) => {}
            }
        }
        let mut stamps = 0;
        let mut record = |launches| executor.record(launches, &mut stamps, copies.is_none());
        let start = record(&runs[0])?;
        let pieces = runs[1..].chunks(2).map(|runs| Ok(Piece { misses: runs[0].clone(), rest: record(&runs[1])? }));
        let table = &target.layout.experts;
        let routed =
            |op: &Experts| Routed { layer: table.layer_of(op), used: op.router.used, activation: op.activation };
        Ok(Self {
            stage,
            shape,
            start,
            pieces: pieces.collect::<Result<_>>()?,
            fills,
            routed: ops.experts().map(routed).collect(),
        })
    }
}

pub struct Steps {
    /// The most recently used comes last.
    kept: Vec<Recorded>,
    usual: StepForm,
    /// How many more steps are cut because the host was late.
    cut_for: usize,
    /// How many will be, after the next that is given up. A host that is often late thus seldom has to repeat one.
    penalty: usize,
    repeated: u64,
}

impl Steps {
    pub fn new(usual: StepForm) -> Self {
        Self { kept: Vec::new(), usual, cut_for: 0, penalty: FIRST_PENALTY, repeated: 0 }
    }

    pub fn next_form(&mut self) -> StepForm {
        let Some(left) = self.cut_for.checked_sub(1) else { return self.usual };
        self.cut_for = left;
        StepForm::Cut
    }

    /// Notes that a whole step was given up.
    pub fn gave_up(&mut self) {
        tracing::debug!("the host was late for a decode step, so the next {} are cut", self.penalty);
        (self.cut_for, self.penalty) = (self.penalty, MOST_PENALTY.min(2 * self.penalty));
        self.repeated += 1;
    }

    pub fn repeated(&self) -> u64 {
        self.repeated
    }

    /// Records the steps of one sequence, so that no answer waits for them. A stage without prompts is a draft's.
    pub fn record_ahead(&mut self, target: Target, executor: &mut Executor) -> Result<()> {
        for (index, stage) in target.program.stages.iter().enumerate() {
            for rows in 1..=if stage.prompts { target.limits.decode_rows.min(MAX_WINDOW) } else { 1 } {
                let step = self.take(target, executor, index, DecodeShape { rows, segments: 1, form: self.usual })?;
                self.keep(step);
            }
        }
        Ok(())
    }

    /// Takes a step from those that are kept, or records it.
    pub fn take(
        &mut self,
        target: Target,
        executor: &mut Executor,
        stage: usize,
        shape: DecodeShape,
    ) -> Result<Recorded> {
        if let Some(index) = self.kept.iter().rposition(|step| (step.stage, step.shape) == (stage, shape)) {
            return Ok(self.kept.remove(index));
        }
        if self.kept.len() == max_steps(target.limits) {
            self.kept.remove(0);
        }
        Recorded::new(target, executor, stage, shape, None)
    }

    pub fn keep(&mut self, step: Recorded) {
        self.kept.push(step);
    }

    pub fn forget(&mut self) {
        self.kept.clear();
    }
}
