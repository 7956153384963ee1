//! Pools groups of positions into the cells of a cache.

use super::attention::rope_constants;
use super::{Lowering, Rows};
use crate::kernel::{Constants, Launch, args};
use strata_ops::Pool;

impl Lowering<'_> {
    pub(super) fn pool(&mut self, op: &Pool) {
        let program = self.target.program;
        let (cache, ring, values) = (program[op.cache], program[op.ring], self.view(op.values));
        let constants = rope_constants(Constants::new(), &op.rope, program)
            .with("HEAD", cache.width)
            .with("Encoding", cache.encodings(self.target.limits.kv).0)
            .with("POOL", cache.group())
            .with("OVERLAP", values.width == 2 * cache.width)
            .with("SCORED", op.scores.is_some())
            .with("VALUE_NORM", op.value_norm.is_some())
            .with("RING_ROWS", ring.rows())
            .with("RING_STRIDE", ring.width.next_multiple_of(16));
        let (scores, norm) = (op.scores.as_ref(), op.value_norm.as_ref());
        let all = args::Pool {
            rows: self.rows_args(),
            pages: self.pages(op.cache),
            key: self.preparation(&op.norm, &op.rope),
            inputs: [values.address, self.address(scores.map(|scores| scores.scores))],
            score_bias: self.vector(scores.map(|scores| &scores.bias)),
            norm_weight: self.vector(norm.map(|norm| &norm.weight)),
            norm_bias: self.vector(norm.map(|norm| &norm.bias)),
            ring: self.target.layout.sequences.rings[op.ring.index()],
            slot_bytes: self.slot_bytes(),
            norm_eps: norm.map_or(0.0, |norm| norm.eps),
            first_row: 0,
            row_step: 1,
            pools: true,
            saves: true,
        };
        let (rows, group) = (self.count(), cache.group());
        let passes = match self.rows {
            // The ring's spare rows keep what is saved apart from what is read.
            Rows::Decode(_) => vec![all],
            Rows::Chunk(chunk) => vec![
                args::Pool {
                    first_row: group - 1 - chunk.segment.position % group,
                    row_step: group,
                    saves: false,
                    ..all
                },
                args::Pool { first_row: rows.saturating_sub(ring.rows()), pools: false, ..all },
            ],
        };
        for args in passes.into_iter().filter(|args| args.first_row < rows) {
            let grid = [(rows - args.first_row).div_ceil(args.row_step), 1, 1];
            self.push(Launch::new(args, constants.clone(), grid, cache.width));
        }
    }
}
