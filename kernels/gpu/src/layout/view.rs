//! Rows of values on the device.

use crate::address::{Address, Bump};
use crate::kernel::Element;
use crate::kernel::args::Output;
use strata_ops::BatchKind;
use strata_ops::exact::SPAN;

/// The size of a span of activations in their int8 form: the kernels' `QuantizedSpan`.
pub const QUANTIZED_SPAN_BYTES: usize = 384;

/// The type of local buffers.
pub fn local_element(kind: BatchKind) -> Element {
    if kind == BatchKind::Prompt { Element::F16 } else { Element::F32 }
}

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
        let view = Self { address: Address::NULL, width, element, spans: Address::NULL };
        Self { address: bump.take(rows * view.row_bytes()), ..view }
    }

    /// A local buffer.
    pub fn local(bump: &mut Bump, rows: usize, width: usize, kind: BatchKind) -> Self {
        let view = Self::take(bump, rows, width, local_element(kind));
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

    pub fn output(self) -> Output {
        Output { values: self.address, spans: self.spans }
    }

    pub fn starting_at(self, row: usize) -> Self {
        Self { address: self.address + row * self.row_bytes(), ..self }
    }
}
