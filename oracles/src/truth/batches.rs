//! Takes a sequence through a backend, plainly or traced.

use super::coverage::HEAD_ROWS;
use crate::agreement::Answer;
use crate::recording::Question;
use std::ops::Range;
use strata_ops::*;

/// The rows of the traced decode batches, in turn. The rows after a batch's first are tentative, as drafts are.
const WINDOWS: [usize; 6] = [1, 4, 1, MAX_WINDOW, 2, 3];

/// Cuts a range into pieces of `size`.
pub fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Sees a traced sequence: a batch, then the results of its operations in order, then its logits.
pub trait Watcher {
    fn begin(&mut self, batch: &Batch);

    /// One output of the operation at this place in the stage.
    fn result(&mut self, batch: &Batch, place: usize, buffer: Buffer, values: Vec<f32>);

    /// The logits of up to [`HEAD_ROWS`] of the batch's rows, from this one on.
    fn logits(&mut self, batch: &Batch, first: usize, logits: Vec<Vec<f32>>);
}

/// An [`Inspection`] without its backend.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub program: &'a Program,
    pub limits: &'a Limits,
    pub stage: StageId,
    pub tokens: &'a [u32],
    slot: usize,
    feed: &'a dyn Feed,
}

/// A sequence's feed, from one position on.
struct Later<'a>(&'a dyn Feed, usize);

impl Feed for Later<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()> {
        self.0.fill(buffer, self.1 + rows.start..self.1 + rows.end, stride, out)
    }

    fn embedding(&self, row: usize) -> Option<&[f32]> {
        self.0.embedding(self.1 + row)
    }
}

/// The logits of some rows of the last batch.
fn logits(backend: &mut dyn Backend, limits: &Limits, rows: Range<usize>) -> Result<Vec<Vec<f32>>> {
    let mut all = Vec::new();
    for rows in cut(rows, limits.decode_rows) {
        backend.head(rows.clone())?;
        for row in rows {
            all.push(backend.logits(row)?);
        }
    }
    Ok(all)
}

impl<'a> Sequence<'a> {
    pub fn of(inspection: Inspection<'a>) -> (Self, &'a mut dyn Backend) {
        let Inspection { backend, program, limits, stage, slot, tokens, feed } = inspection;
        (Self { program, limits, stage, tokens, slot, feed }, backend)
    }

    pub fn head(&self) -> &'a Head {
        self.program[self.stage].head.as_ref().expect("a stage that predicts tokens has a head")
    }

    pub fn with_batch<T>(&self, kind: BatchKind, rows: Range<usize>, work: impl FnOnce(&Batch) -> T) -> T {
        let segments = [Segment { slot: self.slot, position: rows.start, rows: rows.len(), tentative: 0 }];
        let feed = Later(self.feed, rows.start);
        work(&Batch { kind, segments: &segments, tokens: &self.tokens[rows], feed: Some(&feed) })
    }

    /// Reads it as the engine would, and gives `each` the logits of every position from `first` on.
    pub fn read(
        &self,
        backend: &mut dyn Backend,
        prompt: usize,
        first: usize,
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        let prompts = cut(0..prompt, self.limits.span).map(|rows| (BatchKind::Prompt, rows));
        for (kind, rows) in prompts.chain(cut(prompt..self.tokens.len(), 1).map(|rows| (BatchKind::Decode, rows))) {
            self.with_batch(kind, rows.clone(), |batch| backend.run(self.stage, batch))?;
            for asked in cut(first.saturating_sub(rows.start)..rows.len(), HEAD_ROWS) {
                logits(backend, self.limits, asked)?.iter().for_each(|logits| each(logits));
            }
        }
        backend.finish()
    }

    /// Reads it traced, with at most `most` rows in a prompt batch.
    pub fn trace(
        &self,
        backend: &mut dyn Backend,
        prompt: usize,
        most: usize,
        watcher: &mut dyn Watcher,
    ) -> Result<()> {
        for rows in cut(0..prompt, most.min(self.limits.chunk)) {
            self.with_batch(BatchKind::Prompt, rows.clone(), |batch| {
                watcher.begin(batch);
                backend
                    .trace(self.stage, batch, &mut |place, out, values| watcher.result(batch, place, out, values))?;
                cut(0..rows.len(), HEAD_ROWS).try_for_each(|rows| {
                    logits(backend, self.limits, rows.clone()).map(|logits| watcher.logits(batch, rows.start, logits))
                })
            })?;
        }
        cut(prompt..self.tokens.len(), HEAD_ROWS).try_for_each(|rows| self.trace_steps(backend, rows, watcher))
    }

    /// Shows several decode batches as one, which spares the interpreter from expanding every weight for each.
    fn trace_steps(&self, backend: &mut dyn Backend, rows: Range<usize>, watcher: &mut dyn Watcher) -> Result<()> {
        let (mut results, mut all_logits) = (Vec::<(usize, Buffer, Vec<f32>)>::new(), Vec::new());
        let mut windows = WINDOWS.into_iter().cycle();
        while let start = rows.start + all_logits.len()
            && start < rows.end
        {
            let count = windows.next().unwrap_or(1).min(rows.end - start).min(self.limits.decode_rows);
            let mut taken = 0;
            let mut tap = |place, out, values: Vec<f32>| {
                match results.get_mut(taken) {
                    Some((.., earlier)) => earlier.extend(values),
                    None => results.push((place, out, values)),
                }
                taken += 1;
            };
            self.with_batch(BatchKind::Decode, start..start + count, |batch| {
                let segments = [Segment { tentative: count - 1, ..batch.segments[0] }];
                backend.trace(self.stage, &Batch { segments: &segments, ..*batch }, &mut tap)
            })?;
            all_logits.extend(logits(backend, self.limits, 0..count)?);
        }
        self.with_batch(BatchKind::Decode, rows, |batch| {
            watcher.begin(batch);
            results.into_iter().for_each(|(place, out, values)| watcher.result(batch, place, out, values));
            watcher.logits(batch, 0, all_logits);
        });
        Ok(())
    }
}

/// A backend's answers to a question about the sequence.
pub fn answers(inspection: Inspection, question: &Question) -> Result<Vec<Answer>> {
    let ((sequence, backend), mut answers) = (Sequence::of(inspection), Vec::new());
    sequence.read(backend, question.prompt, question.first, |logits| {
        answers.push(Answer::new(&widened(logits), &question.ids[answers.len()]));
    })?;
    Ok(answers)
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}
