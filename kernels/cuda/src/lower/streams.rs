//! Parallel residual streams.

use super::Lowering;
use super::pending::{Pending, Work};
use crate::driver::Address;
use crate::kernel::{Args, Kernel, Source, args};
use strata_ops::{Blend, ReadStreams, Recall, STREAMS, Sinkhorn, WriteStreams};

impl Lowering<'_> {
    pub(super) fn read_streams(&mut self, op: &ReadStreams) {
        let (input, out) = (self.view(op.input), self.view(op.out));
        let kernel = Source::ReadStreams.kernel().with("In", input.element).with("Out", out.element);
        let (kernel, blend) = match &op.blend {
            Blend::Mean => (kernel, Args::default()),
            Blend::Gated { gates } => {
                (kernel.with("GATED", 1).with("Local", self.local()), args![self.view(*gates).address])
            }
            Blend::Weighted { mixes, scale, bias, eps } => {
                let (mixes, bias) = (self.view(*mixes), self.target.layout.weights.vector(bias));
                (kernel.with("MIXES", mixes.width), args![mixes.address, bias, *scale, *eps])
            }
        };
        self.launch_by_fours(kernel, self.count(), out.width, args![input.address, out, &blend]);
        self.wrote(out, true);
    }

    pub(super) fn write_streams(&mut self, op: &WriteStreams) {
        let (result, mixes, source) = (self.view(op.result), self.view(op.mixes), Source::WriteStreams);
        let (kernel, args) = match self.take_pending(&[Work::ExpertSum], result) {
            Some(Pending { kernel, args, .. }) => (Kernel { source, ..kernel }, args),
            None => (source.kernel(), args![result.address]),
        };
        let kernel = kernel.with("MIXES", mixes.width).with("BIASED", op.bias.is_some());
        let from_column = |address: Address| address + 4 * op.column;
        let mixing = args![from_column(mixes.address), from_column(self.vector(op.bias.as_ref()))];
        let Sinkhorn { scale, rounds, eps } = op.sinkhorn.unwrap_or(Sinkhorn { scale: 0.0, rounds: 0, eps: 0.0 });
        let args = args![&args, self.view(op.streams).address, &mixing, op.scale, scale, rounds, eps];
        self.launch_by_fours(kernel.with("SINKHORN", op.sinkhorn.is_some()), self.count(), result.width, args);
    }

    pub(super) fn recall(&mut self, op: &Recall) {
        const THREADS: usize = 256;
        let kernel = Source::Recall.kernel().with("WIDTH", self.view(op.value).width).with("THREADS", THREADS);
        let buffers = [op.keys, op.queries, op.value, op.out, op.streams].map(|buffer| self.view(buffer).address);
        let args = buffers.into_iter().fold(Args::default(), Args::and);
        self.push(kernel.with("Local", self.local()).launch([self.count(), STREAMS, 1], THREADS, args));
        self.wrote(self.view(op.out), false);
    }
}
