//! Turns operations into launches. Nothing here touches the device.

mod attention;
mod delta;
mod experts;
mod pool;
mod products;
mod rows;
mod select;

use crate::Gpu;
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, args};
use crate::layout::{Bump, Element, Frame, Layout, View};
use std::collections::BTreeSet;
use strata_gguf::Tensor;
use strata_ops::{
    Activation, BatchKind, Buffer, Decay, Error, Gate, Lifetime, Limits, MAX_WINDOW, Norm, Op, Program, Result,
    Scoring, Segment, Stage,
};

pub use attention::PageRing;
pub use delta::state_bytes;
pub use experts::fetch;

/// One thing to do for a batch.
#[derive(Clone, Debug)]
pub enum Step {
    Launch(Launch),
    /// The host writes `scale · table[token]` for each row to pinned RAM, from where the next launch takes it.
    Embed {
        table: Tensor,
        scale: f32,
        to: Address,
    },
    /// Earlier launches have routed a chunk among a layer of experts, and those that follow need them.
    Routed {
        layer: usize,
    },
}

impl Step {
    pub fn launch(&self) -> Option<&Launch> {
        if let Self::Launch(launch) = self { Some(launch) } else { None }
    }
}

/// All that a decode graph depends on. The rest of a batch is in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DecodeShape {
    pub rows: usize,
    pub segments: usize,
}

impl DecodeShape {
    /// The most rows that a segment can have.
    fn window(self) -> usize {
        (self.rows + 1 - self.segments).min(MAX_WINDOW)
    }
}

/// `Segment` in `common.cuh`.
pub fn segment_words(segment: &Segment, first_row: usize, replay: usize) -> [usize; 6] {
    [segment.slot, segment.position, first_row, segment.rows, segment.rows - segment.tentative, replay]
}

/// Whose rows are being lowered.
#[derive(Clone, Copy)]
enum Rows {
    Decode(DecodeShape),
    /// Part of a prompt batch, from its row `first`.
    Chunk {
        segment: Segment,
        first: usize,
        replay: usize,
    },
}

/// What is fixed for a backend.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub program: &'a Program,
    pub limits: &'a Limits,
    pub layout: &'a Layout,
    pub gpu: &'a Gpu,
    /// Whether an expert can be missing from VRAM.
    pub tiered: bool,
}

struct Lowering<'a> {
    target: Target<'a>,
    frame: &'a Frame,
    rows: Rows,
    steps: Vec<Step>,
    /// Experts' results that are yet to be added to their stream, which a norm that follows does in passing.
    pending: Option<rows::Sum>,
    embeddings: Address,
    /// The buffers whose int8 form is up to date.
    quantized: Vec<Address>,
}

impl<'a> Target<'a> {
    fn lowering(self, frame: &'a Frame, rows: Rows) -> Lowering<'a> {
        Lowering {
            target: self,
            frame,
            rows,
            steps: Vec::new(),
            pending: None,
            embeddings: self.layout.host.embeddings,
            quantized: Vec::new(),
        }
    }

    /// A whole decode batch, with the head over all its rows. The first launch brings the batch to the device.
    pub fn decode(self, stage: &Stage, shape: DecodeShape) -> Vec<Step> {
        let mut lowering = self.lowering(&self.layout.decode, Rows::Decode(shape));
        lowering.upload_batch();
        stage.ops().for_each(|op| lowering.op(op));
        if let Some(head) = &stage.head {
            lowering.head(head, lowering.view(head.input));
        }
        lowering.finish()
    }

    /// One layer over the rows of a prompt batch from `first`. The first chunk replays `replay` logged rows.
    pub fn chunk(self, frame: &'a Frame, layer: &[Op], segment: Segment, first: usize, replay: usize) -> Vec<Step> {
        let mut lowering = self.lowering(frame, Rows::Chunk { segment, first, replay });
        layer.iter().for_each(|op| lowering.op(op));
        lowering.finish()
    }

    /// The head over some rows of a stream.
    pub fn head(self, head: &strata_ops::Head, input: View, rows: usize) -> Vec<Step> {
        let shape = DecodeShape { rows, segments: rows };
        let mut lowering = self.lowering(&self.layout.decode, Rows::Decode(shape));
        lowering.head(head, input);
        lowering.finish()
    }
}

impl Lowering<'_> {
    fn op(&mut self, op: &Op) {
        if !matches!(op, Op::Norm(_)) {
            self.add_pending();
        }
        match op {
            Op::Embed { table, scale, out } => self.embed(table, *scale, self.view(*out)),
            Op::Norm(op) => self.norm(self.view(op.input), &op.norm, self.view(op.out), op.column),
            Op::Project { input, parts } => {
                let parts: Vec<_> = parts.iter().map(|(matrix, out)| (matrix, self.view(*out))).collect();
                self.project("project", self.view(*input), &parts, products::Write::Set(1.0));
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                let parts = [(matrix, self.view(*stream))];
                self.project("project_add", self.view(*input), &parts, products::Write::Add(*scale));
            }
            Op::Activate { gate, up, out, .. } => {
                self.activate(self.view(*gate), up.map(|up| self.view(up)), self.view(*out))
            }
            Op::Attend(op) => self.attend(op),
            Op::Pool(op) => self.pool(op),
            Op::Select(op) => self.select(op),
            Op::DeltaRule(op) => self.delta_rule(op),
            Op::Experts(op) => self.experts(op),
            Op::Keep { input, ring, last_only } => self.keep(self.view(*input), *ring, *last_only),
            Op::Previous { ring, batch, out } => {
                self.previous(*ring, batch.map(|from| self.view(from)), self.view(*out))
            }
            // `check` refuses the rest.
            _ => {}
        }
    }

    fn finish(mut self) -> Vec<Step> {
        self.add_pending();
        self.steps
    }

    fn push(&mut self, launch: Launch) {
        self.steps.push(Step::Launch(launch));
    }

    /// Notes that a buffer is being written, with or without its int8 form.
    fn wrote(&mut self, view: View, quantized: bool) {
        self.quantized.retain(|&address| address != view.address);
        self.quantized.extend(quantized.then_some(view.address));
    }

    fn count(&self) -> usize {
        match self.rows {
            Rows::Decode(shape) => shape.rows,
            Rows::Chunk { segment, .. } => segment.rows,
        }
    }

    fn local(&self) -> Element {
        Element::local(self.frame.kind)
    }

    fn view(&self, buffer: Buffer) -> View {
        let view = self.frame.buffers[buffer.index()];
        match (self.rows, self.target.program[buffer].lifetime) {
            (Rows::Chunk { first, .. }, Lifetime::Stream) => view.starting_at(first),
            _ => view,
        }
    }

    /// A norm's weight, or null.
    fn norm_weight(&self, norm: &Norm) -> Address {
        norm.weight.as_ref().map(|weight| self.target.layout.weights.vector(weight)).unwrap_or_default()
    }

    fn scratch(&self) -> Bump {
        Bump::at(self.frame.scratch)
    }

    /// `Rows` in `common.cuh`.
    fn rows_args(&self) -> Args {
        match self.rows {
            Rows::Decode(_) => args![self.target.layout.batch, &segment_args([0; 6])],
            Rows::Chunk { segment, .. } => args![Address::default(), &segment_args(segment_words(&segment, 0, 0))],
        }
    }
}

fn segment_args(words: [usize; 6]) -> Args {
    words.into_iter().fold(Args::default(), Args::and)
}

/// Refuses a program that the kernels cannot run.
pub fn check(program: &Program) -> Result<()> {
    let runs = |op: &Op| match op {
        Op::Embed { table, out, .. } => table.columns() == program[*out].width,
        Op::Norm(op) => op.parts == 1 && op.norm.weight.is_some() && program[op.input].lifetime == Lifetime::Stream,
        Op::Activate { activation, scale, up, .. } => *activation == Activation::Silu && *scale == 1.0 && up.is_some(),
        Op::DeltaRule(op) => {
            let plain = op.decay == Decay::Softplus && op.gate == Gate::Silu && op.eps == op.norm.eps;
            plain && op.qkv.len() == 1 && !program[op.state].decays_by_key
        }
        Op::Experts(op) => {
            let router = &op.router;
            let plain = router.scoring == Scoring::Softmax { sharpness: 1.0 } && router.scale == 1.0;
            plain && router.gains.is_none() && !op.overwrite && op.activation == Activation::Silu
        }
        Op::Project { .. }
        | Op::ProjectAdd { .. }
        | Op::Keep { .. }
        | Op::Previous { .. }
        | Op::Attend(_)
        | Op::Pool(_)
        | Op::Select(_) => true,
        _ => false,
    };
    if program.ops().all(runs) && program.heads().all(|head| head.norm.is_some() && head.cap.is_none()) {
        return Ok(());
    }
    Err(Error::Refused("the CUDA backend lacks an operation of this model; try --device cpu".into()))
}

/// The most scratch that any operation takes for this many rows.
pub fn scratch_bytes(program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> usize {
    let stages = program.stages.iter().filter(|stage| kind == BatchKind::Decode || stage.prompts);
    let bytes = stages.flat_map(Stage::ops).map(|op| {
        let mut bump = Bump::default();
        match op {
            Op::Attend(op) => attention::scratch(&mut bump, op, program, limits, kind, rows),
            Op::Select(op) => select::scratch(&mut bump, op, program, limits, kind, rows),
            Op::DeltaRule(op) if kind == BatchKind::Prompt => {
                _ = delta::Scratch::take(&mut bump, &program[op.state], rows)
            }
            Op::Experts(op) => _ = experts::Scratch::take(&mut bump, op, kind, rows),
            _ => {}
        }
        bump.used
    });
    bytes.max().unwrap_or(0)
}

/// The kernels that a program's batches launch, so that they can be compiled at once.
pub fn kernels(program: &Program, limits: &Limits, gpu: &Gpu, tiered: bool) -> BTreeSet<Kernel> {
    let layout = Layout::unplaced(program, limits);
    let target = Target { program, limits, layout: &layout, gpu, tiered };
    let frame = Frame::take(&mut Bump::default(), program, limits, BatchKind::Prompt, limits.chunk);
    let mut steps = Vec::new();
    for stage in &program.stages {
        for rows in [1, limits.decode_rows.min(MAX_WINDOW)] {
            steps.extend(target.decode(stage, DecodeShape { rows, segments: 1 }));
        }
        steps.extend(stage.head.iter().flat_map(|head| target.head(head, frame.buffers[head.input.index()], 1)));
        for (layer, rows) in
            stage.layers.iter().filter(|_| stage.prompts).flat_map(|layer| [(layer, 1), (layer, limits.chunk)])
        {
            steps.extend(target.chunk(&frame, layer, Segment { slot: 0, position: 0, rows, tentative: 0 }, 0, 1));
        }
    }
    steps.iter().filter_map(|step| Some(step.launch()?.kernel.clone())).collect()
}
