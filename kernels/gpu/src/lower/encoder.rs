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
        let (out, rows, [q, k, v]) = (self.view(op.out), self.count(), op.qkv.map(|buffer| self.address(buffer)));
        let qkv = halves(&mut self.scratch(), rows, 3 * out.width);
        self.wrote(out, false);
        let weights = op.norms.as_ref().map(|norms| norms.each_ref().map(|norm| self.norm_weight(norm)));
        let ([q_norm, k_norm, v_norm], eps) =
            (weights.unwrap_or_default(), op.norms.as_ref().map_or(0.0, |it| it[0].eps));
        let args = AttendAllPrepare { q, k, v, q_norm, k_norm, v_norm, out: qkv, turns: self.turns(&op.rope), eps };
        let constants = rope_constants(Constants::new(), &op.rope, self.target.program).with("HEADS", op.heads);
        let constants = constants.with("SECTIONS", op.sections).with("NORMED", op.norms.is_some());
        self.push(Launch::new(args, constants, [rows, 1, 1], 256));

        let (head, scale) = (out.width / op.heads, op.scale * std::f32::consts::LOG2_E);
        for (queries, time) in slices(rows, QUERIES, self.target.gpu.time_to_multiply(2 * rows * rows * out.width)) {
            let args = args::AttendAll { qkv, out: out.address, rows, first_query: queries.start, scale };
            let constants =
                Constants::new().with("HEADS", op.heads).with("HEAD", head).with("RUN", op.run.unwrap_or(0));
            let launch = Launch::new(args, constants, [queries.len().div_ceil(QUERIES), op.heads, 1], 128);
            self.push(launch.with_shared(4 * KEYS * (2 * head.next_multiple_of(16) + 16)).taking(time));
        }
    }
}
