//! Where the activations of a batch lie.

use super::scratch;
use super::view::View;
use crate::address::{Address, Bump};
use strata_ops::{BatchKind, Lifetime, Limits, Op, Program};

/// The activations of one batch.
#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: BatchKind,
    pub buffers: Vec<View>,
    /// Where each operation in turn keeps its intermediate values.
    pub scratch: Address,
}

/// For each buffer, whether it needs an int8 form.
fn meet_quantized_weights(program: &Program) -> Vec<bool> {
    let mut meet = vec![false; program.buffers.len()];
    for op in program.ops() {
        let inputs = match op {
            Op::Experts(op) => vec![op.input, op.router.input],
            Op::Project { input, .. }
            | Op::ProjectAdd { input, .. }
            | Op::ProjectGroups { input, .. }
            | Op::ProjectRuns { input, .. } => vec![*input],
            _ => continue,
        };
        let any = op.experts().is_some() || op.matrices().iter().any(|matrix| !matrix.tensor.ty.is_float());
        inputs.into_iter().for_each(|input| meet[input.index()] |= any);
    }
    meet
}

impl Frame {
    pub fn take(bump: &mut Bump, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let chunk = if kind == BatchKind::Prompt { rows.min(limits.chunk) } else { rows };
        let buffers = program.buffers.iter().zip(meet_quantized_weights(program)).map(|(spec, meets)| {
            let rows = if spec.lifetime == Lifetime::Stream { rows } else { chunk };
            if meets { View::quantized(bump, rows, spec.width) } else { View::take(bump, rows, spec.width) }
        });
        let buffers = buffers.collect();
        Self { kind, buffers, scratch: bump.take(scratch::bytes(program, limits, kind, chunk)) }
    }

    /// The workspace of a prompt of this many rows.
    pub fn prompt_bytes(program: &Program, limits: &Limits, rows: usize) -> usize {
        let mut bump = Bump::default();
        Self::take(&mut bump, program, limits, BatchKind::Prompt, rows);
        bump.used
    }
}
