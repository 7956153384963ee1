//! Finds the operations in which two backends differ that must not. One saves its results, and the other reads them.

use super::batches::{Sequence, Watcher};
use super::findings::Place;
use crate::agreement::tidy;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use strata_ops::*;

/// What a backend does with the file of results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Role {
    Save,
    Compare,
}

/// How one operation's results differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    /// Which.
    pub place: Place,
    /// The first position at which any bit does.
    pub position: Option<usize>,
    /// The largest difference, as a share of its row's root mean square.
    pub worst: f64,
}

/// Watches one backend.
pub struct Differences<'a> {
    sequence: Sequence<'a>,
    ops: Vec<&'a Op>,
    places: Vec<Place>,
    file: File,
    role: Role,
    /// Where each result has its rows in the file, and how many values are taken.
    offsets: BTreeMap<(usize, usize), usize>,
    taken: usize,
    found: BTreeMap<Place, Difference>,
    failure: Option<io::Error>,
}

impl<'a> Differences<'a> {
    /// Traces the sequence, whose first `prompt` tokens take the prompt kernels, and gives every operation in order.
    pub fn find(inspection: Inspection<'a>, prompt: usize, path: &Path, role: Role) -> Result<Vec<Difference>> {
        let failed = |source| Error::Io { what: format!("using the results in {}", path.display()), source };
        let file = if role == Role::Save { File::create(path) } else { File::open(path) }.map_err(failed)?;
        let (sequence, backend) = Sequence::of(inspection);
        let stage = &sequence.program[sequence.stage];
        let (ops, places, (offsets, taken, found, failure)) =
            (stage.ops().collect(), Place::all(stage), Default::default());
        let mut watcher = Self { sequence, ops, places, file, role, offsets, taken, found, failure };
        sequence.trace(backend, prompt, usize::MAX, &mut watcher)?;
        watcher.failure.map_or(Ok(watcher.found.into_values().collect()), |source| Err(failed(source)))
    }

    /// The columns that an operation has written in the row of a position. The others hold anything.
    fn written(&self, index: usize, width: usize, position: usize) -> Vec<Range<usize>> {
        let (parts, start, count) = match self.ops.get(index) {
            Some(Op::Norm(op)) => (op.parts, op.column, op.width),
            Some(Op::Select(op)) => (1, 0, width.min((position + 1) / self.sequence.program[op.cache].group())),
            _ => (1, 0, width),
        };
        (0..parts).map(|part| part * width / parts + start).map(|start| start..start + count).collect()
    }

    /// Saves or compares rows of the result that `key` names.
    fn take(
        &mut self,
        key: (usize, usize),
        kind: BatchKind,
        first: usize,
        width: usize,
        values: &[f32],
    ) -> io::Result<()> {
        // The two backends may cut the sequence differently, so a result has room for every position.
        let offset = *self.offsets.entry(key).or_insert(self.taken);
        self.taken = self.taken.max(offset + width * self.sequence.tokens.len());
        self.file.seek(SeekFrom::Start(4 * (offset + first * width) as u64))?;
        if self.role == Role::Save {
            return self
                .file
                .write_all(values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened());
        }
        let mut saved = vec![[0; 4]; values.len()];
        self.file.read_exact(saved.as_flattened_mut())?;
        let place = self.places[key.0].through(kind);
        let mut found =
            self.found.remove(&place).unwrap_or(Difference { place: place.clone(), position: None, worst: 0.0 });
        for ((ours, theirs), position) in values.chunks(width).zip(saved.chunks(width)).zip(first..) {
            let columns = self.written(key.0, width, position).into_iter().flatten();
            let pairs: Vec<_> = columns.map(|column| (ours[column], f32::from_le_bytes(theirs[column]))).collect();
            if pairs.iter().any(|(ours, theirs)| ours.to_bits() != theirs.to_bits()) {
                let unit = crate::math::size(&pairs.iter().map(|pair| pair.1.into()).collect::<Vec<_>>());
                let worst =
                    pairs.iter().map(|(ours, theirs)| (ours - theirs).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
                found.position = found.position.or(Some(position));
                found.worst = found.worst.max(tidy(f64::from(worst) / unit));
            }
        }
        self.found.insert(place, found);
        Ok(())
    }
}

impl Watcher for Differences<'_> {
    fn begin(&mut self, _: &Batch) {}

    fn result(&mut self, batch: &Batch, place: usize, buffer: Buffer, values: Vec<f32>) {
        let (first, width) = (batch.segments[0].position, self.sequence.program[buffer].width);
        let taken = self.take((place, buffer.index()), batch.kind, first, width, &values);
        self.failure = self.failure.take().or(taken.err());
    }

    fn logits(&mut self, batch: &Batch, first: usize, logits: Vec<Vec<f32>>) {
        let first = batch.segments[0].position + first;
        let taken = self.take((self.ops.len(), 0), batch.kind, first, logits[0].len(), &logits.concat());
        self.failure = self.failure.take().or(taken.err());
    }
}
