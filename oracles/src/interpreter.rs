//! Running a program, one operation at a time over a whole batch.

use crate::delta_rule::Memory;
use crate::math::{add_scaled, product, rms, row, swiglu};
use crate::pages::{Codec, Page, Side};
use crate::{Rows, attention, experts};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::*;

/// Coarse roundings that some backends make. The interpreter follows them, so that bounds need no room for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roundings {
    /// Queries are rounded to Q8_0, as ggml does when the keys are.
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
    sequences: HashMap<usize, Sequence>,
}

#[derive(Default)]
struct Sequence {
    pages: Vec<Page>,
    dictated: Option<Vec<Page>>,
    /// A copy for each position at which the next segment may start, so that nothing is ever replayed.
    memories: HashMap<State, HashMap<usize, Memory>>,
    kept: HashMap<(Ring, usize), Vec<f64>>,
}

/// Each segment, with its rows in the batch.
fn segments<'a>(batch: &Batch<'a>) -> impl Iterator<Item = (&'a Segment, Range<usize>)> {
    batch.segments.iter().scan(0, |end, segment| {
        *end += segment.rows;
        Some((segment, *end - segment.rows..*end))
    })
}

impl<'a> Interpreter<'a> {
    /// Starts with no sequences.
    pub fn new(program: &'a Program, kv: KvFormat, roundings: Roundings) -> Self {
        Self { program, codec: Codec::new(program, kv), roundings, buffers: Vec::new(), sequences: HashMap::new() }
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

    /// The logits of some rows of the last batch.
    pub fn logits(&self, head: &Head, rows: Range<usize>) -> Rows {
        let normed = self.read(head.input)[rows].iter().map(|x| rms(x, &head.norm)).collect();
        let mut logits = product(&head.matrix, &normed);
        logits.iter_mut().flatten().for_each(|logit| *logit *= f64::from(head.scale));
        logits
    }

    /// The page in which the interpreter stored a position of a sequence.
    pub fn page(&self, slot: usize, position: usize) -> &[u8] {
        &self.sequences[&slot].pages[position / PAGE_CELLS]
    }

    /// Makes attention read these pages in place of those that the interpreter stores.
    ///
    /// A key on the edge between two codes may round either way. Given a backend's own pages, the comparison of
    /// results stays as sharp with 4 bits as with 32, and the pages are compared apart.
    pub fn dictate(&mut self, slot: usize, pages: Vec<Page>) {
        self.sequences.entry(slot).or_default().dictated = Some(pages);
    }

    fn step(&mut self, op: &Op, batch: &Batch) {
        match op {
            Op::Embed { table, scale, out } => {
                let scaled = |&token: &u32| row(table, token as usize).iter().map(|x| f64::from(*scale) * x).collect();
                self.buffers[out.index()] = batch.tokens.iter().map(scaled).collect();
            }
            Op::Norm { input, norm, out, column } => {
                for row in 0..batch.tokens.len() {
                    let normed = rms(&self.read(*input)[row], norm);
                    self.buffers[out.index()][row][*column..][..normed.len()].copy_from_slice(&normed);
                }
            }
            Op::Project { input, parts } => {
                for (matrix, out) in parts {
                    self.buffers[out.index()] = product(matrix, self.read(*input));
                }
            }
            Op::ProjectAdd { input, matrix, scale, stream } => {
                self.add(*stream, *scale, product(matrix, self.read(*input)));
            }
            Op::Swiglu { gate, up, out } => self.buffers[out.index()] = swiglu(self.read(*gate), self.read(*up)),
            Op::Attend(op) => segments(batch).for_each(|(segment, rows)| self.attend(op, segment, rows)),
            Op::DeltaRule(op) => segments(batch).for_each(|(segment, rows)| self.delta_rule(op, segment, rows)),
            Op::Experts(op) => {
                let int8 = batch.kind == BatchKind::Decode || self.roundings.prompt_experts;
                self.add(op.stream, op.scale, experts::mix(op, int8, self.read(op.input)));
            }
            Op::Keep { input, ring, last_only } => {
                for (segment, rows) in segments(batch) {
                    let kept = &mut self.sequences.entry(segment.slot).or_default().kept;
                    for (offset, row) in rows.enumerate().rev().take(if *last_only { 1 } else { MAX_WINDOW }) {
                        kept.insert((*ring, segment.position + offset), self.buffers[input.index()][row].clone());
                    }
                }
            }
            Op::Previous { ring, batch: source, out } => {
                for (segment, rows) in segments(batch) {
                    for (offset, row) in rows.enumerate() {
                        self.buffers[out.index()][row] = match (segment.position + offset, source) {
                            (0, _) => vec![0.0; self.program[*ring]],
                            (_, Some(source)) if offset > 0 => self.read(*source)[row - 1].clone(),
                            (position, _) => self.sequences[&segment.slot].kept[&(*ring, position - 1)].clone(),
                        };
                    }
                }
            }
        }
    }

    fn add(&mut self, stream: Buffer, scale: f32, terms: Rows) {
        let sums = self.buffers[stream.index()].iter_mut();
        sums.zip(terms).for_each(|(sum, term)| add_scaled(sum, scale.into(), &term));
    }

    fn attend(&mut self, op: &Attend, segment: &Segment, rows: Range<usize>) {
        let (spec, end) = (self.program[op.cache], segment.position + segment.rows);
        let Sequence { pages, dictated, .. } = self.sequences.entry(segment.slot).or_default();
        pages.resize(pages.len().max(end.div_ceil(PAGE_CELLS)), Arc::new(self.codec.blank()));
        for (row, position) in rows.clone().zip(segment.position..) {
            let prepare = |head| attention::prepare(head, op.k_norm.as_ref(), &op.rope, position);
            let key: Vec<f64> = self.buffers[op.k.index()][row].chunks(spec.width).flat_map(prepare).collect();
            let page = Arc::make_mut(&mut pages[position / PAGE_CELLS]);
            self.codec.write(page, op.cache, Side::Key, position, &key);
            self.codec.write(page, op.cache, Side::Value, position, &self.buffers[op.v.index()][row]);
        }
        let Some(out) = op.out else { return };
        let cells = attention::cells(&self.codec, dictated.as_ref().unwrap_or(pages), op.cache, end);
        for (row, position) in rows.zip(segment.position..) {
            let q = &self.read(op.q)[row];
            self.buffers[out.index()][row] = attention::attend(op, spec, &cells, q, position, self.roundings.queries);
        }
    }

    fn delta_rule(&mut self, op: &DeltaRule, segment: &Segment, rows: Range<usize>) {
        let copies = self.sequences.entry(segment.slot).or_default().memories.entry(op.state).or_default();
        let mut memory = match segment.position {
            0 => Memory::new(self.program[op.state]),
            position => copies.remove(&position).expect("a segment starts where the last one left a state"),
        };
        copies.clear();
        for (row, next) in rows.clone().zip(segment.position + 1..) {
            let inputs = [op.qkv, op.z, op.alpha, op.beta].map(|buffer| &self.buffers[buffer.index()][row][..]);
            self.buffers[op.out.index()][row] = memory.step(op, inputs);
            if row + 1 + segment.tentative >= rows.end {
                copies.insert(next, memory.clone());
            }
        }
    }
}
