//! A range of a program's layers as a program of its own.

use crate::{Access, AttentionMask, Buffer, Error, Lifetime, Op, Program, Result};
use std::collections::BTreeSet;
use std::ops::Range;

/// Some layers of a program's first stage. The head and the other stages go with the last layer.
///
/// Buffers and stages keep their handles. Caches, states and rings keep their order, and are counted from the first
/// that the slice has.
#[derive(Clone, Debug)]
pub struct Slice {
    /// It starts with an [`Op::Feed`] for each of the inputs.
    pub program: Program,
    /// The streams that it takes from earlier layers.
    pub inputs: Vec<Buffer>,
    /// The streams that it writes for later layers.
    pub outputs: Vec<Buffer>,
    /// How many operations come before it.
    pub earlier_ops: usize,
    /// How many of those are layers of routed experts.
    pub earlier_experts: usize,
}

/// The lists of what a sequence remembers.
const CACHES: usize = 0;
const STATES: usize = 1;
const RINGS: usize = 2;

/// An operation's handles in those lists.
fn memories(op: &mut Op) -> Vec<(usize, &mut usize)> {
    match op {
        Op::Attend(op) => match &mut op.mask {
            AttentionMask::WithPooled { cache, .. } => vec![(CACHES, &mut op.cache.0), (CACHES, &mut cache.0)],
            AttentionMask::All | AttentionMask::Blocks { .. } => vec![(CACHES, &mut op.cache.0)],
        },
        Op::Pool(op) => vec![(CACHES, &mut op.cache.0), (RINGS, &mut op.ring.0)],
        Op::Select(op) => vec![(CACHES, &mut op.cache.0)],
        Op::DeltaRule(op) => vec![(STATES, &mut op.state.0)],
        Op::Convolve(op) => vec![(RINGS, &mut op.ring.0)],
        Op::Keep { ring, .. } | Op::Previous { ring, .. } => vec![(RINGS, &mut ring.0)],
        _ => Vec::new(),
    }
}

impl Program {
    /// The streams whose values pass into this layer of the first stage, or beyond it. None passes out of the last.
    pub fn crossing(&self, layer: usize) -> Vec<Buffer> {
        let stage = &self.stages[0];
        let head = stage.head.as_ref().filter(|_| layer < stage.layers.len());
        let mut live: BTreeSet<_> = head.map(|head| head.input.0).into_iter().collect();
        for operand in stage.layers[layer..].iter().flatten().rev().flat_map(Op::operands) {
            match operand.access {
                Access::Write => live.remove(&operand.buffer.0),
                _ => live.insert(operand.buffer.0),
            };
        }
        live.into_iter().map(Buffer).filter(|&buffer| self[buffer].lifetime == Lifetime::Stream).collect()
    }

    /// Takes at least one layer of the first stage. It refuses layers that share a cache, a state or a ring with others.
    pub fn slice(&self, layers: Range<usize>) -> Result<Slice> {
        let mut program = self.clone();
        let mut others = program.stages[0].layers.split_off(layers.end);
        if !others.is_empty() {
            program.stages[0].head = None;
            others.extend(program.stages.drain(1..).flat_map(|stage| stage.layers));
        }
        let earlier: Vec<_> = program.stages[0].layers.drain(..layers.start).flatten().collect();
        let (earlier_ops, earlier_experts) = (earlier.len(), earlier.iter().filter_map(Op::experts).count());
        others.push(earlier);

        let own = program.keep_own_memories();
        if others.iter_mut().flatten().flat_map(memories).any(|(list, index)| own[list].contains(index)) {
            let Range { start, end } = layers;
            return Err(Error::Refused(format!("blocks {start} to {} share their memory with others", end - 1)));
        }

        let touches =
            |buffer: &Buffer, by: fn(&Op) -> Vec<Buffer>| program.stages[0].ops().any(|op| by(op).contains(buffer));
        let is_headed = |buffer: &Buffer| program.stages[0].head.iter().any(|head| head.input == *buffer);
        let (mut inputs, mut outputs) = (self.crossing(layers.start), self.crossing(layers.end));
        inputs.retain(|buffer| touches(buffer, Op::reads) || is_headed(buffer));
        outputs.retain(|buffer| touches(buffer, Op::writes));
        program.stages[0].layers[0].splice(..0, inputs.iter().map(|&out| Op::Feed { out }));

        let used: BTreeSet<_> = program.ops().flat_map(Op::operands).map(|operand| operand.buffer.0).collect();
        let unused = program.buffers.iter_mut().enumerate().filter(|(index, _)| !used.contains(index));
        unused.for_each(|(_, buffer)| buffer.width = 0);
        Ok(Slice { program, inputs, outputs, earlier_ops, earlier_experts })
    }

    /// Drops what comes before and after its own in each list, and gives the places that those had.
    fn keep_own_memories(&mut self) -> [Range<usize>; 3] {
        let ops = self.stages.iter_mut().flat_map(|stage| &mut stage.layers).flatten();
        let mut handles: Vec<_> = ops.flat_map(memories).collect();
        let own = [CACHES, STATES, RINGS].map(|of| {
            let indices = || handles.iter().filter(|(list, _)| *list == of).map(|(_, index)| **index);
            indices().min().unwrap_or(0)..indices().max().map_or(0, |last| last + 1)
        });
        handles.iter_mut().for_each(|(list, index)| **index -= own[*list].start);
        self.caches = self.caches[own[CACHES].clone()].into();
        self.states = self.states[own[STATES].clone()].into();
        self.rings = self.rings[own[RINGS].clone()].into();
        own
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ring, RingSpec, Stage};

    /// The first layer writes two streams, of which the third reads one and the fourth the other.
    fn program(last_ring: usize) -> (Program, [Buffer; 2]) {
        let mut program = Program::default();
        let [a, b] = [32, 32].map(|width| program.stream(width));
        program.rings = vec![RingSpec { width: 32, reach: 1 }; 3];
        let keep = |input, ring| vec![Op::Keep { input, ring: Ring(ring), last_only: false }];
        let layers = vec![vec![Op::Feed { out: a }, Op::Feed { out: b }], keep(a, 0), keep(a, 1), keep(b, last_ring)];
        program.add_stage(Stage { layers, head: None, prompts: true });
        (program, [a, b])
    }

    #[test]
    fn a_slice_takes_only_the_streams_and_the_memory_that_it_uses() {
        let (program, [a, b]) = program(2);
        assert_eq!([0, 1, 3, 4].map(|layer| program.crossing(layer)), [vec![], vec![a, b], vec![b], vec![]]);
        assert_eq!(program.slice(0..2).unwrap().outputs, [a, b]);
        let middle = program.slice(2..3).unwrap();
        middle.program.validate().unwrap();
        assert_eq!((middle.inputs, middle.outputs, middle.earlier_ops), (vec![a], vec![], 3));
        assert_eq!((middle.program.rings.len(), middle.program[b].width), (1, 0));
    }

    #[test]
    fn no_cut_parts_the_users_of_a_ring() {
        let (program, _) = program(1);
        assert!(program.slice(0..2).is_ok() && program.slice(0..3).is_err() && program.slice(3..4).is_err());
    }
}
