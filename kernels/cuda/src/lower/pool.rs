//! Pools groups of positions into the cells of a cache.

use super::{Lowering, Rows};
use crate::kernel::{Source, args};
use strata_ops::Pool;

impl Lowering<'_> {
    pub(super) fn pool(&mut self, op: &Pool) {
        let (program, layout) = (self.target.program, self.target.layout);
        let (cache, ring, values) = (program[op.cache], program[op.ring], self.view(op.values));
        let kernel = Source::Pool
            .kernel()
            .with_rope(&op.rope, self.target.program)
            .with("HEAD", cache.width)
            .with("Encoding", format!("Kv{:?}", cache.encodings(self.target.limits.kv).0))
            .with("POOL", cache.group())
            .with("OVERLAP", values.width == 2 * cache.width)
            .with("SCORED", op.scores.is_some())
            .with("VALUE_NORM", op.value_norm.is_some())
            .with("RING_ROWS", ring.rows())
            .with("RING_STRIDE", ring.width.next_multiple_of(16))
            .with("Local", self.local());
        let vector = |tensor| layout.weights.vector(tensor);
        let (scores, bias) = op
            .scores
            .as_ref()
            .map(|scores| (self.view(scores.scores).address, vector(&scores.bias)))
            .unwrap_or_default();
        let (norm_weight, norm_bias, eps) =
            op.value_norm.as_ref().map(|norm| (vector(&norm.weight), vector(&norm.bias), norm.eps)).unwrap_or_default();
        let cell = args![&self.rows_args(), &self.pages(op.cache), &self.preparation(&op.norm, &op.rope)];
        let inputs = args![&cell, values.address, scores, bias, norm_weight, norm_bias];
        let ring_args = args![layout.sequences.rings[op.ring.index()], layout.sequences.slot_bytes as u64];

        let (rows, group) = (self.count(), cache.group());
        let whose = self.rows;
        let mut launch = |first: usize, step: usize, pools: bool, saves: bool| {
            if first < rows {
                let args = args![&inputs, &ring_args, eps, first, step, usize::from(pools), usize::from(saves)];
                self.push(kernel.clone().launch([(rows - first).div_ceil(step), 1, 1], cache.width, args));
            }
        };
        match whose {
            // The ring's spare rows keep what is saved apart from what is read.
            Rows::Decode(_) => launch(0, 1, true, true),
            Rows::Chunk { segment, .. } => {
                launch(group - 1 - segment.position % group, group, true, false);
                launch(rows.saturating_sub(ring.rows()), 1, false, true);
            }
        }
    }
}
