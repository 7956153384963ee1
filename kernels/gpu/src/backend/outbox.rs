//! Hands the streams of a decode step to the host, for the next device.
//!
//! That lies on every token's path. A kernel that writes to pinned RAM is queued while the step still runs, and ends
//! sooner than a copy would.

use crate::Device;
use crate::executor::Executor;
use crate::layout::View;
use crate::lower::copy_words;
use crate::memory::Pinned;
use strata_ops::{BatchKind, Lifetime, Limits, Program, Result};

pub struct Outbox(Pinned);

impl Outbox {
    /// Only a program that decodes and has no head needs one.
    pub fn new(device: &dyn Device, program: &Program, limits: &Limits) -> Result<Option<Self>> {
        let streams = program.buffers.iter().filter(|buffer| buffer.lifetime == Lifetime::Stream);
        let bytes = 4 * limits.decode_rows * streams.map(|it| it.width.next_multiple_of(16)).max().unwrap_or(0);
        (bytes > 0 && program.heads().next().is_none()).then(|| Pinned::new(device, bytes).map(Self)).transpose()
    }

    /// Some rows of a stream, once the queue has finished.
    pub fn fetch(&mut self, view: View, rows: usize, executor: &mut Executor) -> Result<Vec<f32>> {
        let (address, count) = (self.0.address(), rows * view.stride());
        executor.launch(&copy_words(view.address, address, count).named("hand_over"), BatchKind::Decode, 0)?;
        executor.finish()?;
        let rows: Vec<_> = self.0.slice(address, count).chunks(view.stride()).map(|row| &row[..view.width]).collect();
        Ok(rows.concat())
    }
}
