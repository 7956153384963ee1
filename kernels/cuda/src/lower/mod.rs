//! Turns operations into launches. Nothing here touches the device.

mod attention;
mod delta;
mod encoder;
mod experts;
mod groups;
mod matmul;
mod pending;
mod pool;
mod products;
mod rings;
mod rows;
mod select;
mod streams;

use crate::Gpu;
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, args};
use crate::layout::{Bump, Element, Frame, Layout, View};
use std::collections::BTreeSet;
use strata_gguf::Tensor;
use strata_ops::{BatchKind, Buffer, Lifetime, Limits, MAX_WINDOW, Norm, Op, Program, Segment, Stage};

pub use attention::PageRing;
pub use delta::state_bytes;
pub use experts::fetch;
pub use rows::copy_words;

/// Rows that the host makes.
#[derive(Clone, Debug)]
pub enum HostRows {
    /// `scale · table[token]`.
    Embed { table: Tensor, scale: f32 },
    /// Those that the batch's feed has for a buffer.
    Feed { buffer: Buffer, width: usize },
}

impl HostRows {
    fn width(&self) -> usize {
        match self {
            Self::Embed { table, .. } => table.columns(),
            Self::Feed { width, .. } => *width,
        }
    }

    /// Values from one row to the next.
    pub fn stride(&self) -> usize {
        self.width().next_multiple_of(16)
    }
}

/// One thing to do for a batch.
#[derive(Clone, Debug)]
pub enum Step {
    Launch(Launch),
    /// The host writes rows to pinned RAM, from where the next launch takes them.
    Fill {
        rows: HostRows,
        to: Address,
    },
    /// Earlier launches have routed a chunk among a layer of experts, and those that follow need them.
    Routed {
        layer: usize,
    },
    /// Earlier launches complete this many operations, and no later operation has overwritten their results.
    Done(usize),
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
    pending: Option<pending::Pending>,
    /// How many operations it has taken.
    lowered: usize,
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
            lowered: 0,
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
        if !matches!(op, Op::Norm(_) | Op::NormAdd { .. } | Op::Activate { .. } | Op::WriteStreams(_)) {
            self.launch_pending();
        }
        match op {
            Op::Embed { table, scale, out } => {
                self.fill(HostRows::Embed { table: table.clone(), scale: *scale }, self.view(*out))
            }
            Op::Feed { out } => {
                self.fill(HostRows::Feed { buffer: *out, width: self.view(*out).width }, self.view(*out))
            }
            Op::Norm(op) => self.norm(self.view(op.input), &op.norm, self.view(op.out), op.parts, op.column, op.width),
            Op::NormAdd { input, norm, stream, scale } => {
                self.norm_add(self.view(*input), norm, self.view(*stream), *scale)
            }
            Op::Project { input, parts } => {
                let parts: Vec<_> = parts.iter().map(|(matrix, out)| (matrix, self.view(*out))).collect();
                self.project_parts(self.view(*input), &parts);
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                let parts = [(matrix, self.view(*stream))];
                self.project("project_add", self.view(*input), &parts, products::Write::Add(*scale));
            }
            Op::ProjectGroups { input, matrix, groups, out } => {
                self.project_groups(self.view(*input), matrix, *groups, self.view(*out))
            }
            Op::Activate { activation, scale, gate, up, out } => {
                self.activate(*activation, *scale, self.view(*gate), up.map(|up| self.view(up)), self.view(*out))
            }
            Op::Attend(op) => self.attend(op),
            Op::Pool(op) => self.pool(op),
            Op::Select(op) => self.select(op),
            Op::DeltaRule(op) => self.delta_rule(op),
            Op::Convolve(op) => self.convolve(op),
            Op::Experts(op) => self.experts(op),
            Op::ReadStreams(op) => self.read_streams(op),
            Op::WriteStreams(op) => self.write_streams(op),
            Op::Recall(op) => self.recall(op),
            Op::Standardize(op) => self.standardize(op),
            Op::AttendAll(op) => self.attend_all(op),
            Op::AddBias { buffer, bias, activation } => self.add_bias(self.view(*buffer), bias, *activation),
            Op::ProjectRuns { input, matrix, out } => self.project_runs(self.view(*input), matrix, self.view(*out)),
            Op::Keep { input, ring, last_only } => self.keep(self.view(*input), *ring, *last_only),
            Op::Previous { ring, batch, out } => {
                self.previous(*ring, batch.map(|from| self.view(from)), self.view(*out))
            }
        }
        self.lowered += 1;
        if self.pending.is_none() {
            self.steps.push(Step::Done(self.lowered));
        }
    }

    fn finish(mut self) -> Vec<Step> {
        self.launch_pending();
        self.steps.push(Step::Done(self.lowered));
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

    /// A small tensor, or null.
    fn vector(&self, tensor: Option<&Tensor>) -> Address {
        tensor.map(|tensor| self.target.layout.weights.vector(tensor)).unwrap_or_default()
    }

    fn norm_weight(&self, norm: &Norm) -> Address {
        self.vector(norm.weight.as_ref())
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

/// The most scratch that any operation takes for this many rows.
pub fn scratch_bytes(program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> usize {
    let stages = program.stages.iter().filter(|stage| kind == BatchKind::Decode || stage.prompts);
    let bytes = stages.flat_map(Stage::ops).map(|op| {
        let mut bump = Bump::default();
        match op {
            Op::Project { parts, .. } => {
                _ = groups::slice_sums(&mut bump, parts.iter().map(|(matrix, _)| matrix), rows)
            }
            Op::ProjectGroups { matrix, groups, .. } => _ = groups::group_spans(&mut bump, matrix, kind, rows * groups),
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
        for rows in [1, limits.decode_rows.min(MAX_WINDOW)].into_iter().filter(|_| limits.decode_rows > 0) {
            steps.extend(target.decode(stage, DecodeShape { rows, segments: 1 }));
        }
        steps.extend(stage.head.iter().flat_map(|head| target.head(head, frame.buffers[head.input.index()], 1)));
        // Sparse attention takes other kernels once there are enough cells to choose from.
        let chunks = [(0, 1), (0, limits.chunk), (limits.context.saturating_sub(limits.chunk), limits.chunk)];
        for layer in stage.layers.iter().filter(|_| stage.prompts) {
            for (position, rows) in chunks {
                steps.extend(target.chunk(&frame, layer, Segment { slot: 0, position, rows, tentative: 0 }, 0, 1));
            }
        }
    }
    steps.iter().filter_map(|step| Some(step.launch()?.kernel.clone())).collect()
}
