//! Running a program, one operation at a time over a whole batch.

use crate::math::{activate, add_scaled, maybe_rms, product, rms, row, scaled, silu, times, values};
use crate::pages::{Codec, Page};
use crate::sequence::{Sequence, View};
use crate::{Rows, encoder, experts, sparse, streams};
use std::collections::HashMap;
use std::ops::Range;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;

/// Coarse roundings that some backends make. The interpreter follows them, so that bounds need no room for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roundings {
    /// Attention's queries are rounded to Q8_0, as ggml does when the keys are.
    pub queries: bool,
    /// Experts round their activations to int8 in prompts, as they always do in decode batches.
    pub prompt_experts: bool,
}

/// Runs a program in f64. It trusts its caller, and panics on a batch that breaks a contract.
pub struct Interpreter<'a> {
    program: &'a Program,
    codec: Codec,
    roundings: Roundings,
    buffers: Vec<Rows>,
    scores: HashMap<Buffer, Rows>,
    sequences: HashMap<usize, Sequence>,
}

impl<'a> Interpreter<'a> {
    /// Starts with no sequences.
    pub fn new(program: &'a Program, kv: KvFormat, roundings: Roundings) -> Self {
        let (buffers, scores, sequences) = Default::default();
        Self { program, codec: Codec::new(program, kv), roundings, buffers, scores, sequences }
    }

    /// Runs a stage's layers.
    pub fn run(&mut self, stage: StageId, batch: &Batch) {
        let unset = |spec: &BufferSpec| vec![vec![f64::NAN; spec.width]; batch.tokens.len()];
        self.buffers = self.program.buffers.iter().map(unset).collect();
        self.program[stage].ops().for_each(|op| self.step(op, batch));
    }

    /// The last batch's rows of a buffer.
    pub fn read(&self, buffer: Buffer) -> &Rows {
        &self.buffers[buffer.index()]
    }

    /// For each row of the last batch, the score of every cell from which a [`Select`] chose.
    pub fn scores(&self, selection: Buffer) -> &Rows {
        &self.scores[&selection]
    }

    /// The logits of some rows of the last batch.
    pub fn logits(&self, head: &Head, rows: Range<usize>) -> Rows {
        let normed = self.read(head.input)[rows].iter().map(|x| maybe_rms(x, &head.norm)).collect();
        let mut logits = product(&head.matrix, &normed);
        for logit in logits.iter_mut().flatten() {
            *logit *= f64::from(head.scale);
            if let Some(cap) = head.cap.map(f64::from) {
                *logit = cap * (*logit / cap).tanh();
            }
        }
        logits
    }

    /// The page in which the interpreter stored a position of a sequence.
    pub fn page(&self, slot: usize, position: usize) -> &[u8] {
        &self.sequences[&slot].pages[position / PAGE_CELLS]
    }

    /// Makes attention and selection read these pages in place of those that the interpreter stores.
    ///
    /// A key on the edge between two codes may round either way. Given a backend's own pages, the comparison of
    /// results stays as sharp with 4 bits as with 32, and the pages are compared apart.
    pub fn dictate(&mut self, slot: usize, pages: Vec<Page>) {
        self.sequences.entry(slot).or_default().dictated = Some(pages);
    }

    fn step(&mut self, op: &Op, batch: &Batch) {
        let program = self.program;
        match op {
            Op::Embed { table, scale, out } => {
                let copies = program[*out].width / table.columns();
                let own = |at| Some(batch.feed?.embedding(at)?.iter().copied().map(f64::from).collect());
                let embedding = |at| own(at).unwrap_or_else(|| row(table, batch.tokens[at] as usize));
                self.write(*out, |_, at| scaled(*scale, &embedding(at)).repeat(copies));
            }
            Op::Feed { out } => self.write(*out, |_, at| {
                let (feed, mut row) = (batch.feed.expect("the batch has a feed"), vec![0.0; program[*out].width]);
                feed.fill(*out, at..at + 1, row.len(), &mut row).expect("the feed gives every row");
                row.into_iter().map(f64::from).collect()
            }),
            Op::Norm(op) => self.write(op.out, |buffers, _| normalize(op, buffers)),
            Op::NormAdd { input, norm, stream, scale } => {
                self.add(*stream, 1.0, self.read(*input).iter().map(|x| rms(x, norm)).collect());
                self.write(*stream, |buffers, _| scaled(*scale, buffers(*stream)));
            }
            Op::Project { input, parts } => {
                for (matrix, out) in parts {
                    self.set(*out, product(matrix, self.read(*input)));
                }
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                self.add(*stream, *scale, product(matrix, self.read(*input)));
            }
            Op::ProjectGroups { input, matrix, groups, out } => {
                let height = program[*out].width / groups;
                let results: Vec<Rows> =
                    (0..*groups).map(|group| project_group(matrix, height, group, self.read(*input))).collect();
                self.write(*out, |_, at| results.iter().flat_map(|rows| rows[at].clone()).collect());
            }
            Op::Activate { activation, scale, gate, up, out } => self.write(*out, |buffers, _| {
                let ones = vec![1.0; program[*gate].width];
                activate(*activation, &scaled(*scale, buffers(*gate)), up.map_or(&ones[..], |up| buffers(up)))
            }),
            Op::Attend(op) => {
                let q8_0 = self.roundings.queries;
                let results = self.by_sequence(batch, |sequence, view| sequence.attend(op, view, q8_0));
                op.out.into_iter().for_each(|out| self.set(out, results.clone()));
            }
            Op::Pool(op) => drop(self.by_sequence(batch, |sequence, view| sequence.pool(op, view))),
            Op::Select(op) => {
                let scores = self.by_sequence(batch, |sequence, view| sequence.score(op, view));
                self.write(op.out, |_, at| sparse::select(&scores[at], program[op.out].width));
                self.scores.insert(op.out, scores);
            }
            Op::DeltaRule(op) => {
                let results = self.by_sequence(batch, |sequence, view| sequence.delta_rule(op, view));
                self.set(op.out, results);
            }
            Op::Convolve(op) => {
                let c = self.by_sequence(batch, |sequence, view| sequence.convolve(op, view));
                match op.result {
                    Convolved::Gated { gate, out } => self.write(out, |buffers, at| times(buffers(gate), &c[at])),
                    Convolved::Added { stream } => {
                        self.add(stream, 1.0, c.into_iter().map(|c| c.into_iter().map(silu).collect()).collect());
                    }
                }
            }
            Op::Experts(op) => {
                let int8 = batch.kind == BatchKind::Decode || self.roundings.prompt_experts;
                let chosen = op.router.chosen.map(|chosen| self.read(chosen));
                let routes = experts::route(&op.router, int8, self.read(op.router.input), chosen);
                let sums = experts::mix(op, int8, self.read(op.input), &routes);
                if op.overwrite {
                    self.write(op.stream, |_, at| vec![0.0; sums[at].len()]);
                }
                self.add(op.stream, op.scale, sums);
            }
            Op::ReadStreams(op) => self.write(op.out, |buffers, _| streams::read(op, buffers)),
            Op::WriteStreams(op) => self.write(op.streams, |buffers, _| streams::write(op, buffers)),
            Op::Recall(op) => {
                self.write(op.out, |buffers, _| streams::recall(op, buffers));
                self.add(op.streams, 1.0, self.read(op.out).clone());
            }
            Op::Standardize(op) => {
                self.set(op.stream, encoder::add_bias(self.read(op.stream), &op.shift, None));
                self.write(op.out, |buffers, _| sparse::layer_norm(buffers(op.stream), &op.norm));
            }
            Op::AttendAll(op) => {
                let rotary = |view: &View| view.positions().map(|at| view.rotary(&op.rope, at, at)).collect();
                let positions = self.by_sequence(batch, |_, view| rotary(view));
                self.set(op.out, encoder::attend_all(op, self.read(op.qkv), &positions));
            }
            Op::AddBias { buffer, bias, activation } => {
                self.set(*buffer, encoder::add_bias(self.read(*buffer), bias, *activation));
            }
            Op::ProjectRuns { input, matrix, out } => self.set(*out, encoder::project_runs(matrix, self.read(*input))),
            Op::Keep { input, ring, last_only } => {
                let count = if *last_only { 1 } else { MAX_WINDOW };
                self.by_sequence(batch, |sequence, view| sequence.keep(*input, *ring, count, view));
            }
            Op::Previous { ring, batch: source, out } => {
                let results = self.by_sequence(batch, |sequence, view| sequence.previous(*ring, *source, view));
                self.set(*out, results);
            }
        }
    }

    fn set(&mut self, out: Buffer, rows: Rows) {
        assert!(rows.iter().all(|row| row.len() == self.program[out].width), "{out:?} has another width");
        self.buffers[out.index()] = rows;
    }

    /// Makes each row of a buffer from that row of all buffers, and its place in the batch.
    fn write(&mut self, out: Buffer, row: impl Fn(Row, usize) -> Vec<f64>) {
        let rows = (0..self.read(out).len()).map(|at| row(&|buffer| &self.read(buffer)[at], at)).collect();
        self.set(out, rows);
    }

    fn add(&mut self, stream: Buffer, scale: f32, terms: Rows) {
        let sums = self.buffers[stream.index()].iter_mut();
        sums.zip(terms).for_each(|(sum, term)| add_scaled(sum, scale.into(), &term));
    }

    /// Takes each segment through its sequence, and joins the rows that they give.
    fn by_sequence(&mut self, batch: &Batch, step: impl Fn(&mut Sequence, &View) -> Rows) -> Rows {
        let (mut results, mut first_row) = (Vec::new(), 0);
        for &segment in batch.segments {
            let view = View { program: self.program, codec: &self.codec, buffers: &self.buffers, segment, first_row };
            results.extend(step(self.sequences.entry(segment.slot).or_default(), &view));
            first_row += segment.rows;
        }
        results
    }
}

/// One row of every buffer.
pub type Row<'a> = &'a dyn Fn(Buffer) -> &'a [f64];

fn normalize(op: &Normalize, buffers: Row) -> Vec<f64> {
    let mut out = buffers(op.out).to_vec();
    let (stride, weight) = (out.len() / op.parts, op.norm.weight.as_ref().map(values));
    for (i, out) in out.chunks_mut(stride).enumerate() {
        let unit = rms(part(buffers(op.input), op.width, i), &Norm { weight: None, eps: op.norm.eps });
        let normed = weight.as_ref().map_or_else(|| unit.clone(), |weight| times(part(weight, op.width, i), &unit));
        out[op.column..][..op.width].copy_from_slice(&normed);
    }
    out
}

/// Part `i` of values that are `width` wide for each part, or that serve every part.
fn part(values: &[f64], width: usize, i: usize) -> &[f64] {
    if values.len() == width { values } else { &values[i * width..][..width] }
}

fn project_group(matrix: &Matrix, height: usize, group: usize, inputs: &Rows) -> Rows {
    let first = matrix.rows.start + if matrix.rows.len() == height { 0 } else { group * height };
    let (own, width) = (Matrix { tensor: matrix.tensor.clone(), rows: first..first + height }, matrix.tensor.columns());
    product(&own, &inputs.iter().map(|input| input[group * width..][..width].to_vec()).collect())
}
