//! Parallel residual streams.

use super::Lowering;
use super::rows::by_fours;
use crate::Address;
use crate::kernel::args::{self, ExpertSum, Mixes};
use crate::kernel::{Constants, Launch};
use strata_ops::{Blend, ReadStreams, Recall, STREAMS, Sinkhorn, WriteStreams};

impl Lowering<'_> {
    pub(super) fn read_streams(&mut self, op: &ReadStreams) {
        let (input, out) = (self.view(op.input), self.view(op.out));
        let mut args = args::ReadStreams { input: input.address, out: out.output(), gates: None, weighted: None };
        let constants = Constants::new();
        let constants = match op.blend {
            Blend::Mean => constants,
            Blend::Gated { gates } => {
                args.gates = Some(self.address(gates));
                constants.with("GATED", true)
            }
            Blend::Weighted { mixes, scale, ref bias, eps } => {
                args.weighted = Some(Mixes { mixes: self.address(mixes), bias: self.vector(bias), scale, eps });
                constants.with("MIXES", self.view(mixes).width)
            }
        };
        self.push(by_fours(args, constants, self.count(), out.width));
        self.wrote(out, true);
    }

    /// With `sum`, the experts' results are first added to the operation's.
    pub(super) fn write_streams(&mut self, op: &WriteStreams, sum: Option<(ExpertSum, Constants)>) {
        let (result, mixes, (sum, constants)) = (self.view(op.result), self.view(op.mixes), sum.unzip());
        let constants = constants.unwrap_or_default().with("MIXES", mixes.width).with("BIASED", op.bias.is_some());
        let from_column = |address: Address| address + 4 * op.column;
        let Sinkhorn { scale, rounds, eps } = op.sinkhorn.unwrap_or(Sinkhorn { scale: 0.0, rounds: 0, eps: 0.0 });
        let args = args::WriteStreams {
            result: result.address,
            sum,
            streams: self.address(op.streams),
            mixes: from_column(mixes.address),
            bias: from_column(self.vector(&op.bias)),
            scale: op.scale,
            matrix_scale: scale,
            rounds,
            eps,
        };
        self.push(by_fours(args, constants.with("SINKHORN", op.sinkhorn.is_some()), self.count(), result.width));
    }

    pub(super) fn recall(&mut self, op: &Recall) {
        const THREADS: usize = 256;
        let constants = Constants::new().with("WIDTH", self.view(op.value).width).with("THREADS", THREADS);
        let [keys, queries, value, out, streams] =
            [op.keys, op.queries, op.value, op.out, op.streams].map(|buffer| self.address(buffer));
        let args = args::Recall { keys, queries, value, out, streams };
        self.push(Launch::new(args, constants, [self.count(), STREAMS, 1], THREADS));
        self.wrote(self.view(op.out), false);
    }
}
