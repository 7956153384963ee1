//! The weights that each thread will read next.
//!
//! A core reads RAM only so fast, and cannot make up for the time in which it waited for another. So while it waits, it
//! fetches the start of its share of the next product. Shares are worked out for a batch of a few rows, where it matters.
//! Routed experts are not known that early.

use crate::ffn::Ffn;
use crate::ops::first_streams;
use crate::prefetch::Expected;
use crate::weights::Weights;
use strata_ops::{Matrix, Op, Stage};

/// What each thread reads first in one run of the pool.
#[derive(Clone, Default)]
pub struct Starts(Vec<Expected>);

impl Starts {
    pub const NONE: &Self = &Self(Vec::new());

    /// Has this thread expect its own.
    pub fn expect(&self, thread: usize) {
        self.0.get(thread).copied().unwrap_or_default().set();
    }
}

/// What follows the products of one operation.
pub struct Forecast {
    /// The shared expert, if there is one.
    pub after_router: Starts,
    /// A later operation's weights.
    pub next: Starts,
}

/// One for each of a stage's operations.
pub fn forecasts(stage: &Stage, weights: &Weights, threads: usize) -> Vec<Forecast> {
    let starts =
        |matrices: &[&Matrix]| Starts(first_streams(matrices.iter().map(|matrix| weights.matrix(matrix)), threads));
    let mut next = stage.head.as_ref().map(|head| starts(&[&head.matrix])).unwrap_or_default();
    let mut all = Vec::new();
    for op in stage.layers.iter().flatten().rev() {
        let shared = op.experts().and_then(|op| op.shared.as_ref()).map(|shared| {
            Starts(Ffn::first_streams(shared.matrices().map(|matrix| weights.matrix(matrix)).collect(), threads))
        });
        all.push(Forecast { after_router: shared.unwrap_or_else(|| next.clone()), next: next.clone() });
        next = match op {
            Op::Project { parts, .. } => starts(&parts.iter().map(|(matrix, _)| matrix).collect::<Vec<_>>()),
            Op::ProjectAdd { matrix, .. } => starts(&[matrix]),
            Op::ProjectGroups { .. } => Starts::default(),
            Op::Experts(op) => starts(&crate::ops::scorers(op).into_iter().flatten().collect::<Vec<_>>()),
            _ => next,
        };
    }
    all.reverse();
    all
}
