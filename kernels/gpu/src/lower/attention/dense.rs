//! Attention in which each row sees the key and the value of every position up to its own.

use super::Reading;
use crate::kernel::Launch;
use crate::kernel::args::{AttentionDecode, AttentionMerge, AttentionPrompt, Segment};
use crate::layout::pieces::dense_pieces;
use crate::layout::scratch::Attention;
use crate::lower::{DecodeShape, Lowering};
use strata_ops::kv::KvFormat;

/// The queries of a block of `attention_prompt`, and the widest head whose sums fit a warp's registers there.
const PROMPT_QUERIES: usize = 128;
pub const WIDEST_IN_PROMPT: usize = 256;

impl Lowering<'_> {
    pub(super) fn decode_densely(&mut self, reading: &Reading, shape: DecodeShape) {
        let &Reading { op, scratch: Attention { queries, partials, .. }, pages, out } = reading;
        let (cache, pieces) = (self.target.program[op.cache], dense_pieces(self.target.limits));
        let count = shape.window() * (op.heads / cache.heads);
        let tiles = count.div_ceil(16).min(2);
        let grid = [cache.heads * count.div_ceil(16 * tiles), pieces, shape.segments];
        let args = AttentionDecode {
            batch: self.target.layout.batch,
            pages,
            queries,
            partials,
            pieces,
            scale: reading.scale(),
        };
        let launch = Launch::new(args, self.attention_constants(op).with("TILES", tiles), grid, cache.width / 2);
        self.push(launch.named("attention").moving(self.whole_cache(op.cache)));
        let args =
            AttentionMerge { rows: self.rows_args(), partials, q: self.address(op.q), out: out.output(), pieces };
        self.push(Launch::new(args, self.attention_constants(op), [op.heads * cache.width / 64, shape.rows, 1], 256));
    }

    pub(super) fn prompt_densely(&self, reading: &Reading, segment: Segment) -> Launch {
        let &Reading { op, scratch: Attention { queries, .. }, pages, out } = reading;
        let cache = self.target.program[op.cache];
        let parts = if self.target.limits.kv == KvFormat::F32 { 2 } else { 1 };
        let shared = |keys: usize| (PROMPT_QUERIES + 2 * parts * keys) * 2 * cache.width;
        let keys =
            [64 / parts, 32].into_iter().find(|&keys| shared(keys) <= self.target.gpu.shared_bytes).unwrap_or(16);
        let grid = [cache.heads, (segment.rows * (op.heads / cache.heads)).div_ceil(PROMPT_QUERIES), 1];
        let args = AttentionPrompt {
            segment,
            pages,
            queries,
            q: self.address(op.q),
            out: out.address,
            scale: reading.scale(),
        };
        let launch = Launch::new(args, self.attention_constants(op).with("KEYS", keys), grid, 256);
        launch.with_shared(shared(keys)).named("attention").moving(self.whole_cache(op.cache))
    }
}
