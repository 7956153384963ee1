//! What makes attention sparse: pooled cells, and the indexer that selects among them.

use crate::Result;
use crate::block::Block;
use crate::builder::Builder;
use crate::source::Source;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{
    AttentionMask, Buffer, Cache, CacheSpec, Cells, Holds, LayerNorm, Norm, Op, Pool, PoolScores, RingSpec, Rope,
    Select,
};

const TOP_K: &str = "attention.indexer.top_k";
const MAX_HEADS: usize = 64;
const MAX_KEPT: usize = 2048;

/// A [`Pool`] without its cache and ring.
pub(crate) struct Pooling {
    pub(crate) values: Buffer,
    pub(crate) value_norm: Option<LayerNorm>,
    pub(crate) scores: Option<PoolScores>,
    pub(crate) norm: Option<Norm>,
    pub(crate) rope: Rope,
}

impl Pooling {
    /// Pools into the block's cache of this shape.
    pub(crate) fn push(self, b: &mut Builder, block: Block, spec: CacheSpec) -> Cache {
        let Self { values, value_norm, scores, norm, rope } = self;
        let role = if spec.holds == Holds::Index { "index" } else { "pooled" };
        let width = b.program[values].width;
        let reach = spec.group() * (width / spec.width) - 1;
        let ring = b.ring(block, role, RingSpec { width: width * (1 + usize::from(scores.is_some())), reach });
        let cache = b.cache(block, role, spec);
        b.push(Op::Pool(Box::new(Pool { values, value_norm, scores, norm, rope, cache, ring })));
        cache
    }
}

/// The sizes of an indexer.
#[derive(Clone, Copy)]
pub(crate) struct Indexer {
    pub(crate) heads: usize,
    pub(crate) cache: CacheSpec,
    /// How many of its cells a row selects.
    kept: usize,
}

impl Indexer {
    /// An indexer over groups of this many positions, whose `top_k` counts groups.
    pub(crate) fn of_groups(source: &Source, group: usize) -> Result<Self> {
        Self::read(source, group, source.within(TOP_K, 1..=MAX_KEPT)?)
    }

    /// An indexer over blocks of `size` positions, which `key` gave. Its `top_k` counts positions.
    pub(crate) fn of_blocks(source: &Source, key: &str, size: usize) -> Result<Self> {
        let sound = size.is_power_of_two() && (2..=PAGE_CELLS).contains(&size);
        source.require(key, size, sound, format_args!("a power of two from 2 to {PAGE_CELLS}"))?;
        let positions = source.within(TOP_K, size..=size * MAX_KEPT)?;
        source.require(TOP_K, positions, positions.is_multiple_of(size), format_args!("a multiple of {size}"))?;
        Self::read(source, size, positions / size)
    }

    fn read(source: &Source, group: usize, kept: usize) -> Result<Self> {
        let heads = source.within("attention.indexer.head_count", 1..=MAX_HEADS)?;
        let width = source.size("attention.indexer.key_length")?;
        source.require("attention.indexer.key_length", width, matches!(width, 64 | 128), "64 or 128")?;
        Ok(Self { heads, cache: CacheSpec { heads: 1, width, holds: Holds::Index, cells: Cells::Pooled(group) }, kept })
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.cache.width
    }

    /// The stream that holds the latest selection.
    pub(crate) fn selection(&self, b: &mut Builder) -> Buffer {
        b.stream("selection", self.kept)
    }

    /// The blocks of the latest selection.
    pub(crate) fn blocks(&self, b: &mut Builder) -> AttentionMask {
        AttentionMask::Blocks { selection: self.selection(b), size: self.cache.group() }
    }

    /// Selects among the cells of `cache`. Only the order of the scores counts, so none of their factors is applied.
    pub(crate) fn select(&self, b: &mut Builder, cache: Cache, queries: Queries) {
        let (Queries { q, q_norm, rope, weights }, out) = (queries, self.selection(b));
        b.push(Op::Select(Box::new(Select { q, q_norm, rope, weights, cache, out })));
    }
}

/// The side of a [`Select`] that asks.
pub(crate) struct Queries {
    pub(crate) q: Buffer,
    pub(crate) q_norm: Option<Norm>,
    pub(crate) rope: Rope,
    pub(crate) weights: Option<Buffer>,
}

impl Queries {
    /// Queries from attention's own low-rank ones, with a weight for each head from the sublayer's input.
    pub(crate) fn weighted(
        b: &mut Builder,
        block: Block,
        indexer: Indexer,
        [input, low_rank]: [Buffer; 2],
        rope: Rope,
    ) -> Result<Self> {
        let [q] = b.linear(block, low_rank, [("indexer.attn_q_b", indexer.query_width())])?;
        let [weights] = b.linear(block, input, [("indexer.proj", indexer.heads)])?;
        Ok(Self { q, q_norm: None, rope, weights: Some(weights) })
    }
}
