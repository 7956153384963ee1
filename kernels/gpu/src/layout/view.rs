//! Rows of values on the device.

use crate::address::{Address, Bump};
use crate::kernel::args::Output;
use strata_ops::exact::SPAN;

/// The size of a span of activations in their int8 form: the kernels' `QuantizedSpan`.
pub const QUANTIZED_SPAN_BYTES: usize = 384;

/// Room for the int8 form of some rows.
pub fn take_spans(bump: &mut Bump, rows: usize, width: usize) -> Address {
    bump.take(rows * width.div_ceil(SPAN) * QUANTIZED_SPAN_BYTES)
}

/// Rows of f32.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub address: Address,
    pub width: usize,
    /// Their int8 form, which only what meets quantized weights has.
    pub spans: Address,
}

impl View {
    pub fn take(bump: &mut Bump, rows: usize, width: usize) -> Self {
        let view = Self { address: Address::NULL, width, spans: Address::NULL };
        Self { address: bump.take(rows * view.row_bytes()), ..view }
    }

    /// With an int8 form.
    pub fn quantized(bump: &mut Bump, rows: usize, width: usize) -> Self {
        let view = Self::take(bump, rows, width);
        Self { spans: take_spans(bump, rows, width), ..view }
    }

    /// Values from one row to the next.
    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(16)
    }

    pub fn row_bytes(&self) -> usize {
        4 * self.stride()
    }

    pub fn output(self) -> Output {
        Output { values: self.address, spans: self.spans }
    }

    /// Of a stream.
    pub fn starting_at(self, row: usize) -> Self {
        Self { address: self.address + row * self.row_bytes(), ..self }
    }
}
