//! Where the activations of a batch lie.

use super::Bump;
use crate::driver::Address;
use crate::lower;
use strata_ops::exact::SPAN;
use strata_ops::{BatchKind, Lifetime, Limits, Program};

/// The size of `QuantizedSpan` in `quantized.cuh`.
pub const QUANTIZED_SPAN_BYTES: usize = 384;

/// The type of a buffer's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
}

impl Element {
    /// That of local buffers.
    pub fn local(kind: BatchKind) -> Self {
        if kind == BatchKind::Prompt { Self::F16 } else { Self::F32 }
    }

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::F32 { "float" } else { "f16" })
    }
}

/// Rows of values on the device.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub address: Address,
    pub width: usize,
    pub element: Element,
    /// Their int8 form, which only the inputs of decode products have.
    pub spans: Address,
}

impl View {
    pub fn take(bump: &mut Bump, rows: usize, width: usize, element: Element) -> Self {
        let view = Self { address: Address::default(), width, element, spans: Address::default() };
        Self { address: bump.take(rows * view.row_bytes()), ..view }
    }

    /// A local buffer.
    pub fn local(bump: &mut Bump, rows: usize, width: usize, kind: BatchKind) -> Self {
        let view = Self::take(bump, rows, width, Element::local(kind));
        match kind {
            BatchKind::Decode => Self { spans: bump.take(rows * width.div_ceil(SPAN) * QUANTIZED_SPAN_BYTES), ..view },
            BatchKind::Prompt => view,
        }
    }

    /// Values from one row to the next.
    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(16)
    }

    pub fn row_bytes(&self) -> usize {
        self.stride() * self.element.bytes()
    }

    pub fn starting_at(self, row: usize) -> Self {
        Self { address: self.address + row * self.row_bytes(), ..self }
    }
}

/// The activations of one batch.
#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: BatchKind,
    pub buffers: Vec<View>,
    /// Where each operation in turn keeps its intermediate values.
    pub scratch: Address,
}

impl Frame {
    pub fn take(bump: &mut Bump, program: &Program, limits: &Limits, kind: BatchKind, rows: usize) -> Self {
        let chunk = if kind == BatchKind::Prompt { rows.min(limits.chunk) } else { rows };
        let buffers = program.buffers.iter().map(|spec| match spec.lifetime {
            Lifetime::Stream => View::take(bump, rows, spec.width, Element::F32),
            Lifetime::Local => View::local(bump, chunk, spec.width, kind),
        });
        let buffers = buffers.collect();
        Self { kind, buffers, scratch: bump.take(lower::scratch_bytes(program, limits, kind, chunk)) }
    }

    /// The workspace of a prompt of this many rows.
    pub fn prompt_bytes(program: &Program, limits: &Limits, rows: usize) -> usize {
        let mut bump = Bump::default();
        Self::take(&mut bump, program, limits, BatchKind::Prompt, rows);
        bump.used
    }
}
