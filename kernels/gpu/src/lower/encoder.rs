//! Attention among all rows of a batch.

use super::Lowering;
use super::attention::{rope_constants, slices};
use crate::kernel::args::{self, AttendAllPrepare};
use crate::kernel::{Constants, Launch};
use crate::layout::scratch::halves;
use strata_ops::AttendAll;

impl Lowering<'_> {
    pub(super) fn attend_all(&mut self, op: &AttendAll) {
        const QUERIES: usize = 128;
        const KEYS: usize = 64;
        let (input, out, rows) = (self.view(op.qkv), self.view(op.out), self.count());
        let qkv = halves(&mut self.scratch(), rows, input.width);
        self.wrote(out, false);
        let args =
            AttendAllPrepare { qkv: input.address, out: qkv, bias: self.vector(&op.bias), turns: self.turns(&op.rope) };
        let constants = rope_constants(Constants::new(), &op.rope, self.target.program).with("HEADS", op.heads);
        self.push(Launch::new(args, constants, [rows, 1, 1], 256));

        let (head, scale) = (out.width / op.heads, op.scale * std::f32::consts::LOG2_E);
        for (queries, time) in slices(rows, QUERIES, self.target.gpu.time_to_multiply(2 * rows * rows * out.width)) {
            let args = args::AttendAll { qkv, out: out.address, rows, first_query: queries.start, scale };
            let constants = Constants::new().with("HEADS", op.heads).with("HEAD", head);
            let launch = Launch::new(args, constants, [queries.len().div_ceil(QUERIES), op.heads, 1], 128);
            self.push(launch.with_shared(4 * KEYS * (2 * head.next_multiple_of(16) + 16)).taking(time));
        }
    }
}
