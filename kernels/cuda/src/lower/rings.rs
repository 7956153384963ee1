//! The operations that remember a sequence's last rows in a ring.

use super::{Lowering, Rows};
use crate::kernel::{Args, Source, args};
use crate::layout::View;
use strata_ops::{Convolve, Convolved, MAX_WINDOW, Ring};

impl Lowering<'_> {
    pub(super) fn keep(&mut self, input: View, ring: Ring, last_only: bool) {
        self.move_rows(ring, Some(input), None, if last_only { 1 } else { MAX_WINDOW });
    }

    pub(super) fn previous(&mut self, ring: Ring, batch: Option<View>, out: View) {
        self.move_rows(ring, batch, Some(out), 0);
    }

    /// The batch's rows, and the ring of each of their sequences.
    fn rows_and_ring(&self, ring: Ring) -> Args {
        let sequences = &self.target.layout.sequences;
        args![&self.rows_args(), sequences.rings[ring.index()], sequences.slot_bytes as u64]
    }

    fn move_rows(&mut self, ring: Ring, from: Option<View>, to: Option<View>, kept: usize) {
        let spec = self.target.program[ring];
        let [from_address, to_address] = [from, to].map(|view| view.map(|view| view.address).unwrap_or_default());
        let has_earlier_chunk = usize::from(matches!(self.rows, Rows::Chunk { first: 1.., .. }));
        let stride = spec.width.next_multiple_of(16);
        let args = args![&self.rows_and_ring(ring), from_address, to_address, stride, kept, has_earlier_chunk];
        let kernel = Source::Ring.kernel().with("RING_ROWS", spec.rows()).with("KEEP", to.is_none());
        self.push(kernel.launch([self.count(), 1, 1], 256, args));
    }

    pub(super) fn convolve(&mut self, op: &Convolve) {
        let (input, ring_rows, rows) = (self.view(op.input), self.target.program[op.ring].rows(), self.count());
        let result = match op.result {
            Convolved::Gated { gate, out } => {
                self.wrote(self.view(out), true);
                args![self.view(gate).address, self.view(out)]
            }
            Convolved::Added { stream } => args![self.view(stream).address],
        };
        let kernel = Source::Convolution
            .kernel()
            .with("TAPS", op.taps.columns())
            .with("DILATION", op.dilation)
            .with("RING_ROWS", ring_rows)
            .with("TIMES", op.times.is_some())
            .with("GATED", matches!(op.result, Convolved::Gated { .. }))
            .with("Local", self.local());
        let (times, taps) = (self.view(op.times.unwrap_or(op.input)), self.target.layout.weights.vector(&op.taps));
        let common = args![&self.rows_and_ring(op.ring), input.address, times.address, taps];
        let launches: &[_] = match self.rows {
            Rows::Decode(_) => &[(true, true, rows)],
            Rows::Chunk { .. } => &[(true, false, rows), (false, true, rows.min(ring_rows))],
        };
        for &(convolve, keep, last_rows) in launches {
            let kernel = kernel.clone().with("CONVOLVE", convolve).with("KEEP", keep);
            self.launch_by_fours(kernel, last_rows, input.width, args![&common, rows - last_rows, &result]);
        }
    }
}
