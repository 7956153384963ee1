//! Running a program, one operation at a time over a whole batch.

use crate::experts::Kept;
use crate::math::{activate, add_scaled, maybe_rms, rms, row, scaled, silu, times, values};
use crate::pages::{Codec, Page};
use crate::product::product;
use crate::rounding::Rounding;
use crate::sequence::{Row, Sequence, View};
use crate::{Rows, encoder, experts, sparse, streams};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;

/// Runs a program in f64. It trusts its caller, and panics on a batch that breaks a contract.
pub struct Interpreter<'a> {
    program: &'a Program,
    codec: Codec,
    rounding: Rounding,
    buffers: Vec<Rows>,
    scores: HashMap<Buffer, Rows>,
    sequences: HashMap<usize, Sequence>,
}

impl<'a> Interpreter<'a> {
    /// One that rounds nothing: the truth. It starts with no sequences.
    pub fn exact(program: &'a Program) -> Self {
        Self::new(program, KvFormat::F32, Default::default())
    }

    /// One that follows a backend's KV format and its roundings to int8.
    pub fn following(program: &'a Program, kv: KvFormat, backend: &dyn Backend) -> Self {
        Self::like(program, kv, backend, false)
    }

    pub(crate) fn like(program: &'a Program, kv: KvFormat, backend: &dyn Backend, doubt: bool) -> Self {
        Self::new(program, kv, Rounding { backend: backend.roundings(), doubt })
    }

    fn new(program: &'a Program, kv: KvFormat, rounding: Rounding) -> Self {
        let (buffers, scores, sequences) = Default::default();
        Self { program, codec: Codec::new(program, kv).in_doubt(rounding.doubt), rounding, buffers, scores, sequences }
    }

    /// Runs a stage's layers.
    pub fn run(&mut self, stage: StageId, batch: &Batch) {
        self.begin(batch);
        self.program[stage].ops().for_each(|op| self.step(op, batch));
    }

    /// Forgets the buffers of the last batch.
    pub(crate) fn begin(&mut self, batch: &Batch) {
        let unset = |spec: &BufferSpec| vec![vec![f64::NAN; spec.width]; batch.tokens.len()];
        self.buffers = self.program.buffers.iter().map(unset).collect();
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
        let mut logits = product(&head.matrix, &normed, self.rounding);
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

    /// The logits of a router, for each row.
    pub(crate) fn router_logits(&self, router: &Router) -> Rows {
        product(&router.matrix, self.read(router.input), self.rounding.of_known_inputs())
    }

    /// The experts of each row.
    pub(crate) fn route(&self, router: &Router, logits: &Rows) -> Vec<Kept> {
        let chosen = |row: usize| router.chosen.map(|chosen| &self.read(chosen)[row][..]);
        logits.iter().enumerate().map(|(row, logits)| experts::keep(router, logits, chosen(row))).collect()
    }

    /// What the stream of an [`Experts`] would hold in each of these rows, if the row took these experts.
    pub(crate) fn mix(&self, op: &Experts, logits: &Rows, routes: &[(usize, Kept)]) -> Rows {
        let inputs = routes.iter().map(|&(row, _)| self.read(op.input)[row].clone()).collect();
        let weighed: Vec<_> =
            routes.iter().map(|(row, kept)| experts::weigh(&op.router, &logits[*row], kept)).collect();
        let mut results = experts::mix(op, self.rounding, &inputs, &weighed);
        for (result, &(row, _)) in results.iter_mut().zip(routes) {
            *result = scaled(op.scale, result);
            if !op.overwrite {
                add_scaled(result, 1.0, &self.read(op.stream)[row]);
            }
        }
        results
    }

    /// Runs an [`Experts`], with each row's experts given or else routed.
    pub(crate) fn experts(&mut self, op: &Experts, kept: Option<&[Kept]>) {
        let logits = self.router_logits(&op.router);
        let kept = kept.map_or_else(|| self.route(&op.router, &logits), <[Kept]>::to_vec);
        self.set(op.stream, self.mix(op, &logits, &kept.into_iter().enumerate().collect::<Vec<_>>()));
    }

    pub(crate) fn step(&mut self, op: &Op, batch: &Batch) {
        let (program, rounding) = (self.program, self.rounding.of_known_inputs());
        match op {
            Op::Embed { table, scale, replaceable, out } => {
                let copies = program[*out].width / table.columns();
                let feed = batch.feed.filter(|_| *replaceable);
                let own = |at| Some(feed?.embedding(at)?.iter().copied().map(f64::from).collect());
                let embedding = |at| own(at).unwrap_or_else(|| scaled(*scale, &row(table, batch.tokens[at] as usize)));
                self.write(*out, |_, at| embedding(at).repeat(copies));
            }
            Op::Feed { out } => self.write(*out, |_, at| {
                let (feed, mut row) = (batch.feed.expect("the batch has a feed"), vec![0.0; program[*out].width]);
                feed.fill(*out, at..at + 1, row.len(), &mut row).expect("the feed gives every row");
                row.into_iter().map(f64::from).collect()
            }),
            Op::Norm(op) => self.write(op.out, |buffers, _| normalize(op, buffers)),
            Op::Columns(Columns { input, out, parts, column }) => self.write(*out, |buffers, _| {
                let [pitch, width] = [input, out].map(|&buffer| program[buffer].width / parts);
                buffers(*input).chunks(pitch).flat_map(|part| &part[*column..][..width]).copied().collect()
            }),
            Op::NormAdd { input, norm, stream, scale } => {
                let width = norm.weight.as_ref().map_or(program[*input].width, |weight| weight.columns());
                let normed = |x: &Vec<f64>| x.chunks(width).flat_map(|part| rms(part, norm)).collect();
                self.add(*stream, 1.0, self.read(*input).iter().map(normed).collect());
                self.write(*stream, |buffers, _| scaled(*scale, buffers(*stream)));
            }
            Op::Project { input, parts } => {
                for (matrix, out) in parts {
                    self.set(*out, product(matrix, self.read(*input), rounding));
                }
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                self.add(*stream, *scale, product(matrix, self.read(*input), rounding));
            }
            Op::ProjectGroups { input, matrix, groups, out } => {
                let height = program[*out].width / groups;
                let results: Vec<Rows> = (0..*groups)
                    .map(|group| project_group(matrix, height, group, self.read(*input), rounding))
                    .collect();
                self.write(*out, |_, at| results.iter().flat_map(|rows| rows[at].clone()).collect());
            }
            Op::Activate { activation, scale, gate, up, out } => self.write(*out, |buffers, _| {
                let ones = vec![1.0; program[*gate].width];
                activate(*activation, &scaled(*scale, buffers(*gate)), up.map_or(&ones[..], |up| buffers(up)))
            }),
            Op::Attend(op) => {
                let results = self.by_sequence(batch, |sequence, view| sequence.attend(op, view));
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
            Op::Experts(op) => self.experts(op, None),
            Op::ReadStreams(op) => self.write(op.out, |buffers, _| streams::read(op, buffers)),
            Op::WriteStreams(op) => self.write(op.streams, |buffers, _| streams::write(op, buffers)),
            Op::Recall(op) => {
                self.write(op.out, |buffers, _| streams::recall(op, buffers));
                self.add(op.streams, 1.0, self.read(op.out).clone());
            }
            Op::LayerNorm { input, norm, out } => {
                self.write(*out, |buffers, _| sparse::layer_norm(buffers(*input), norm))
            }
            Op::AttendAll(op) => {
                let rotary = |view: &View| view.positions().map(|at| view.rotary(&op.rope, at, at)).collect();
                let positions = self.by_sequence(batch, |_, view| rotary(view));
                self.set(op.out, encoder::attend_all(op, op.qkv.map(|part| self.read(part)), &positions));
            }
            Op::Clamp { input, least, most, out } => self.write(*out, |buffers, _| {
                buffers(*input).iter().map(|value| value.clamp((*least).into(), (*most).into())).collect()
            }),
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

    pub(crate) fn set(&mut self, out: Buffer, rows: Rows) {
        assert!(rows.iter().all(|row| row.len() == self.program[out].width), "{out:?} has another width");
        self.buffers[out.index()] = rows;
    }

    /// Makes each row of a buffer from that row of all buffers, and its place in the batch.
    fn write(&mut self, out: Buffer, row: impl Fn(Row, usize) -> Vec<f64> + Sync) {
        let rows = (0..self.read(out).len()).into_par_iter().with_min_len(16);
        self.set(out, rows.map(|at| row(&|buffer| &self.read(buffer)[at], at)).collect());
    }

    fn add(&mut self, stream: Buffer, scale: f32, terms: Rows) {
        let sums = self.buffers[stream.index()].iter_mut();
        sums.zip(terms).for_each(|(sum, term)| add_scaled(sum, scale.into(), &term));
    }

    /// Takes each segment through its sequence, and joins the rows that they give.
    fn by_sequence(&mut self, batch: &Batch, step: impl Fn(&mut Sequence, &View) -> Rows) -> Rows {
        let (mut results, mut first_row, rounding) = (Vec::new(), 0, self.rounding);
        for &segment in batch.segments {
            let view = View {
                program: self.program,
                codec: &self.codec,
                buffers: &self.buffers,
                segment,
                first_row,
                horizon: batch.horizon(),
                rounding,
            };
            results.extend(step(self.sequences.entry(segment.slot).or_default(), &view));
            first_row += segment.rows;
        }
        results
    }
}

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

fn project_group(matrix: &Matrix, height: usize, group: usize, inputs: &Rows, rounding: Rounding) -> Rows {
    let first = matrix.rows.start + if matrix.rows.len() == height { 0 } else { group * height };
    let (own, width) = (matrix.with_rows(first..first + height), matrix.tensor.columns());
    product(&own, &inputs.iter().map(|input| input[group * width..][..width].to_vec()).collect(), rounding)
}
