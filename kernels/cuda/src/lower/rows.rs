//! The operations that take each row by itself, and the head.

use super::groups::Groups;
use super::pending::{Pending, Work};
use super::products::Write;
use super::{HostRows, Lowering, Rows, Step};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Launch, Source, args};
use crate::layout::{BATCH_BYTES, Element, SUMMARIES, View};
use strata_ops::{Activation, Head, Norm};

impl Kernel {
    /// The macros of `activation.cuh`.
    pub(super) fn with_activation(self, activation: Activation) -> Self {
        match activation {
            Activation::Silu => self,
            Activation::ClampedSilu { limit } => self.with_float("LIMIT", limit),
            Activation::Gelu => self.with("GELU", 1),
        }
    }
}

fn upload(kernel: Kernel, from: Address, to: Address, count: usize) -> Launch {
    kernel.launch([count.div_ceil(4 * 256), 1, 1], 256, args![from, to, count])
}

/// Copies words of four bytes. It reads them before it awaits earlier kernels.
pub fn copy_words(from: Address, to: Address, count: usize) -> Launch {
    upload(Source::Upload.kernel().with("Out", Element::F32), from, to, count)
}

impl Lowering<'_> {
    /// Launches a kernel in which blocks along x take a row each, and a thread four of its columns.
    pub(super) fn launch_by_fours(&mut self, kernel: Kernel, rows: usize, width: usize, args: Args) {
        const THREADS: usize = 128;
        let kernel = kernel.with("WIDTH", width).with("THREADS", THREADS);
        self.push(kernel.launch([rows, width.div_ceil(4 * THREADS), 1], THREADS, args));
    }

    pub(super) fn upload_batch(&mut self) {
        let layout = self.target.layout;
        self.push(copy_words(layout.host.batch, layout.batch, BATCH_BYTES / 4));
    }

    /// Fills a buffer with rows from the host, repeated if it is wider.
    pub(super) fn fill(&mut self, rows: HostRows, out: View) {
        let (from, width, count) = (self.embeddings, rows.width(), self.count() * rows.stride());
        // A graph needs all such rows before it starts, whereas a prompt takes them one after another.
        if let Rows::Decode(_) = self.rows {
            self.embeddings = from + 4 * count;
        }
        self.steps.push(Step::Fill { rows, to: from });
        let mut kernel = Source::Upload.kernel().with("Out", out.element);
        if out.width > width {
            kernel = kernel.with("WIDTH", width).with("COPIES", out.width / width);
        }
        self.push(upload(kernel, from, out.address, count));
        self.wrote(out, false);
    }

    pub(super) fn launch_norm(
        &mut self,
        name: &'static str,
        input: View,
        width: usize,
        parts: usize,
        kernel: Kernel,
        args: Args,
    ) {
        let most = if matches!(self.rows, Rows::Decode(_)) || width > 8192 { 512 } else { 256 };
        let threads = (width / 4).next_multiple_of(32).min(most);
        let kernel = kernel.with("WIDTH", width).with("THREADS", threads).with("In", input.element);
        let kernel = kernel.with("PARTS", parts).with("INPUTS", input.width / width);
        self.push(kernel.launch([self.count(), parts, 1], threads, args).named(name));
    }

    /// The start of `rms_norm.cu`: pending work of these kinds that makes the input, or else just the input.
    fn start_norm(&mut self, kinds: &[Work], input: View) -> (Option<Work>, Kernel, Args) {
        match self.take_pending(kinds, input) {
            Some(Pending { work, kernel, args, .. }) => (Some(work), kernel, args),
            None => (None, Source::Norm.kernel(), args![input.address]),
        }
    }

    /// [`Normalize`](strata_ops::Normalize), of views.
    pub(super) fn norm(&mut self, input: View, norm: &Norm, out: View, parts: usize, column: usize, width: usize) {
        // Blocks that share a row cannot also write it.
        let kinds: &[_] = if parts == 1 { &[Work::ExpertSum, Work::NormAdd] } else { &[] };
        let (before, kernel, args) = self.start_norm(kinds, input);
        let name = match before {
            Some(Work::ExpertSum) => "expert_sum_norm",
            Some(_) => "norm_add",
            None => "norm",
        };
        let weights = norm.weight.as_ref().map_or(0, |weight| weight.columns() * weight.rows() / width);
        let args = args![&args, self.norm_weight(norm), out, out.width, column, norm.eps];
        self.wrote(out, out.width == parts * width);
        self.launch_norm(name, input, width, parts, kernel.with("Out", out.element).with("WEIGHTS", weights), args);
    }

    pub(super) fn norm_add(&mut self, input: View, norm: &Norm, stream: View, scale: f32) {
        let (_, kernel, args) = self.start_norm(&[Work::ExpertSum], input);
        let kernel = kernel.with("ADDED_WEIGHT", norm.weight.is_some());
        let args = args![&args, self.norm_weight(norm), stream.address, norm.eps, scale];
        self.pending = Some(Pending { work: Work::NormAdd, results: vec![stream], kernel, args });
    }

    pub(super) fn activate(&mut self, activation: Activation, scale: f32, gate: View, up: Option<View>, out: View) {
        let activating = |kernel: Kernel| kernel.with_activation(activation).with_float("SCALE", scale);
        let kinds: &[_] = if up.is_none() { &[Work::Slices] } else { &[] };
        if let Some(slices) = self.take_pending(kinds, gate) {
            let part = slices.place_of(gate).expect("the work makes the gate");
            let kernel = activating(slices.kernel).with("ACTIVATED", part).with("Local", self.local());
            self.add_slices(&slices.results, kernel, args![&slices.args, out]);
        } else {
            let kernel = activating(Source::Activate.kernel()).with("GATED", up.is_some());
            self.launch_activate(kernel, self.count(), [gate, up.unwrap_or(gate)], out);
        }
        self.wrote(out, true);
    }

    fn launch_activate(&mut self, kernel: Kernel, rows: usize, [gate, up]: [View; 2], out: View) {
        let kernel = kernel.with("WIDTH", out.width).with("Local", self.local());
        self.push(kernel.launch([out.width.div_ceil(4 * 256), rows, 1], 256, args![gate.address, up.address, out]));
    }

    /// Copies rows, and gives them their int8 form.
    pub(super) fn copy(&mut self, rows: usize, from: View, to: View) {
        self.launch_activate(Source::Activate.kernel(), rows, [from; 2], to);
    }

    /// In a decode batch, gives a buffer its int8 form, unless the kernel that wrote it has.
    pub(super) fn quantize(&mut self, view: View) {
        if matches!(self.rows, Rows::Decode(_)) && !self.quantized.contains(&view.address) {
            self.copy(self.count(), view, view);
            self.wrote(view, true);
        }
    }

    pub(super) fn head(&mut self, head: &Head, input: View) {
        let (layout, vocabulary) = (self.target.layout, head.matrix.rows.len());
        let normed = View { width: input.width, ..layout.normed };
        let logits = View { address: layout.logits, width: vocabulary, ..input };
        if let Some(norm) = &head.norm {
            self.norm(input, norm, normed, 1, 0, input.width);
        } else {
            self.launch_pending();
            self.copy(self.count(), input, normed);
        }
        let write = Write::Set { scale: head.scale, cap: head.cap };
        self.products("head", normed, &[(&head.matrix, logits)], Groups::whole(normed), write);
        let args = args![logits.address, layout.host.summaries, vocabulary];
        self.push(Source::Choose.kernel().launch([SUMMARIES, self.count(), 1], 512, args));
    }
}
