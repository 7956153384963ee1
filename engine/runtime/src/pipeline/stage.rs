//! One backend of a pipeline, and the streams that pass between them.

use super::saved::Parts;
use crate::plan::{StageLayout, weight_bytes_per_token};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use strata_ops::{Backend, Batch, Buffer, Error, ExpertCounters, Feed, Limits, Op, Result, Roundings, StageId, Tap};

/// Buffers with all their rows of a batch, one after another.
pub(crate) type Hidden = HashMap<Buffer, Vec<f32>>;

/// Feeds what earlier stages have made, and leaves the rest to the batch's own feed.
struct Relay<'a> {
    hidden: &'a Hidden,
    batch: &'a Batch<'a>,
}

impl Feed for Relay<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> Result<()> {
        let Some(values) = self.hidden.get(&buffer) else { return fed(self.batch)?.fill(buffer, rows, stride, out) };
        let width = values.len() / self.batch.tokens.len();
        let from = values[rows.start * width..rows.end * width].chunks(width);
        out.chunks_mut(stride).zip(from).for_each(|(out, row)| out[..width].copy_from_slice(row));
        Ok(())
    }

    fn embedding(&self, row: usize) -> Option<&[f32]> {
        self.batch.feed?.embedding(row)
    }

    fn is_mutual(&self) -> bool {
        self.batch.horizon().is_some()
    }
}

pub(super) fn fed<'a>(batch: &Batch<'a>) -> Result<&'a dyn Feed> {
    batch.feed.ok_or_else(|| Error::Refused("this stage needs a batch with a feed".into()))
}

/// For `map_err`: puts the name of a stage before its error.
pub(crate) fn blame(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Refused(why) => Error::Refused(format!("{name}: {why}")),
        Error::OutOfMemory(why) => Error::OutOfMemory(format!("{name}: {why}")),
        Error::Device(why) => Error::Device(format!("{name}: {why}")),
        error @ Error::Io { .. } => error,
    }
}

pub(crate) struct Stage {
    pub(super) name: String,
    backend: Mutex<Box<dyn Backend>>,
    /// Those of when it last handed on a batch.
    counters: Mutex<ExpertCounters>,
    /// Each buffer that its main pass is fed, with its width.
    pub(super) fed: Vec<(Buffer, usize)>,
    /// What it hands on to the next stage.
    pub(super) outputs: Vec<Buffer>,
    written: HashSet<Buffer>,
    /// How many of its first operations only take its inputs, and how many of the model's come before the others.
    inputs: usize,
    earlier_ops: usize,
    pub(super) parts: Parts,
    pub(super) roundings: Roundings,
    pub(super) bytes_per_token: usize,
}

/// A panic in a backend is reported with its request, and the next call finds out what is left of the device.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stage {
    pub(crate) fn new(layout: &StageLayout, limits: &Limits, backend: Box<dyn Backend>, hands_on: bool) -> Self {
        let (slice, program) = (&layout.slice, &layout.slice.program);
        let fed = |op: &Op| if let Op::Feed { out } = *op { Some((out, program[out].width)) } else { None };
        Self {
            name: layout.name.clone(),
            roundings: backend.roundings(),
            backend: backend.into(),
            counters: Mutex::default(),
            fed: program.stages[0].ops().filter_map(fed).collect(),
            outputs: if hands_on { slice.outputs.clone() } else { Vec::new() },
            written: program.ops().flat_map(Op::writes).collect(),
            inputs: slice.inputs.len(),
            earlier_ops: slice.earlier_ops,
            parts: Parts::new(layout, limits),
            bytes_per_token: weight_bytes_per_token(program).iter().sum(),
        }
    }

    /// Calls the backend once it is free.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut dyn Backend) -> Result<T>) -> Result<T> {
        work(&mut **lock(&self.backend)).map_err(blame(&self.name))
    }

    pub(super) fn writes(&self, buffer: Buffer) -> bool {
        self.written.contains(&buffer)
    }

    /// Runs the main pass with its inputs from `hidden`, and leaves its outputs there.
    pub(super) fn run(&self, pass: StageId, batch: &Batch, hidden: &mut Hidden, tap: Option<Tap>) -> Result<()> {
        self.with(|backend| {
            let relayed = Batch { feed: Some(&Relay { hidden, batch }), ..*batch };
            match tap {
                Some(tap) => backend.trace(pass, &relayed, &mut |place, out, values| {
                    if let Some(place) = place.checked_sub(self.inputs) {
                        tap(self.earlier_ops + place, out, values);
                    }
                })?,
                None => backend.run(pass, &relayed)?,
            }
            for &buffer in &self.outputs {
                hidden.insert(buffer, backend.read(buffer)?);
            }
            *lock(&self.counters) = backend.counters();
            Ok(())
        })
    }

    /// It does not wait for a batch that is under way.
    pub(super) fn counters(&self) -> ExpertCounters {
        self.backend.try_lock().map_or_else(|_| *lock(&self.counters), |mut backend| backend.counters())
    }
}
