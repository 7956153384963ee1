//! The gated delta rule, and Mamba-2.

use super::{Chunk, Lowering, Rows, Step};
use crate::Address;
use crate::kernel::args::{self, Delta, DeltaDecode, DeltaFinish, DeltaMemory, DeltaPrepare, DeltaWalk, Mamba};
use crate::kernel::{Args, Constants, Launch, Traffic};
use crate::layout::MATRIX_BYTES;
use crate::layout::scratch::DeltaChunks;
use strata_ops::{DELTA_HEAD, Decay, Decays, DeltaRule, Gate, HeadOrder, Update};

/// Has each delta rule of a decode step bring the next one's state up to date, where `cores` are idle meanwhile.
pub fn update_ahead(steps: &mut [Step], cores: usize) {
    let (mut before, mut has_ended): (Option<&mut Launch>, _) = (None, false);
    for launch in
        steps.iter_mut().filter_map(|step| if let Step::Launch(launch) = step { Some(&mut **launch) } else { None })
    {
        // A state is read before earlier kernels are awaited, but no kernel starts before those of an `ExpertUp` end.
        has_ended |= matches!(launch.args, Args::ExpertUp(_));
        let Args::DeltaDecode(own) = &mut launch.args else { continue };
        let can_help =
            |helper: &&mut Launch| helper.kernel == launch.kernel && 2 * helper.grid[0] * helper.grid[1] <= cores;
        if let Some(Launch { args: Args::DeltaDecode(helper), grid, .. }) =
            before.filter(|_| has_ended).filter(can_help)
        {
            (helper.next, grid[2], own.is_current) = (own.delta.memory, 2, true);
        }
        (before, has_ended) = (Some(launch), false);
    }
}

impl Lowering<'_> {
    pub(super) fn delta_rule(&mut self, op: &DeltaRule) {
        self.wrote(self.view(op.out), true);
        let Chunk { segment, held, replay, .. } = match self.rows {
            Rows::Decode(shape) => return self.push(self.delta_decode(op, self.rows_args(), shape.segments)),
            Rows::Chunk(chunk) => chunk,
        };
        if held + replay > 0 {
            self.push(self.catch_up(op, segment.slot, held, replay));
        }
        let (spec, constants) = (&self.target.program[op.state], self.delta_constants(op));
        let DeltaChunks { keys, values } = DeltaChunks::take(&mut self.scratch(), spec, segment.rows);
        let (chunks, segment) = (segment.rows.div_ceil(DeltaChunks::ROWS), args::Segment::new(&segment, 0));
        let prepare = DeltaPrepare { segment, delta: self.delta(op), keys, values };
        let grid = [(spec.channels() / DELTA_HEAD).div_ceil(4), chunks, 1];
        self.push(Launch::new(prepare, constants.clone(), grid, 128));
        let walk = DeltaWalk { segment, delta: self.delta(op), keys, values };
        let walk = Launch::new(walk, constants.clone(), [4, spec.value_heads, 1], 128);
        self.push(walk.moving(Traffic::Fixed(2 * spec.value_heads * MATRIX_BYTES)));
        self.push(Launch::new(DeltaFinish { segment, delta: self.delta(op) }, constants, [segment.rows, 1, 1], 256));
    }

    /// Gives a sequence's state the rows that it has yet to take: a segment of no rows, anywhere but at the start.
    pub(super) fn catch_up(&self, op: &DeltaRule, slot: usize, held: usize, replay: usize) -> Launch {
        self.delta_decode(op, args::Segment { slot, position: 1, held, replay, ..Default::default() }.into(), 1)
    }

    fn delta_decode(&self, op: &DeltaRule, rows: args::Rows, segments: usize) -> Launch {
        let (args, heads) = (
            DeltaDecode { rows, delta: self.delta(op), is_current: false, next: DeltaMemory::default() },
            self.target.program[op.state].value_heads,
        );
        let launch = Launch::new(args, self.delta_constants(op), [heads, segments, 1], 4 * DELTA_HEAD);
        launch.named("delta_rule").moving(Traffic::Fixed(2 * segments * heads * MATRIX_BYTES))
    }

    fn delta(&self, op: &DeltaRule) -> Delta {
        let sequences = &self.target.layout.sequences;
        let (norm, eps, norm_eps, mamba) = match &op.update {
            Update::Delta { norm, eps, .. } => (self.norm_weight(norm), *eps, norm.eps, None),
            Update::Mamba { conv_bias, skip } => {
                let conv_bias = conv_bias.iter().map(|bias| self.vector(bias)).collect();
                (Address::NULL, 0.0, 0.0, Some(Mamba { conv_bias, skip: self.vector(skip) }))
            }
        };
        Delta {
            memory: DeltaMemory {
                states: sequences.states[op.state.index()],
                held: sequences.held[op.state.index()],
                slot_bytes: self.slot_bytes(),
            },
            qkv: op.qkv.iter().map(|&buffer| self.address(buffer)).collect(),
            z: self.address(op.z),
            alpha: self.address(op.alpha),
            beta: self.address(op.beta()),
            out: self.view(op.out).output(),
            conv: op.conv.iter().map(|taps| self.vector(taps)).collect(),
            a: self.vector(&op.a),
            dt_bias: self.vector(&op.dt_bias),
            norm,
            eps,
            norm_eps,
            mamba,
        }
    }

    fn delta_constants(&self, op: &DeltaRule) -> Constants {
        let spec = &self.target.program[op.state];
        Constants::new()
            .with("KEY_HEADS", spec.key_heads)
            .with("VALUE_HEADS", spec.value_heads)
            .with("INPUTS", op.qkv.len())
            .with("BY_KEY", spec.decays == Decays::ByKey)
            .with("MAMBA", spec.decays == Decays::ByHalf)
            .with("GROUPED", op.order != HeadOrder::Tiled)
            .with("JOINED", op.order == HeadOrder::Joined)
            .with("GATE", if op.gate == Gate::Silu { "silu" } else { "sigmoid" })
            .with_some("FLOOR", if let Decay::Bounded { floor } = op.decay { Some(floor) } else { None })
    }
}
