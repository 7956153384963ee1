//! Attention in which each row sees the key and the value of every position up to its own.

use super::Reading;
use crate::kernel::{Source, args};
use crate::lower::{DecodeShape, Lowering, segment_args, segment_words};
use strata_ops::kv::KvFormat;
use strata_ops::{Limits, Segment};

/// The queries of a block of `attention_prompt.cu`, and the widest head whose sums fit a warp's registers there.
const PROMPT_QUERIES: usize = 128;
pub const WIDEST_IN_PROMPT: usize = 256;

/// The pieces of a full context.
pub fn pieces(limits: &Limits) -> usize {
    super::pieces(limits.context, 6)
}

impl Lowering<'_> {
    pub(super) fn decode_densely(&mut self, reading: &Reading, shape: DecodeShape) {
        let Reading { op, scratch, storage, out } = reading;
        let (cache, pieces) = (self.target.program[op.cache], pieces(self.target.limits));
        let queries = shape.window() * (op.heads / cache.heads);
        let tiles = queries.div_ceil(16).min(2);
        let grid = [cache.heads * queries.div_ceil(16 * tiles), pieces, shape.segments];
        let args = args![self.target.layout.batch, storage, scratch.queries, scratch.partials, pieces, reading.scale()];
        let kernel = self.attention_kernel(Source::AttentionDecode, op).with("TILES", tiles);
        self.push(kernel.launch(grid, cache.width / 2, args).named("attention").moving(self.whole_cache(op.cache)));
        let args = args![&self.rows_args(), scratch.partials, self.view(op.q).address, *out, pieces];
        let grid = [op.heads * cache.width / 64, shape.rows, 1];
        self.push(self.attention_kernel(Source::AttentionMerge, op).launch(grid, 256, args));
    }

    /// Attends for a chunk's first rows.
    pub(super) fn prompt_densely(&mut self, reading: &Reading, segment: Segment) {
        let Reading { op, scratch, storage, out } = reading;
        let cache = self.target.program[op.cache];
        let parts = if self.target.limits.kv == KvFormat::F32 { 2 } else { 1 };
        let shared = |keys: usize| (PROMPT_QUERIES + 2 * parts * keys) * 2 * cache.width;
        let keys = [64 / parts, 32].into_iter().find(|&keys| shared(keys) <= self.target.gpu.shared_limit());
        let keys = keys.unwrap_or(16);
        let grid = [cache.heads, (segment.rows * (op.heads / cache.heads)).div_ceil(PROMPT_QUERIES), 1];
        let (rows, q) = (segment_args(segment_words(&segment, 0, 0)), self.view(op.q).address);
        let args = args![&rows, storage, scratch.queries, q, out.address, reading.scale()];
        let launch = self.attention_kernel(Source::AttentionPrompt, op).with("KEYS", keys).launch(grid, 256, args);
        self.push(launch.with_shared(shared(keys)).named("attention").moving(self.whole_cache(op.cache)));
    }
}
