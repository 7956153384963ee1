//! Where the activations of a batch lie.

use super::scratch;
use super::view::View;
use crate::address::{Address, Bump};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use strata_ops::{BatchKind, BufferSpec, Lifetime, Limits, Op, Program};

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
            Op::Project { input, .. } | Op::ProjectAdd { input, .. } | Op::ProjectGroups { input, .. } => vec![*input],
            _ => continue,
        };
        let any = op.experts().is_some() || op.matrices().iter().any(|matrix| !matrix.tensor.ty.is_float());
        inputs.into_iter().for_each(|input| meet[input.index()] |= any);
    }
    meet
}

/// For each buffer, the layers that touch it, counted through all stages.
fn layers_of_buffers(program: &Program) -> Vec<BTreeSet<usize>> {
    let mut layers = vec![BTreeSet::new(); program.buffers.len()];
    for (index, layer) in program.stages.iter().flat_map(|stage| &stage.layers).enumerate() {
        layer.iter().flat_map(Op::operands).for_each(|operand| _ = layers[operand.buffer.index()].insert(index));
    }
    layers
}

impl Frame {
    pub fn take(bump: &mut Bump, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let chunk = if kind == BatchKind::Prompt { rows.min(limits.chunk) } else { rows };
        let (meets, layers) = (meet_quantized_weights(program), layers_of_buffers(program));
        let mut order: Vec<_> = (0..layers.len()).collect();
        order.sort_by_key(|&buffer| {
            (program.buffers[buffer].lifetime == Lifetime::Local, Reverse(layers[buffer].len()))
        });
        // In a prompt, local buffers that no layer has together share their memory.
        let is_shared =
            |buffer: usize| kind == BatchKind::Prompt && program.buffers[buffer].lifetime == Lifetime::Local;
        let (start, mut placed) = (bump.take(0), BTreeMap::<usize, (View, usize)>::new());
        for buffer in order {
            let clashes = |other: usize| !is_shared(other) || !layers[buffer].is_disjoint(&layers[other]);
            let mut own = Bump::at(start);
            own.take(placed.iter().filter(|(other, _)| clashes(**other)).map(|(_, (_, end))| *end).max().unwrap_or(0));
            let BufferSpec { width, lifetime } = program.buffers[buffer];
            let take = if meets[buffer] { View::quantized } else { View::take };
            let view = take(&mut own, if lifetime == Lifetime::Stream { rows } else { chunk }, width);
            placed.insert(buffer, (view, own.used));
        }
        bump.take(placed.values().map(|&(_, end)| end).max().unwrap_or(0));
        let buffers = placed.into_values().map(|(view, _)| view).collect();
        Self { kind, buffers, scratch: bump.take(scratch::bytes(program, limits, kind, chunk)) }
    }

    /// The workspace of a prompt of this many rows.
    pub fn prompt_bytes(program: &Program, limits: &Limits, rows: usize) -> usize {
        let mut bump = Bump::default();
        Self::take(&mut bump, program, limits, BatchKind::Prompt, rows);
        bump.used
    }
}
