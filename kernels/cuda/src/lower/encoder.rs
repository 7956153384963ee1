//! The operations of a picture's encoder.

use super::products::Write;
use super::{Lowering, Rows};
use crate::kernel::{Source, args};
use crate::layout::View;
use strata_gguf::Tensor;
use strata_ops::{Activation, AttendAll, Matrix, Standardize};

impl Lowering<'_> {
    pub(super) fn standardize(&mut self, op: &Standardize) {
        let (stream, out) = (self.view(op.stream), self.view(op.out));
        let threads = (stream.width / 4).next_multiple_of(32);
        let kernel = Source::Standardize.kernel().with("WIDTH", stream.width).with("THREADS", threads);
        let [shift, weight, bias] = [&op.shift, &op.norm.weight, &op.norm.bias].map(|tensor| self.vector(Some(tensor)));
        let args = args![stream.address, out.address, shift, weight, bias, op.norm.eps];
        self.push(kernel.launch([self.count(), 1, 1], threads, args));
    }

    pub(super) fn add_bias(&mut self, values: View, bias: &Tensor, activation: Option<Activation>) {
        let kernel = Source::AddBias.kernel().with_activation(activation.unwrap_or(Activation::Silu));
        let kernel = kernel.with("ACTIVATED", activation.is_some()).with("Value", values.element);
        let runs = self.count().div_ceil(bias.columns() / values.width);
        self.launch_by_fours(kernel, runs, bias.columns(), args![values.address, self.vector(Some(bias))]);
    }

    /// Rows lie one after another, so a run of them is one row of a wider buffer.
    pub(super) fn project_runs(&mut self, input: View, matrix: &Matrix, out: View) {
        let (run, whole) = (matrix.tensor.columns() / input.width, self.rows);
        if let Rows::Chunk { segment, .. } = &mut self.rows {
            segment.rows = segment.rows.div_ceil(run);
        }
        let joined = |view: View| View { width: run * view.width, ..view };
        self.project("project_runs", joined(input), &[(matrix, joined(out))], Write::PLAIN);
        self.rows = whole;
    }

    pub(super) fn attend_all(&mut self, op: &AttendAll) {
        const QUERIES: usize = 128;
        const KEYS: usize = 64;
        let (qkv, out, rows) = (self.view(op.qkv), self.view(op.out), self.count());
        let kernel = Source::AttendAllPrepare.kernel().with_rope(&op.rope, self.target.program).with("HEADS", op.heads);
        let args = args![qkv.address, self.vector(Some(&op.bias)), &self.turns(&op.rope)];
        self.push(kernel.launch([rows, 1, 1], 256, args));

        let head = out.width / op.heads;
        let kernel = Source::AttendAll.kernel().with("HEADS", op.heads).with("HEAD", head);
        let args = args![qkv.address, out.address, rows, op.scale * std::f32::consts::LOG2_E];
        let launch = kernel.launch([rows.div_ceil(QUERIES), op.heads, 1], 128, args);
        self.push(launch.with_shared(4 * KEYS * (2 * head.next_multiple_of(16) + 16)));
    }
}
