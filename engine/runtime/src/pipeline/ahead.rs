//! The batches that were announced, and the threads that take them through all stages but the last.

use super::stage::{Hidden, Stage, fed};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, JoinHandle};
use strata_ops::{Batch, BatchKind, Buffer, Error, Feed, Result, Segment, StageId};

/// A batch with a copy of all that it is fed.
struct Job {
    pass: StageId,
    kind: BatchKind,
    segments: Vec<Segment>,
    tokens: Vec<u32>,
    embeddings: Embeddings,
    hidden: Hidden,
    done: Sender<Result<Hidden>>,
}

/// For each row, its own embedding if it has one.
struct Embeddings(Vec<Option<Vec<f32>>>);

impl Feed for Embeddings {
    fn fill(&self, _: Buffer, _: Range<usize>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("every buffer that is fed was copied")
    }

    fn embedding(&self, row: usize) -> Option<&[f32]> {
        self.0[row].as_deref()
    }
}

pub(super) struct Ahead {
    /// To the first stage. Dropping it ends the threads, one after another.
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
    /// The batches that have yet to be run, in order.
    waiting: Vec<(Vec<Segment>, Receiver<Result<Hidden>>)>,
}

fn serve(stage: &Stage, jobs: Receiver<Job>, next: Option<Sender<Job>>) {
    for mut job in jobs {
        let batch = Batch { kind: job.kind, segments: &job.segments, tokens: &job.tokens, feed: Some(&job.embeddings) };
        let ran = catch_unwind(AssertUnwindSafe(|| stage.run(job.pass, &batch, &mut job.hidden, None)));
        let ran = ran.unwrap_or_else(|_| Err(Error::Device(format!("{}: its backend panicked", stage.name))));
        match (ran, &next) {
            (Ok(()), Some(next)) => drop(next.send(job)),
            (ran, _) => drop(job.done.send(ran.map(|()| job.hidden))),
        }
    }
}

impl Ahead {
    pub(super) fn start(stages: &[Arc<Stage>]) -> Result<Self> {
        let mut ahead = Self { jobs: None, threads: Vec::new(), waiting: Vec::new() };
        for (index, stage) in stages.iter().cloned().enumerate().rev() {
            let (sender, jobs) = channel();
            let next = ahead.jobs.replace(sender);
            let thread = Builder::new().name(format!("strata-stage-{index}")).spawn(move || serve(&stage, jobs, next));
            ahead
                .threads
                .push(thread.map_err(|source| Error::Io { what: "starting a stage's thread".into(), source })?);
        }
        Ok(ahead)
    }

    pub(super) fn send(&mut self, stages: &[Arc<Stage>], pass: StageId, batch: &Batch) -> Result<()> {
        let (rows, mut hidden, mut made) = (batch.tokens.len(), Hidden::new(), Vec::new());
        for stage in stages {
            for &(buffer, width) in stage.fed.iter().filter(|(buffer, _)| !made.contains(buffer)) {
                let values = hidden.entry(buffer).or_insert_with(|| vec![0.0; rows * width]);
                fed(batch)?.fill(buffer, 0..rows, width, values)?;
            }
            made.extend(&stage.outputs);
        }
        let embeddings = Embeddings((0..rows).map(|row| batch.feed?.embedding(row).map(Vec::from)).collect());
        let ((done, result), kind, tokens) = (channel(), batch.kind, batch.tokens.into());
        if let Some(jobs) = &self.jobs {
            drop(jobs.send(Job { pass, kind, segments: batch.segments.into(), tokens, embeddings, hidden, done }));
            self.waiting.push((batch.segments.into(), result));
        }
        Ok(())
    }

    /// Waits for a batch, if it was announced.
    pub(super) fn take(&mut self, batch: &Batch) -> Option<Result<Hidden>> {
        let index = self.waiting.iter().position(|(segments, _)| segments == batch.segments)?;
        let ended = |_| Err(Error::Device("a stage's thread has ended".into()));
        Some(self.waiting.remove(index).1.recv().unwrap_or_else(ended))
    }

    /// Waits for the batches of a sequence that will not be run after all, as when an earlier one has failed.
    pub(super) fn abandon(&mut self, slot: usize) {
        let own = self.waiting.extract_if(.., |(segments, _)| segments.iter().any(|segment| segment.slot == slot));
        own.for_each(|(_, result)| drop(result.recv()));
    }
}

impl Drop for Ahead {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
