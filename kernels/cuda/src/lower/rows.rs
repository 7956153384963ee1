//! The operations that take each row by itself, and the head.

use super::products::Write;
use super::{Lowering, Rows, Step};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Source, args};
use crate::layout::{BATCH_BYTES, Element, SUMMARIES, View};
use strata_gguf::Tensor;
use strata_ops::{Head, MAX_WINDOW, Norm, Ring};

/// The first half of `rms_norm.cu`: the addition of experts' results to a stream.
pub struct Sum {
    pub stream: View,
    pub kernel: Kernel,
    pub args: Args,
}

impl Lowering<'_> {
    fn upload(&mut self, from: Address, to: Address, element: Element, count: usize) {
        let kernel = Source::Upload.kernel().with("Out", element);
        self.push(kernel.launch([count.div_ceil(4 * 256), 1, 1], 256, args![from, to, count]));
    }

    pub(super) fn upload_batch(&mut self) {
        let layout = self.target.layout;
        self.upload(layout.host.batch, layout.batch, Element::F32, BATCH_BYTES / 4);
    }

    pub(super) fn embed(&mut self, table: &Tensor, scale: f32, out: View) {
        let (from, count) = (self.embeddings, self.count() * out.stride());
        // A graph needs all its embeddings before it starts, whereas a prompt takes them one after another.
        if let Rows::Decode(_) = self.rows {
            self.embeddings = from + 4 * count;
        }
        self.steps.push(Step::Embed { table: table.clone(), scale, to: from });
        self.upload(from, out.address, out.element, count);
        self.wrote(out, false);
    }

    fn launch_norm(&mut self, Sum { stream, kernel, args }: Sum, name: &'static str) {
        let most = if let Rows::Decode(_) = self.rows { 512 } else { 256 };
        let threads = (stream.width / 4).next_multiple_of(32).min(most);
        let kernel = kernel.with("WIDTH", stream.width).with("THREADS", threads);
        self.push(kernel.launch([self.count(), 1, 1], threads, args).named(name));
    }

    pub(super) fn add_pending(&mut self) {
        if let Some(sum) = self.pending.take() {
            self.launch_norm(sum, "expert_sum");
        }
    }

    pub(super) fn norm(&mut self, input: View, norm: &Norm, out: View, column: usize) {
        if self.pending.as_ref().is_some_and(|sum| sum.stream.address != input.address) {
            self.add_pending();
        }
        let (Sum { stream, kernel, args }, name) = match self.pending.take() {
            Some(sum) => (sum, "expert_sum_norm"),
            None => (Sum { stream: input, kernel: Source::Norm.kernel(), args: args![input.address] }, "norm"),
        };
        let weight = self.norm_weight(norm);
        let args = args![&args, weight, out, out.width, column, norm.eps];
        self.wrote(out, out.width == input.width);
        self.launch_norm(Sum { stream, kernel: kernel.with("Out", out.element), args }, name);
    }

    pub(super) fn activate(&mut self, gate: View, up: Option<View>, out: View) {
        let kernel = Source::Activate.kernel().with("WIDTH", out.width).with("GATED", up.is_some());
        let args = args![gate.address, up.unwrap_or(gate).address, out];
        self.push(kernel.with("Local", self.local()).launch([out.width.div_ceil(4 * 256), self.count(), 1], 256, args));
        self.wrote(out, true);
    }

    /// Gives a buffer its int8 form, unless the kernel that wrote it has.
    pub(super) fn quantize(&mut self, view: View) {
        if !self.quantized.contains(&view.address) {
            self.activate(view, None, view);
        }
    }

    pub(super) fn keep(&mut self, input: View, ring: Ring, last_only: bool) {
        self.ring(ring, Some(input), None, if last_only { 1 } else { MAX_WINDOW });
    }

    pub(super) fn previous(&mut self, ring: Ring, batch: Option<View>, out: View) {
        self.ring(ring, batch, Some(out), 0);
    }

    fn ring(&mut self, ring: Ring, from: Option<View>, to: Option<View>, kept: usize) {
        let sequences = &self.target.layout.sequences;
        let address = |view: Option<View>| view.map(|view| view.address).unwrap_or_default();
        let args = args![
            &self.rows_args(),
            sequences.rings[ring.index()],
            sequences.slot_bytes as u64,
            address(from),
            address(to),
            self.target.program[ring].width.next_multiple_of(16),
            kept,
            usize::from(matches!(self.rows, Rows::Chunk { first: 1.., .. })),
        ];
        let kernel = Source::Ring.kernel().with("RING_ROWS", self.target.program[ring].rows());
        self.push(kernel.with("KEEP", to.is_none()).launch([self.count(), 1, 1], 256, args));
    }

    pub(super) fn head(&mut self, head: &Head, input: View) {
        let (layout, vocabulary) = (self.target.layout, head.matrix.rows.len());
        let normed = View { width: input.width, ..layout.normed };
        let logits = View { address: layout.logits, width: vocabulary, ..input };
        head.norm.iter().for_each(|norm| self.norm(input, norm, normed, 0));
        self.project("head", normed, &[(&head.matrix, logits)], Write::Set(head.scale));
        let args = args![logits.address, layout.host.summaries, vocabulary];
        self.push(Source::Choose.kernel().launch([SUMMARIES, self.count(), 1], 512, args));
    }
}
