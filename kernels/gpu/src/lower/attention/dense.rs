//! Attention in which each row sees the key and the value of every position up to its own.

use super::Reading;
use crate::kernel::Launch;
use crate::kernel::args::{AttentionDecode, AttentionPrompt, Partials, Segment};
use crate::lower::{DecodeShape, Lowering};
use strata_ops::kv::{KvFormat, PAGE_CELLS};

/// The queries of a block of `attention_prompt`.
const PROMPT_QUERIES: usize = 128;

impl Lowering<'_> {
    pub(super) fn decode_densely(&self, reading: &Reading, partials: Partials, shape: DecodeShape) -> Launch {
        let (op, cache) = (reading.op, self.target.program[reading.op.cache]);
        let count = shape.window() * (op.heads / cache.heads);
        let eights = count.div_ceil(8).next_power_of_two().min(4);
        let grid = [cache.heads * count.div_ceil(8 * eights), partials.both, shape.segments];
        let (batch, queries) = (self.target.layout.batch, reading.scratch.queries);
        let args = AttentionDecode { batch, pages: reading.pages, queries, partials, scale: reading.scale() };
        let launch = Launch::new(args, self.flash_constants(reading).with("EIGHTS", eights), grid, cache.width / 2);
        launch.named("attention").moving(self.whole_cache(op.cache))
    }

    pub(super) fn prompt_densely(&self, reading: &Reading, segment: Segment) -> Launch {
        let (op, cache) = (reading.op, self.target.program[reading.op.cache]);
        let (gpu, parts) = (self.target.gpu, if self.target.limits.kv == KvFormat::F32 { 2 } else { 1 });
        // The queries, and two or four tiles.
        let shared = |tile_cells: usize| (PROMPT_QUERIES + tile_cells) * 2 * cache.width;
        let (cuts, threads, shared) = if gpu.has_warpgroups && parts == 1 {
            (None, 384, shared(4 * PAGE_CELLS))
        } else {
            let shared = |cuts: usize| shared(2 * parts * PAGE_CELLS / cuts);
            // A tile of f32 takes twice the registers, and none is narrower than 64 columns.
            let fewest = parts.min(cache.width / 64);
            let cuts = [fewest, 2].into_iter().find(|&cuts| shared(cuts) <= gpu.shared_bytes).unwrap_or(4);
            (Some(cuts), 256, shared(cuts))
        };
        let grid = [cache.heads, (segment.rows * (op.heads / cache.heads)).div_ceil(PROMPT_QUERIES), 1];
        let (queries, results) = (reading.scratch.queries, self.results(reading));
        let args = AttentionPrompt { segment, pages: reading.pages, queries, results, scale: reading.scale() };
        let launch = Launch::new(args, self.flash_constants(reading).with_some("CUTS", cuts), grid, threads);
        launch.with_shared(shared).named("attention").moving(self.whole_cache(op.cache))
    }
}
