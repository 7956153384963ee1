//! Brings the results of operations to the host.

use super::GpuBackend;
use crate::layout::{Frame, View};
use crate::lower::{Step, copy_words};
use crate::memory::{Pinned, bytes_of_mut};
use strata_ops::{Buffer, Op, Result, Stage, Tap};

/// The rows of a view, from its bytes.
fn values(view: View, bytes: &[u8]) -> Vec<f32> {
    let rows = bytes.as_chunks().0.chunks(view.stride());
    rows.flat_map(|row| row[..view.width].iter().copied().map(f32::from_le_bytes)).collect()
}

impl GpuBackend {
    /// Some rows of a view, once the queue has finished.
    pub(super) fn download(&self, view: View, rows: usize) -> Result<Vec<f32>> {
        let mut padded = vec![0f32; rows * view.stride()];
        self.executor.queue.download(bytes_of_mut(&mut padded), view.address)?;
        Ok(if view.stride() == view.width { padded } else { values(view, bytes_of_mut(&mut padded)) })
    }

    /// Waits for some operations of a prompt, of which the first has the place `first`, and gives `tap` their results.
    pub(super) fn tap_prompt(&mut self, ops: &[Op], first: usize, frame: &Frame, rows: usize, tap: Tap) -> Result<()> {
        self.executor.finish()?;
        for (op, place) in ops.iter().zip(first..) {
            for out in op.writes() {
                tap(place, out, self.download(frame.buffers[out.index()], rows)?);
            }
        }
        Ok(())
    }
}

/// Pinned RAM for every result of a decode batch. The host cannot stop a step to look, so the step copies them.
pub struct Copies {
    memory: Pinned,
    /// The operation's place, its buffer, where that lies on the device, and the offset of its copy.
    results: Vec<(usize, Buffer, View, usize)>,
    rows: usize,
}

impl Copies {
    pub fn new(stage: &Stage, frame: &Frame, rows: usize, pin: impl FnOnce(usize) -> Result<Pinned>) -> Result<Self> {
        let (mut results, mut bytes) = (Vec::new(), 0);
        for (place, op) in stage.ops().enumerate() {
            for out in op.writes() {
                let view = frame.buffers[out.index()];
                results.push((place, out, view, bytes));
                bytes += rows * view.row_bytes();
            }
        }
        Ok(Self { memory: pin(bytes)?, results, rows })
    }

    /// A batch's steps, with each copy as soon as its result is there.
    pub fn among(&self, steps: Vec<Step>) -> Vec<Step> {
        let (mut all, mut results) = (Vec::new(), self.results.iter().peekable());
        for step in steps {
            let done = if let Step::Done(done) = step { done } else { 0 };
            all.push(step);
            while let Some(&(_, _, view, offset)) = results.next_if(|&&(place, ..)| place < done) {
                let words = self.rows * view.row_bytes() / 4;
                all.push(Step::Launch(copy_words(view.address, self.memory.address() + offset, words).into()));
            }
        }
        all
    }

    /// After the batch has finished.
    pub fn hand_over(mut self, tap: Tap) {
        for (place, out, view, offset) in self.results {
            let bytes = self.memory.slice(self.memory.address() + offset, self.rows * view.row_bytes());
            tap(place, out, values(view, bytes));
        }
    }
}
