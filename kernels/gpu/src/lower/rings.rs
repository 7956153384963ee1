//! The operations that remember a sequence's last rows in a ring.

use super::rows::by_fours;
use super::{Chunk, Lowering, Rows};
use crate::kernel::args::{self, Convolution};
use crate::kernel::{Constants, Launch};
use crate::layout::View;
use strata_ops::{Convolve, Convolved, MAX_WINDOW, Ring};

impl Lowering<'_> {
    pub(super) fn keep(&mut self, input: View, ring: Ring, last_only: bool) {
        self.move_rows(ring, Some(input), None, if last_only { 1 } else { MAX_WINDOW });
    }

    pub(super) fn previous(&mut self, ring: Ring, batch: Option<View>, out: View) {
        self.move_rows(ring, batch, Some(out), 0);
    }

    fn move_rows(&mut self, ring: Ring, from: Option<View>, to: Option<View>, kept: usize) {
        let spec = self.target.program[ring];
        let constants = Constants::new().with("RING_ROWS", spec.rows()).with("KEEP", to.is_none());
        let [from, to] = [from, to].map(|view| view.map(|view| view.address).unwrap_or_default());
        let args = args::Ring {
            rows: self.rows_args(),
            ring: self.target.layout.sequences.rings[ring.index()],
            slot_bytes: self.slot_bytes(),
            from,
            to,
            stride: spec.width.next_multiple_of(16),
            kept,
            has_earlier_chunk: matches!(self.rows, Rows::Chunk(Chunk { first: 1.., .. })),
        };
        self.push(Launch::new(args, constants, [self.count(), 1, 1], 256));
    }

    pub(super) fn convolve(&mut self, op: &Convolve) {
        let (input, ring_rows, rows) = (self.view(op.input), self.target.program[op.ring].rows(), self.count());
        let (gate, out, stream) = match op.result {
            Convolved::Gated { gate, out } => {
                self.wrote(self.view(out), true);
                (Some(self.address(gate)), Some(self.view(out).output()), None)
            }
            Convolved::Added { stream } => (None, None, Some(self.address(stream))),
        };
        let constants = Constants::new()
            .with("TAPS", op.taps.columns())
            .with("DILATION", op.dilation)
            .with("RING_ROWS", ring_rows)
            .with("TIMES", op.times.is_some())
            .with("GATED", gate.is_some());
        let launches: &[_] = match self.rows {
            Rows::Decode(_) => &[(true, true, rows)],
            Rows::Chunk(_) => &[(true, false, rows), (false, true, rows.min(ring_rows))],
        };
        for &(convolve, keep, last_rows) in launches {
            let args = Convolution {
                rows: self.rows_args(),
                ring: self.target.layout.sequences.rings[op.ring.index()],
                slot_bytes: self.slot_bytes(),
                input: input.address,
                times: self.address(op.times.unwrap_or(op.input)),
                taps: self.vector(&op.taps),
                first_row: rows - last_rows,
                gate,
                out,
                stream,
            };
            let constants = constants.clone().with("CONVOLVE", convolve).with("KEEP", keep);
            self.push(by_fours(args, constants, last_rows, input.width));
        }
    }
}
