//! Judges a loaded backend by the naive operations, on any model and with no recording.
//!
//! The backend reads a sequence twice: as the engine would, and then traced. Three things must hold.
//!
//! 1. Both readings have the same logits, so what is learnt from the second is true of the first.
//! 2. Each operation, given the backend's own inputs, is as near to its naive form as its roundings allow. Nothing is
//!    amplified from layer to layer, so this check is sharp on any model, and it names the fault.
//! 3. The logits are near to the truth: the whole program with nothing rounded. The yardstick is the same program with
//!    the backend's roundings and KV format. Both take the experts and cells that the backend chose, which (2) has
//!    checked, so that a near tie between two of them is not taken for an error.

mod audit;
mod batches;
mod choices;
mod coverage;
mod differences;
mod findings;

pub use batches::answers;
pub use coverage::Budget;
pub use differences::{Difference, Differences, Role};
pub use findings::{Error, Findings, Observations, Operation, Place};

use crate::Interpreter;
use crate::agreement::Answer;
use crate::recording::Question;
use audit::Audit;
use batches::{Sequence, Watcher};
use coverage::{Coverage, ROWS};
use strata_ops::{BatchKind, Inspection, Result};

/// Examines a backend on a sequence, whose first `prompt` tokens take the prompt kernels.
pub fn examine(inspection: Inspection, prompt: usize, budget: &Budget) -> Result<Observations> {
    let (sequence, backend) = Sequence::of(inspection);
    let coverage = Coverage::new(sequence.program, sequence.stage, budget);
    let mut audit = Audit::new(sequence, backend, coverage);
    sequence.read(backend, prompt, 0, |logits| audit.expect(logits))?;
    sequence.trace(backend, prompt, ROWS, &mut audit as &mut dyn Watcher)?;
    Ok(audit.finish())
}

/// The truth's answers to a question about the sequence, unless the whole program is beyond the budget.
pub fn true_answers(inspection: Inspection, question: &Question, budget: &Budget) -> Option<Vec<Answer>> {
    let (sequence, _) = Sequence::of(inspection);
    if !coverage::affords_one_run(sequence.program, sequence.stage, budget) {
        return None;
    }
    let (mut truth, mut answers) = (Interpreter::exact(sequence.program), Vec::new());
    for rows in batches::cut(0..sequence.tokens.len(), ROWS) {
        sequence.with_batch(BatchKind::Prompt, rows.clone(), |batch| truth.run(sequence.stage, batch));
        for asked in batches::cut(question.first.max(rows.start)..rows.end, coverage::HEAD_ROWS) {
            let logits = truth.logits(sequence.head(), asked.start - rows.start..asked.end - rows.start);
            let ids = &question.ids[asked.start - question.first..];
            answers.extend(logits.iter().zip(ids).map(|(logits, ids)| Answer::new(logits, ids)));
        }
    }
    Some(answers)
}
