//! Where the activations of a batch lie.

use super::scratch;
use super::view::View;
use crate::address::{Address, Bump};
use crate::kernel::Element;
use strata_ops::{BatchKind, Lifetime, Limits, Program};

/// The activations of one batch.
#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: BatchKind,
    pub buffers: Vec<View>,
    /// Where each operation in turn keeps its intermediate values.
    pub scratch: Address,
}

impl Frame {
    pub fn take(bump: &mut Bump, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let chunk = if kind == BatchKind::Prompt { rows.min(limits.chunk) } else { rows };
        let buffers = program.buffers.iter().map(|spec| match spec.lifetime {
            Lifetime::Stream => View::take(bump, rows, spec.width, Element::F32),
            Lifetime::Local => View::local(bump, chunk, spec.width, kind),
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
