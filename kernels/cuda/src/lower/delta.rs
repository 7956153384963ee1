//! The gated delta rule. The sizes here are those of the structs in `delta.cuh`.

use super::{Lowering, Rows, segment_args, segment_words};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, Source, Traffic, args};
use crate::layout::{Bump, Element};
use strata_ops::{DELTA_HEAD, DELTA_TAPS, Decay, DeltaRule, Gate, MAX_WINDOW, Segment, StateSpec};

const CHUNK: usize = 16;
const MATRIX_BYTES: usize = 4 * DELTA_HEAD * DELTA_HEAD;

/// The size of one sequence's state.
pub fn state_bytes(spec: &StateSpec) -> usize {
    let log = (MAX_WINDOW - 1) * (2 * 4 * DELTA_HEAD + if spec.decays_by_key { 4 * DELTA_HEAD } else { 16 });
    spec.value_heads * (MATRIX_BYTES + log) + (MAX_WINDOW + DELTA_TAPS - 1) * 4 * spec.channels()
}

pub struct Scratch {
    keys: Address,
    values: Address,
}

impl Scratch {
    pub fn take(bump: &mut Bump, spec: &StateSpec, rows: usize) -> Self {
        // Rows that start within a chunk may reach into one more.
        let (chunks, vectors) = (rows.div_ceil(CHUNK) + 1, 2 * CHUNK * DELTA_HEAD);
        let mixing = if spec.decays_by_key { 4 * CHUNK * (DELTA_HEAD + 1) } else { 2 * 2 * CHUNK * CHUNK + 4 * CHUNK };
        Self {
            keys: bump.take(chunks * spec.key_heads * 2 * vectors),
            values: bump.take(chunks * spec.value_heads * (vectors + mixing)),
        }
    }
}

fn kernel(source: Source, op: &DeltaRule, spec: &StateSpec, local: Element) -> Kernel {
    let kernel = source
        .kernel()
        .with("KEY_HEADS", spec.key_heads)
        .with("VALUE_HEADS", spec.value_heads)
        .with("Local", local)
        .with("INPUTS", op.qkv.len())
        .with("BY_KEY", spec.decays_by_key)
        .with("GATE", if op.gate == Gate::Silu { "silu" } else { "sigmoid" });
    if let Decay::Bounded { floor } = op.decay { kernel.with_float("FLOOR", floor) } else { kernel }
}

fn decode(op: &DeltaRule, spec: &StateSpec, segments: usize, args: Args) -> Launch {
    let launch = kernel(Source::DeltaDecode, op, spec, Element::F32).launch(
        [spec.value_heads, segments, 1],
        4 * DELTA_HEAD,
        args,
    );
    launch.named("delta_rule").moving(Traffic::Fixed(2 * segments * spec.value_heads * MATRIX_BYTES))
}

impl Lowering<'_> {
    pub(super) fn delta_rule(&mut self, op: &DeltaRule) {
        let (layout, spec) = (self.target.layout, &self.target.program[op.state]);
        let state = args![layout.sequences.states[op.state.index()], layout.sequences.slot_bytes as u64];
        let buffers = op.qkv.iter().chain([&op.z, &op.alpha, &op.beta]).map(|&buffer| self.view(buffer).address);
        let vectors = op.conv.iter().chain([&op.a, &op.dt_bias]).map(|tensor| layout.weights.vector(tensor));
        let (buffers, vectors) = (buffers.fold(state, Args::and), vectors.fold(Args::default(), Args::and));
        let out = self.view(op.out);
        self.wrote(out, true);
        let delta = args![&buffers, out, &vectors, self.norm_weight(&op.norm), op.eps, op.norm.eps];
        let (segment, replay) = match self.rows {
            Rows::Decode(shape) => {
                return self.push(decode(op, spec, shape.segments, args![&self.rows_args(), &delta]));
            }
            Rows::Chunk { segment, replay, .. } => (segment, replay),
        };
        if replay > 0 {
            let no_rows = segment_args(segment_words(&Segment { rows: 0, ..segment }, 0, replay));
            self.push(decode(op, spec, 1, args![Address::default(), &no_rows, &delta]));
        }
        let Scratch { keys, values } = Scratch::take(&mut self.scratch(), spec, segment.rows);
        let chunks = (segment.position % CHUNK + segment.rows).div_ceil(CHUNK);
        let common = args![&segment_args(segment_words(&segment, 0, 0)), &delta];
        let kernel = |source| kernel(source, op, spec, Element::F16);
        self.push(kernel(Source::DeltaPrepare).launch([spec.key_heads, chunks, 1], 256, args![&common, keys, values]));
        // Either has two threads for each value.
        let (source, threads) = if spec.decays_by_key { (Source::DeltaWalk, 128) } else { (Source::DeltaScan, 64) };
        let scan = kernel(source).launch(
            [2 * DELTA_HEAD / threads, spec.value_heads, 1],
            threads,
            args![&common, keys, values, chunks],
        );
        self.push(scan.moving(Traffic::Fixed(2 * spec.value_heads * MATRIX_BYTES)));
        self.push(kernel(Source::DeltaFinish).launch([segment.rows, 1, 1], 256, common));
    }
}
