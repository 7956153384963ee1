//! The operations that take each row by itself.

use super::{HostRows, Lowering, Rows, Step};
use crate::Address;
use crate::kernel::args::{self, Activate, Clamp, Upload};
use crate::kernel::{Args, Constants, Launch};
use crate::layout::{BATCH_BYTES, View};
use strata_ops::{Activation, Buffer, Columns, LayerNorm};

fn upload(constants: Constants, from: Address, to: Address, count: usize) -> Launch {
    Launch::new(Upload { from, to, count, places: None }, constants, [count.div_ceil(4 * 256), 1, 1], 256)
}

/// Copies words of four bytes. It reads them before it awaits earlier kernels.
pub fn copy_words(from: Address, to: Address, count: usize) -> Launch {
    upload(Constants::new(), from, to, count)
}

/// Copies some rows, each to the row of `out` that its word of `places` names.
pub fn scatter(from: Address, places: Address, rows: usize, out: View) -> Launch {
    let (count, constants) = (rows * out.stride(), Constants::new().with("SCATTERED", out.stride()));
    let args = Upload { from, to: out.address, count, places: Some(places) };
    Launch::new(args, constants, [count.div_ceil(4 * 256), 1, 1], 256).named("cpu_results")
}

/// A kernel in which blocks along x take a row each, and a thread four of its columns.
pub(super) fn by_fours(args: impl Into<Args>, constants: Constants, rows: usize, width: usize) -> Launch {
    const THREADS: usize = 128;
    let constants = constants.with("WIDTH", width).with("THREADS", THREADS);
    Launch::new(args, constants, [rows, width.div_ceil(4 * THREADS), 1], THREADS)
}

/// With no activation and scale it copies the gate.
pub fn activate(how: Option<(Activation, f32)>, rows: usize, gate: View, up: Option<View>, out: View) -> Launch {
    let of = |(activation, scale)| {
        Constants::new().with_activation(activation).with("SCALE", scale).with("GATED", up.is_some())
    };
    let args = Activate { gate: gate.address, up: up.unwrap_or(gate).address, out: out.output() };
    by_fours(args, how.map_or_else(Constants::new, of).with("PITCH", gate.stride()), rows, out.width)
}

impl Lowering<'_> {
    pub(super) fn upload_batch(&mut self) {
        let layout = self.target.layout;
        self.push(Launch { barrier: true, ..copy_words(layout.host.batch, layout.batch, BATCH_BYTES / 4) });
    }

    /// Fills a buffer with rows from the host, repeated if it is wider.
    pub(super) fn fill(&mut self, rows: HostRows, out: View) {
        let (from, width, count) = (self.embeddings, rows.width(), self.count() * rows.stride());
        // A decode step needs all such rows before it starts, whereas a prompt takes them one after another.
        if let Rows::Decode(_) = self.rows {
            self.embeddings = from + 4 * count;
        }
        self.steps.push(Step::Fill { rows, to: from });
        let mut constants = Constants::new();
        if out.width > width {
            constants = constants.with("WIDTH", width).with("COPIES", out.width / width);
        }
        self.push(upload(constants, from, out.address, count));
        self.wrote(out, false);
    }

    pub(super) fn layer_norm(&mut self, stream: Buffer, norm: &LayerNorm, out: Buffer) {
        let out = self.view(out);
        let threads = (out.width / 4).next_multiple_of(32);
        let constants = Constants::new().with("WIDTH", out.width).with("THREADS", threads);
        let args = args::LayerNorm {
            stream: self.address(stream),
            out: out.output(),
            weight: self.vector(&norm.weight),
            bias: self.vector(&norm.bias),
            eps: norm.eps,
        };
        self.push(Launch::new(args, constants, [self.count(), 1, 1], threads));
        self.wrote(out, true);
    }

    pub(super) fn clamp(&mut self, input: View, [least, most]: [f32; 2], out: View) {
        let args = Clamp { input: input.address, out: out.address, least, most };
        self.push(by_fours(args, Constants::new(), self.count(), out.width));
        self.wrote(out, false);
    }

    pub(super) fn activate(&mut self, how: (Activation, f32), rows: usize, gate: View, up: Option<View>, out: View) {
        self.push(activate(Some(how), rows, gate, up, out));
        self.wrote(out, true);
    }

    /// With `apart`, each part gets an int8 form there as a row of its own.
    pub(super) fn columns(&mut self, op: Columns, apart: Option<Address>) {
        let (input, out, is_whole) = (self.view(op.input), self.view(op.out), op.parts == 1 && apart.is_none());
        let from = View { address: input.address + 4 * op.column, width: input.width / op.parts, ..input };
        let spans = if is_whole { out.spans } else { apart.unwrap_or_default() };
        self.copy(self.count() * op.parts, from, View { width: out.width / op.parts, spans, ..out });
        self.wrote(out, is_whole);
    }

    /// Copies rows, and gives them their int8 form.
    pub(super) fn copy(&mut self, rows: usize, from: View, to: View) {
        self.push(activate(None, rows, from, None, to));
    }

    /// Gives a buffer its int8 form, if it has one, unless the kernel that wrote it has.
    pub(super) fn quantize(&mut self, view: View) {
        if view.spans != Address::NULL && !self.quantized.contains(&view.address) {
            self.copy(self.count(), view, View { address: Address::NULL, ..view });
            self.wrote(view, true);
        }
    }
}
