//! The operations, each over one chunk of a batch.

pub mod attend;
mod convolve;
pub mod delta;
mod embed;
mod experts;
mod head;
mod project;
mod route;
mod rows;
mod streams;

use crate::buffers::{Buffers, chunk_rows};
use crate::forecast::Forecast;
use crate::memory::Parts;
use crate::sequences::Sequences;
use crate::weights::Weights;
use crate::{Cores, Options};
use attend::select::Selector;
use project::{Projector, Target, Write};
use std::cell::{Ref, RefMut};
use std::ops::Range;
use strata_experts::Store;
use strata_ops::{BatchKind, Buffer, Choice, Feed, Head, Limits, Op, Program, Result, Segment};

pub use experts::scorers;
pub use project::first_streams;

/// The rows of a segment that lie in one chunk.
#[derive(Clone, Copy)]
pub struct Piece {
    /// These rows alone.
    pub segment: Segment,
    /// Their place in the chunk.
    pub first: usize,
    /// How many rows of the whole segment lie in earlier chunks.
    pub before: usize,
    /// How many lie in later ones.
    pub after: usize,
    /// Logged rows that recurrent states must take first.
    pub replay: usize,
}

impl Piece {
    /// The part of a whole segment that lies within some of the batch's rows.
    pub fn within(&self, chunk: &Range<usize>) -> Option<Self> {
        let (start, end) = (self.first.max(chunk.start), (self.first + self.segment.rows).min(chunk.end));
        (start < end).then(|| {
            let (before, after) = (start - self.first, self.first + self.segment.rows - end);
            let segment = Segment { position: self.segment.position + before, rows: end - start, ..self.segment };
            Self {
                segment,
                first: start - chunk.start,
                before,
                after,
                replay: if before == 0 { self.replay } else { 0 },
            }
        })
    }

    /// Up to `most` of its rows, from `row` on.
    fn part(&self, row: usize, most: usize) -> Self {
        let first = self.first + row;
        let part = self.within(&(first..first + most.min(self.segment.rows - row))).expect("the row is the piece's");
        Self { first, before: self.before + part.before, after: self.after + part.after, ..part }
    }

    /// Its rows, up to `most` at a time.
    fn steps(&self, most: usize) -> impl Iterator<Item = Self> {
        (0..self.segment.rows).step_by(most).map(move |row| self.part(row, most))
    }

    /// Its values among those of a chunk whose rows are `width` long.
    fn values(&self, width: usize) -> Range<usize> {
        self.first * width..(self.first + self.segment.rows) * width
    }
}

/// One chunk of a batch, and all that operations read.
pub struct Pass<'a> {
    pub cores: &'a Cores,
    pub program: &'a Program,
    pub weights: &'a Weights,
    pub buffers: &'a Buffers,
    pub kind: BatchKind,
    /// The chunk's place in the batch.
    pub rows: Range<usize>,
    pub pieces: &'a [Piece],
    pub tokens: &'a [u32],
    pub feed: Option<&'a dyn Feed>,
    /// As [`Batch::horizon`](strata_ops::Batch::horizon).
    pub horizon: Option<usize>,
}

impl<'a> Pass<'a> {
    fn read(&self, buffer: Buffer) -> Ref<'a, [f32]> {
        self.buffers.read(buffer, self.rows.clone())
    }

    fn read_piece(&self, buffer: Buffer, piece: &Piece) -> Ref<'a, [f32]> {
        Ref::map(self.read(buffer), |values| &values[piece.values(self.buffers.width(buffer))])
    }

    fn write(&self, buffer: Buffer) -> RefMut<'a, [f32]> {
        self.buffers.write(buffer, self.rows.clone())
    }
}

impl Cores {
    /// Calls `work` with the index and the values of each row of `out`, for work that is light: a few rows stay on the
    /// caller's thread.
    pub(crate) fn for_rows<T: Send + Sync>(&self, out: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        const ROWS_IN_TASK: usize = 4;
        let (rows, out) = (out.len() / width, Parts::new(out));
        self.pool.run(rows.div_ceil(ROWS_IN_TASK), &|task| {
            for row in task * ROWS_IN_TASK..rows.min((task + 1) * ROWS_IN_TASK) {
                // SAFETY: each row belongs to one task.
                work(row, unsafe { out.take(row * width, width) });
            }
        });
    }
}

/// The scratch memory of every operation.
pub struct Kernels {
    embedder: embed::Embedder,
    projector: Projector,
    attention: attend::Attention,
    selector: Selector,
    delta: delta::Delta,
    experts: experts::Mixture,
    logits: head::Logits,
}

impl Kernels {
    pub fn bytes(program: &Program, limits: &Limits, threads: usize) -> usize {
        let rows = chunk_rows(limits);
        embed::Embedder::bytes(program)
            + Projector::bytes(program, rows)
            + attend::Attention::bytes(program, limits, threads)
            + Selector::bytes(program, limits)
            + delta::Delta::bytes(program, rows)
            + experts::Mixture::bytes(program, rows)
            + head::Logits::bytes(program, limits.decode_rows)
    }

    pub fn new(program: &Program, limits: &Limits, options: &Options, threads: usize) -> Result<Self> {
        let rows = chunk_rows(limits);
        Ok(Self {
            embedder: embed::Embedder::default(),
            projector: Projector::new(program, rows)?,
            attention: attend::Attention::new(program, limits, threads)?,
            selector: Selector::new(program, limits)?,
            delta: delta::Delta::new(program, rows)?,
            experts: experts::Mixture::new(program, rows, options)?,
            logits: head::Logits::new(program, limits.decode_rows)?,
        })
    }

    /// Runs an operation. Gives its name, and the bytes of weights, cache and state that it had to move.
    pub fn run(
        &mut self,
        op: &Op,
        forecast: &Forecast,
        pass: &Pass,
        sequences: &mut Sequences,
    ) -> Result<(&'static str, usize)> {
        let mut project = |input: &Buffer, targets: &mut [Target]| {
            self.projector.run(pass.cores, &pass.read(*input), targets, &forecast.next)
        };
        Ok(match op {
            Op::Embed { table, scale, replaceable, out } => {
                ("embed", self.embedder.run(pass, table, *scale, pass.feed.filter(|_| *replaceable), *out))
            }
            Op::Feed { out } => ("feed", rows::feed(pass, *out)?),
            Op::Norm(op) => ("norm", rows::norm(pass, op)),
            Op::NormAdd { input, norm, stream, scale } => {
                ("norm and add", rows::norm_add(pass, *input, norm, *stream, *scale))
            }
            Op::Columns(op) => {
                rows::columns(pass, op);
                ("columns", 0)
            }
            Op::Project { input, parts } => {
                let mut outs: Vec<_> = parts.iter().map(|(_, out)| pass.write(*out)).collect();
                let targets = parts.iter().zip(&mut outs);
                let targets =
                    targets.map(|((matrix, _), out)| Target::new(pass.weights.matrix(matrix), out, Write::Store(1.0)));
                ("project", project(input, &mut targets.collect::<Vec<_>>()))
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                let mut stream = pass.write(*stream);
                let target = Target::new(pass.weights.matrix(matrix), &mut stream, Write::Add(*scale));
                ("project and add", project(input, &mut [target]))
            }
            Op::ProjectGroups { input, matrix, groups, out } => {
                let (shared, mut out) = (matrix.rows.len() < pass.buffers.width(*out), pass.write(*out));
                let target = Target::new(pass.weights.matrix(matrix), &mut out, Write::Store(1.0));
                // If one matrix serves all groups, they are so many more rows.
                let target = if shared { target } else { target.in_groups(*groups) };
                ("project groups", project(input, &mut [target]))
            }
            Op::Activate { activation, scale, gate, up, out } => {
                rows::activate(pass, *activation, *scale, *gate, *up, *out);
                ("activate", 0)
            }
            Op::Attend(op) => self.attention.run(pass, op, sequences)?,
            Op::Pool(op) => ("pool", attend::pool::run(pass, op, sequences)),
            Op::Select(op) => ("select", self.selector.run(pass, op, sequences)),
            Op::DeltaRule(op) => ("delta rule", self.delta.run(pass, op, sequences)),
            Op::Convolve(op) => ("convolve", convolve::run(pass, op, sequences)),
            Op::Experts(op) => ("experts", self.experts.run(pass, op, forecast, &mut self.projector)?),
            Op::ReadStreams(op) => {
                streams::read(pass, op);
                ("read streams", 0)
            }
            Op::WriteStreams(op) => {
                streams::write(pass, op);
                ("write streams", 0)
            }
            Op::Recall(op) => {
                streams::recall(pass, op);
                ("recall", 0)
            }
            Op::LayerNorm { input, norm, out } => {
                rows::layer_norm(pass, *input, norm, *out);
                ("layer norm", 0)
            }
            Op::AttendAll(op) => {
                attend::all::run(pass, op);
                ("attend all", 0)
            }
            Op::Clamp { input, least, most, out } => {
                rows::clamp(pass, *input, [*least, *most], *out);
                ("clamp", 0)
            }
            Op::Keep { input, ring, last_only } => ("keep", rows::keep(pass, *input, *ring, *last_only, sequences)),
            Op::Previous { ring, batch, out } => ("previous", rows::previous(pass, *ring, *batch, *out, sequences)),
        })
    }

    /// Applies a head to rows of its input.
    pub fn head(&mut self, cores: &Cores, weights: &Weights, head: &Head, input: &[f32]) -> Vec<Choice> {
        self.logits.run(cores, weights, head, input, &mut self.projector)
    }

    /// One of the rows that the last call of [`head`](Self::head) made.
    pub fn logits(&self, head: &Head, row: usize) -> &[f32] {
        self.logits.row(head, row)
    }

    pub fn store(&self) -> &Store {
        &self.experts.store
    }
}
