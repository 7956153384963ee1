//! Runs the interpreters beside a traced backend, one operation at a time.

use super::batches::{Sequence, Watcher, widened};
use super::choices::{follow_router, largest, selection_error};
use super::coverage::Coverage;
use super::findings::{Observations, Place, RowError};
use crate::agreement::{Answer, Position, likeliest};
use crate::math::size;
use crate::{Interpreter, Rows};
use rayon::prelude::*;
use std::hash::{DefaultHasher, Hasher};
use strata_ops::*;

/// The tokens whose log-probabilities are compared at a position.
const TOKENS: usize = 10;

/// The steps of f32, in which a stream is held however little is added to it.
const STEP: f64 = f32::EPSILON as f64;

pub struct Audit<'a> {
    sequence: Sequence<'a>,
    ops: Vec<&'a Op>,
    places: Vec<Place>,
    /// Both take the backend's inputs for each operation. The second is in [doubt](crate::rounding::Rounding).
    fed: [Interpreter<'a>; 2],
    /// The truth and the yardstick, which take their own.
    free: Option<[Interpreter<'a>; 2]>,
    /// The batch's next operation, and those of its results that have come.
    next: usize,
    results: Vec<Rows>,
    /// A hash of each position's logits, when it was read plainly.
    plain: Vec<u64>,
    seen: Observations,
}

fn hash(logits: &[f32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    logits.iter().for_each(|logit| hasher.write_u32(logit.to_bits()));
    hasher.finish()
}

/// Whether an operation adds to this buffer, so that its error is a share of what it adds.
fn adds_to(op: &Op, buffer: Buffer) -> bool {
    match op {
        Op::ProjectAdd { .. } => true,
        Op::Experts(op) => !op.overwrite,
        Op::Convolve(op) => matches!(op.result, Convolved::Added { .. }),
        Op::Recall(op) => op.streams == buffer,
        _ => false,
    }
}

/// The largest errors of a backend's row and of a doubted one, as shares of the size of the expected row less `before`.
/// Where a NaN is expected, the buffer may hold anything.
fn errors(rows: [&[f64]; 2], expected: &[f64], before: Option<&[f64]>) -> [f64; 2] {
    let columns = || (0..expected.len()).filter(|&column| !expected[column].is_nan());
    let added: Vec<f64> = columns().map(|column| expected[column] - before.map_or(0.0, |row| row[column])).collect();
    rows.map(|row| {
        let error = |column: usize| match (row[column] - expected[column]).abs() {
            error if error.is_finite() => (error - STEP * expected[column].abs()).max(0.0),
            _ => f64::INFINITY,
        };
        match largest(columns().map(error)) {
            0.0 => 0.0,
            error => error / size(&added),
        }
    })
}

impl<'a> Audit<'a> {
    pub fn new(sequence: Sequence<'a>, backend: &dyn Backend, coverage: Coverage) -> Self {
        let (program, stage) = (sequence.program, &sequence.program[sequence.stage]);
        let like = |doubt| Interpreter::like(program, sequence.limits.kv, backend, doubt);
        Self {
            sequence,
            ops: stage.ops().collect(),
            places: Place::all(stage),
            fed: [false, true].map(like),
            free: coverage.whole.then(|| [Interpreter::exact(program), like(true)]),
            next: 0,
            results: Vec::new(),
            plain: Vec::new(),
            seen: Observations { layers: coverage.layers, positions: sequence.tokens.len(), ..Observations::default() },
        }
    }

    /// Takes the logits of the next position, as it was read plainly.
    pub fn expect(&mut self, logits: &[f32]) {
        self.plain.push(hash(logits));
    }

    pub fn finish(self) -> Observations {
        self.seen
    }

    /// Takes the operations whose results have all come.
    fn advance(&mut self, batch: &Batch) {
        while let Some(&op) = self.ops.get(self.next).filter(|op| op.writes().len() == self.results.len()) {
            let mut results: Vec<_> = op.writes().into_iter().zip(self.results.drain(..)).collect();
            if self.seen.layers[self.places[self.next].layer] {
                self.judge(op, batch, &mut results);
            }
            for (buffer, rows) in results {
                self.fed[0].set(buffer, rows.clone());
                self.fed[1].set(buffer, rows);
            }
            self.next += 1;
        }
    }

    fn judge(&mut self, op: &Op, batch: &Batch, results: &mut [(Buffer, Rows)]) {
        let ([expected, doubted], free) = (&mut self.fed, self.free.iter_mut().flatten());
        let before = |&(out, _): &(Buffer, Rows)| adds_to(op, out).then(|| expected.read(out).clone());
        let before: Vec<Option<Rows>> = results.iter().map(before).collect();
        // A product of known inputs leaves no doubt.
        let is_certain = !op.matrices().is_empty() && !matches!(op, Op::Experts(_));
        if let Op::Experts(op) = op {
            let kept = follow_router(op, [&mut *expected, &mut *doubted], &results[0].1);
            free.for_each(|free| free.experts(op, Some(&kept)));
        } else {
            let all: Vec<_> = free.chain([&mut *expected]).chain((!is_certain).then_some(&mut *doubted)).collect();
            all.into_par_iter().for_each(|interpreter| interpreter.step(op, batch));
        }
        let (expected, doubted) = (&*expected, if is_certain { &*expected } else { &*doubted });
        let rows: Vec<[f64; 2]> = if let Op::Select(op) = op {
            let judge = |(row, selection): (usize, &mut Vec<f64>)| {
                let (scores, doubted) = (&expected.scores(op.out)[row], &doubted.scores(op.out)[row]);
                let error = selection_error(selection, scores);
                if error.is_infinite() {
                    // What is no selection at all cannot be followed.
                    selection.clone_from(&expected.read(op.out)[row]);
                }
                [error, errors([doubted; 2], scores, None)[0]]
            };
            let rows = results[0].1.iter_mut().enumerate().map(judge).collect();
            self.free.iter_mut().flatten().for_each(|free| free.set(op.out, results[0].1.clone()));
            rows
        } else {
            let of_row = |row: usize| {
                let each = results.iter().zip(&before).map(|((out, actual), before)| {
                    let before = before.as_ref().map(|before| &before[row][..]);
                    errors([&actual[row], &doubted.read(*out)[row]], &expected.read(*out)[row], before)
                });
                each.reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])])
            };
            (0..batch.tokens.len()).into_par_iter().filter_map(of_row).collect()
        };
        self.note(self.next, batch, 0, rows);
    }

    /// Keeps the errors of some rows of an operation, from the batch's row `first` on.
    fn note(&mut self, index: usize, batch: &Batch, first: usize, rows: Vec<[f64; 2]>) {
        if !rows.is_empty() {
            let rows = rows.into_iter().zip(batch.segments[0].position + first..);
            let seen = self.seen.rows.entry(self.places[index].through(batch.kind)).or_default();
            seen.extend(rows.map(|([error, doubt], position)| RowError { position, error, doubt }));
        }
    }
}

impl Watcher for Audit<'_> {
    fn begin(&mut self, batch: &Batch) {
        self.fed.iter_mut().chain(self.free.iter_mut().flatten()).for_each(|interpreter| interpreter.begin(batch));
        self.next = 0;
        self.advance(batch);
    }

    fn result(&mut self, batch: &Batch, place: usize, buffer: Buffer, values: Vec<f32>) {
        assert_eq!(place, self.next, "a backend gives results in order");
        self.results.push(values.chunks(self.sequence.program[buffer].width).map(widened).collect());
        self.advance(batch);
    }

    fn logits(&mut self, batch: &Batch, first: usize, logits: Vec<Vec<f32>>) {
        let (head, rows, start) =
            (self.sequence.head(), first..first + logits.len(), batch.segments[0].position + first);
        let changed = (start..).zip(&logits).find(|&(position, logits)| self.plain[position] != hash(logits));
        self.seen.unsteady = self.seen.unsteady.or(changed.map(|(position, _)| position));
        if self.free.is_none() && first > 0 {
            return;
        }
        let logits: Rows = logits.into_iter().map(|logits| widened(&logits)).collect();
        let [expected, doubted] = self.fed.each_ref().map(|fed| fed.logits(head, rows.clone()));
        let of_row = |row: usize| errors([&logits[row], &doubted[row]], &expected[row], None);
        self.note(self.ops.len(), batch, first, (0..logits.len()).into_par_iter().map(of_row).collect());
        drop((expected, doubted));

        let Some(free) = &self.free else { return };
        let [truth, yardstick] = free.each_ref().map(|free| free.logits(head, rows.clone()));
        let compare = |row: usize| {
            let tokens = likeliest(&truth[row], TOKENS);
            let [truth, yardstick, ours] =
                [&truth, &yardstick, &logits].map(|logits| Answer::new(&logits[row], &tokens));
            (Position { tokens, truth: truth.logprobs, yardstick: yardstick.logprobs }, ours)
        };
        let seen = &mut self.seen.logits[usize::from(batch.kind == BatchKind::Decode)];
        seen.par_extend((0..logits.len()).into_par_iter().map(compare));
    }
}
