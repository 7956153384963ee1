//! The activations of a batch.

use crate::memory::Region;
use std::cell::{Ref, RefCell, RefMut};
use std::ops::Range;
use strata_ops::{Buffer, BufferSpec, Lifetime, Limits, Program, Result};

/// The most rows that an operation takes at once.
pub fn chunk_rows(limits: &Limits) -> usize {
    limits.chunk.max(limits.decode_rows)
}

fn capacity(spec: &BufferSpec, limits: &Limits) -> usize {
    match spec.lifetime {
        Lifetime::Stream => spec.width * limits.span.max(limits.decode_rows),
        Lifetime::Local => spec.width * chunk_rows(limits),
    }
}

/// Streams hold every row of a batch, and local buffers those of one chunk.
pub struct Buffers(Vec<(BufferSpec, RefCell<Region<f32>>)>);

impl Buffers {
    pub fn bytes(program: &Program, limits: &Limits) -> usize {
        program.buffers.iter().map(|spec| size_of::<f32>() * capacity(spec, limits)).sum()
    }

    pub fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let allocate = |spec: &BufferSpec| Ok((*spec, RefCell::new(Region::new(capacity(spec, limits))?)));
        program.buffers.iter().map(allocate).collect::<Result<_>>().map(Self)
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.0[buffer.index()].0.width
    }

    /// The values of some of the batch's rows. For a local buffer they must be those of the current chunk.
    pub fn read(&self, buffer: Buffer, rows: Range<usize>) -> Ref<'_, [f32]> {
        let (spec, values) = &self.0[buffer.index()];
        Ref::map(values.borrow(), |values| &values[place(spec, rows)])
    }

    /// As [`read`](Self::read), to write.
    pub fn write(&self, buffer: Buffer, rows: Range<usize>) -> RefMut<'_, [f32]> {
        let (spec, values) = &self.0[buffer.index()];
        RefMut::map(values.borrow_mut(), |values| &mut values[place(spec, rows)])
    }
}

fn place(spec: &BufferSpec, rows: Range<usize>) -> Range<usize> {
    match spec.lifetime {
        Lifetime::Stream => rows.start * spec.width..rows.end * spec.width,
        Lifetime::Local => 0..rows.len() * spec.width,
    }
}
