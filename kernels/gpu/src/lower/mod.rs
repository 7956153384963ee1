//! Turns runs of operations into launches. Nothing here touches the device.

mod attention;
mod between;
mod delta;
mod encoder;
mod experts;
mod head;
mod matmul;
mod matvec;
mod normed_router;
mod pool;
mod products;
mod rings;
mod rows;
mod select;
mod shapes;
mod streams;

use crate::address::{Address, Bump};
use crate::executor::{read_all, stamp};
use crate::fuse::{Run, fuse};
use crate::kernel::{Launch, args};
use crate::layout::scratch::Sizes;
use crate::layout::{Frame, Layout, View};
use crate::{Gpu, StepForm};
use shapes::Write;
use std::collections::HashSet;
use strata_gguf::Tensor;
use strata_ops::{BatchKind, Buffer, Head, Lifetime, Limits, MAX_WINDOW, Norm, Op, Program, Segment, Stage};

pub use experts::{Routed, RoutedChunk, fetch, take_orders};
pub use head::sift;
pub use rows::{activate, copy_words, scatter};

/// Rows that the host makes.
#[derive(Clone, Debug)]
pub enum HostRows {
    /// As [`Op::Embed`].
    Embed { table: Tensor, scale: f32, replaceable: bool },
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
    Launch(Box<Launch>),
    /// The host writes rows to pinned RAM, from where the next launch takes them.
    Fill {
        rows: HostRows,
        to: Address,
    },
    /// Earlier launches have routed a prompt's chunk among a layer of experts, and those that follow need them.
    Routed(RoutedChunk),
    /// Earlier launches compute those that the GPU has, and those that follow need the CPU's share.
    Shared(RoutedChunk),
    /// Earlier launches of a cut step have routed a layer, and compute its hits. These compute the misses that the
    /// host gives the GPU. Those that follow need the CPU's share.
    Cut {
        misses: Vec<Launch>,
    },
    /// Earlier launches complete this many operations, and no later operation has overwritten their results.
    Done(usize),
}

impl Step {
    pub fn launches(self) -> Vec<Launch> {
        match self {
            Self::Launch(launch) => vec![*launch],
            Self::Cut { misses } => misses,
            _ => Vec::new(),
        }
    }
}

/// All that a recorded decode step depends on. The rest of a batch is in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodeShape {
    pub rows: usize,
    pub segments: usize,
    pub form: StepForm,
}

impl DecodeShape {
    /// The most rows that a segment can have.
    fn window(self) -> usize {
        (self.rows + 1 - self.segments).min(MAX_WINDOW)
    }
}

/// Part of a prompt batch.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub segment: Segment,
    /// Its first row's place in the batch.
    pub first: usize,
    /// The rows that recurrent states have yet to take: firm ones, and accepted drafts.
    pub held: usize,
    pub replay: usize,
    /// How many of the sequence's cells are in RAM.
    pub cells_in_ram: usize,
    /// A window reaches at least to this position.
    pub horizon: usize,
}

/// Whose rows are being lowered.
#[derive(Clone, Copy)]
enum Rows {
    Decode(DecodeShape),
    Chunk(Chunk),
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
    embeddings: Address,
    /// The buffers whose int8 form is up to date.
    quantized: Vec<Address>,
}

impl<'a> Target<'a> {
    fn lowering(self, frame: &'a Frame, rows: Rows) -> Lowering<'a> {
        let embeddings = self.layout.host.embeddings;
        Lowering { target: self, frame, rows, steps: Vec::new(), embeddings, quantized: Vec::new() }
    }

    /// A decode batch, with the head over all its rows. The first launch brings the batch to the device.
    pub fn decode(self, stage: &Stage, shape: DecodeShape) -> Vec<Step> {
        let mut lowering = self.lowering(&self.layout.decode, Rows::Decode(shape));
        lowering.upload_batch();
        let mut steps = lowering.runs(fuse(self.program, stage.ops(), stage.head.as_ref()));
        delta::update_ahead(&mut steps, self.gpu.cores);
        normed_router::join_norms(&mut steps, self.gpu);
        steps
    }

    /// One layer over a chunk.
    pub fn chunk(self, frame: &'a Frame, layer: &[Op], chunk: Chunk) -> Vec<Step> {
        self.lowering(frame, Rows::Chunk(chunk)).runs(fuse(self.program, layer, None))
    }

    /// The head over some rows of a prompt batch.
    pub fn head(self, head: &Head, frame: &Frame, rows: std::ops::Range<usize>) -> Vec<Launch> {
        let mut own = self.layout.decode.clone();
        own.buffers[head.input.index()] = frame.buffers[head.input.index()].starting_at(rows.start);
        let shape = DecodeShape { rows: rows.len(), segments: rows.len(), form: StepForm::Whole };
        let steps = self.lowering(&own, Rows::Decode(shape)).runs(fuse(self.program, [], Some(head)));
        steps.into_iter().flat_map(Step::launches).collect()
    }

    /// Brings a sequence's recurrent states up to its firm rows, of which they lack `held`.
    pub fn catch_up(self, slot: usize, held: usize) -> Vec<Launch> {
        let shape = DecodeShape { rows: 1, segments: 1, form: StepForm::Whole };
        let (lowering, mut seen) = (self.lowering(&self.layout.decode, Rows::Decode(shape)), HashSet::new());
        let rules = self.program.ops().filter_map(|op| if let Op::DeltaRule(op) = op { Some(op) } else { None });
        rules.filter(|op| seen.insert(op.state)).map(|op| lowering.catch_up(op, slot, held, 0)).collect()
    }
}

impl Lowering<'_> {
    fn runs(mut self, runs: Vec<(Run, usize)>) -> Vec<Step> {
        for (run, done) in runs {
            match run {
                Run::Alone(op) => self.op(op),
                Run::Head(head) => self.bare_head(head),
                Run::Between(steps) => self.between(steps),
                Run::IntoStreams(experts, op) => {
                    let sum = self.experts(experts);
                    self.write_streams(op, Some(sum));
                }
                Run::Activated { input, parts, part, activation, scale, out } => {
                    self.project_slices(input, parts, Some((part, activation, scale, out)));
                }
                Run::Narrowed { columns, matrix, out } => {
                    self.project_groups(self.view(columns.out), Some(columns), matrix, columns.parts, self.view(out))
                }
            }
            self.steps.push(Step::Done(done));
        }
        self.steps
    }

    fn op(&mut self, op: &Op) {
        match op {
            Op::Norm(_) | Op::NormAdd { .. } | Op::Experts(_) => unreachable!("it is a step between sublayers"),
            &Op::Embed { ref table, scale, replaceable, ref out } => {
                self.fill(HostRows::Embed { table: table.clone(), scale, replaceable }, self.view(*out))
            }
            Op::Feed { out } => {
                self.fill(HostRows::Feed { buffer: *out, width: self.view(*out).width }, self.view(*out))
            }
            Op::LayerNorm { input, norm, out } => self.layer_norm(*input, norm, *out),
            Op::Columns(op) => self.columns(*op, None),
            Op::Project { input, parts } => self.project_parts(*input, parts),
            Op::ProjectAdd { input, matrix, scale, stream } => {
                self.project("project_add", self.view(*input), &[(matrix, self.view(*stream))], Write::Add(*scale));
            }
            Op::ProjectGroups { input, matrix, groups, out } => {
                self.project_groups(self.view(*input), None, matrix, *groups, self.view(*out))
            }
            Op::Clamp { input, least, most, out } => self.clamp(self.view(*input), [*least, *most], self.view(*out)),
            Op::Activate { activation, scale, gate, up, out } => {
                let up = up.map(|up| self.view(up));
                self.activate((*activation, *scale), self.count(), self.view(*gate), up, self.view(*out))
            }
            Op::Attend(op) => self.attend(op),
            Op::AttendAll(op) => self.attend_all(op),
            Op::Pool(op) => self.pool(op),
            Op::Select(op) => self.select(op),
            Op::DeltaRule(op) => self.delta_rule(op),
            Op::Convolve(op) => self.convolve(op),
            Op::ReadStreams(op) => self.read_streams(op),
            Op::WriteStreams(op) => self.write_streams(op, None),
            Op::Recall(op) => self.recall(op),
            Op::Keep { input, ring, last_only } => self.keep(self.view(*input), *ring, *last_only),
            Op::Previous { ring, batch, out } => {
                self.previous(*ring, batch.map(|from| self.view(from)), self.view(*out))
            }
        }
    }

    fn push(&mut self, launch: Launch) {
        self.steps.push(Step::Launch(launch.into()));
    }

    /// Notes that a buffer is being written, with or without its int8 form.
    fn wrote(&mut self, view: View, quantized: bool) {
        self.quantized.retain(|&address| address != view.address);
        self.quantized.extend(quantized.then_some(view.address));
    }

    fn count(&self) -> usize {
        match self.rows {
            Rows::Decode(shape) => shape.rows,
            Rows::Chunk(chunk) => chunk.segment.rows,
        }
    }

    fn view(&self, buffer: Buffer) -> View {
        let view = self.frame.buffers[buffer.index()];
        match (self.rows, self.target.program[buffer].lifetime) {
            (Rows::Chunk(chunk), Lifetime::Stream) => view.starting_at(chunk.first),
            _ => view,
        }
    }

    /// A buffer, or null.
    fn address(&self, buffer: impl Into<Option<Buffer>>) -> Address {
        buffer.into().map(|buffer| self.view(buffer).address).unwrap_or_default()
    }

    /// A small tensor, or null.
    fn vector<'t>(&self, tensor: impl Into<Option<&'t Tensor>>) -> Address {
        tensor.into().map(|tensor| self.target.layout.weights.vector(tensor)).unwrap_or_default()
    }

    fn norm_weight(&self, norm: &Norm) -> Address {
        self.vector(&norm.weight)
    }

    fn scratch(&self) -> Bump {
        Bump::at(self.frame.scratch)
    }

    fn sizes(&self) -> Sizes<'_> {
        Sizes { program: self.target.program, limits: self.target.limits, kind: self.frame.kind, rows: self.count() }
    }

    /// From one sequence's states, rings and windows to the next's.
    fn slot_bytes(&self) -> u64 {
        self.target.layout.sequences.slot_bytes as u64
    }

    fn rows_args(&self) -> args::Rows {
        match self.rows {
            Rows::Decode(_) => args::Rows { batch: self.target.layout.batch, chunk: args::Segment::default() },
            Rows::Chunk(chunk) => args::Segment::new(&chunk.segment, 0).into(),
        }
    }
}

/// A launch of each kernel that a program may need, so that all can be built at once. `tiered` says whether an expert can
/// be missing from VRAM, and `tools` adds the kernels that only measure.
pub fn launches(program: &Program, limits: &Limits, gpu: &Gpu, tiered: bool, tools: bool) -> Vec<Launch> {
    let layout = Layout::unplaced(program, limits);
    let target = Target { program, limits, layout: &layout, gpu, tiered };
    let frame = Frame::take(&mut Bump::default(), program, limits, BatchKind::Prompt, limits.chunk);
    let (mut launches, mut seen) = (Vec::new(), HashSet::new());
    let mut add =
        |new: Vec<Launch>| launches.extend(new.into_iter().filter(|launch| seen.insert(launch.kernel.clone())));
    let flat = |steps: Vec<Step>| steps.into_iter().flat_map(Step::launches).collect();
    for stage in &program.stages {
        for rows in [1, limits.decode_rows.min(MAX_WINDOW)].into_iter().filter(|_| limits.decode_rows > 0) {
            add(flat(target.decode(stage, DecodeShape { rows, segments: 1, form: StepForm::Cut })));
        }
        stage.head.iter().for_each(|head| add(target.head(head, &frame, 0..1)));
        // Sparse attention takes other kernels once there are enough cells to choose from.
        let last = (limits.context.saturating_sub(limits.chunk), limits.chunk);
        // Each number of rows has the blocks that suit it.
        let sizes = std::iter::successors(Some(limits.chunk), |&rows| (rows > 1).then_some(rows * 3 / 4));
        let chunks: Vec<_> = sizes.map(|rows| (0, rows)).chain([last]).collect();
        for layer in stage.layers.iter().filter(|_| stage.prompts) {
            for &(position, rows) in &chunks {
                let segment = Segment { slot: 0, position, rows, tentative: 0 };
                add(flat(target.chunk(
                    &frame,
                    layer,
                    Chunk { segment, first: 0, held: 1, replay: 0, cells_in_ram: 0, horizon: 0 },
                )));
            }
        }
    }
    for head in program.heads() {
        add(vec![sift(Address::NULL, head.matrix.rows.len(), layout.host.sifting, &Default::default())]);
    }
    for op in program.ops().filter_map(Op::experts).filter(|_| tiered) {
        add(vec![scatter(Address::NULL, Address::NULL, 1, frame.buffers[op.input.index()])]);
    }
    if tools {
        add(vec![stamp(Address::NULL), read_all(Address::NULL, 0, gpu.cores)]);
    }
    launches
}
