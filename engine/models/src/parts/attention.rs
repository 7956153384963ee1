//! Attention.

use super::rope;
use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::source::Source;
use strata_gguf::{Metadata, Tensor};
use strata_ops::{
    Attend, AttentionMask, Buffer, CacheSpec, Cells, Decoupled, HEAD_WIDTHS, Holds, Matrix, Norm, Op, Pairing, Rope,
};

const KV_HEADS: &str = "attention.head_count_kv";

/// A window is allocated whole, whatever the context.
const MAX_WINDOW: usize = 1 << 17;

/// An [`Attend`] without its buffers. Architectures start from the plain form, and change what differs.
pub(crate) struct Attention {
    pub(crate) heads: usize,
    pub(crate) cache: CacheSpec,
    pub(crate) mask: AttentionMask,
    pub(crate) rope: Rope,
    pub(crate) decoupled: Option<Decoupled>,
    pub(crate) scale: f32,
    pub(crate) gated: bool,
    pub(crate) q_norm: Option<Norm>,
    pub(crate) k_norm: Option<Norm>,
    pub(crate) v_norm: Option<Norm>,
    pub(crate) sinks: Option<Tensor>,
}

/// Refuses a head of a width that no backend runs.
pub(crate) fn check_width(source: &Source, head: usize) -> Result<usize> {
    let error = || source.error(format_args!("attention heads are {head} wide; only {HEAD_WIDTHS:?} run"));
    source.check(HEAD_WIDTHS.contains(&head), error)?;
    Ok(head)
}

/// The width of a head, from the keys that end in `suffix`.
pub(crate) fn head_width(b: &Builder, block: Block, suffix: &str) -> Result<usize> {
    let (source, [keys, values]) = (block.source, ["key", "value"].map(|of| format!("attention.{of}_length{suffix}")));
    let head =
        check_width(source, source.optional_size(&keys)?.unwrap_or(b.width / block.size("attention.head_count")?))?;
    let width = source.optional_size(&values)?.unwrap_or(head);
    source.require(&values, width, width == head, format_args!("{head}, as the keys are"))?;
    Ok(head)
}

/// The cells of a block that sees only the latest positions.
pub(crate) fn window(source: &Source) -> Result<Cells> {
    source.within("attention.sliding_window", 1..=MAX_WINDOW).map(Cells::Window)
}

/// As [`Attention::read`], for heads without norms, which may be stretched by YaRN.
pub(crate) fn with_yarn(b: &Builder, block: Block, pairing: Pairing) -> Result<Attention> {
    let (source, head) = (block.source, head_width(b, block, "")?);
    // The gain is a factor on the scores only where the whole head turns.
    let turns_whole = 2 * rope::pairs(source, "rope.dimension_count", head)? == head;
    let known = if turns_whole { &rope::ANY_SCALING[..] } else { &rope::LINEAR_SCALING };
    let plain = Attention::new(block, head, rope::read(source, pairing, head, known)?)?;
    Ok(Attention { scale: plain.scale * rope::gain(source)?.unwrap_or(1.0), ..plain })
}

/// A cache of one vector for each cell, which is the key and the value of every head.
pub(crate) fn shared_cache(block: Block, width: usize, cells: Cells) -> Result<CacheSpec> {
    let heads = block.optional_size(KV_HEADS)?.unwrap_or(1);
    block.source.require(KV_HEADS, heads, heads == 1, "1: all heads share one key in this architecture")?;
    Ok(CacheSpec { heads, width, holds: Holds::Keys, cells })
}

impl Attention {
    /// Grouped-query attention with heads of this width.
    pub(crate) fn new(block: Block, head: usize, rope: Rope) -> Result<Self> {
        let (source, heads) = (block.source, block.size("attention.head_count")?);
        let kv_heads = block.optional_size(KV_HEADS)?.unwrap_or(heads);
        let divides = heads.is_multiple_of(kv_heads);
        source.require(KV_HEADS, kv_heads, divides, format_args!("a divisor of the {heads} heads"))?;
        let causal = source.get("attention.causal", Metadata::optional_bool)?.unwrap_or(true);
        source.require("attention.causal", causal, causal, "true in a model that generates text")?;
        Ok(Self {
            heads,
            cache: CacheSpec::full(kv_heads, head),
            mask: AttentionMask::All,
            rope,
            decoupled: None,
            scale: (head as f32).sqrt().recip(),
            gated: false,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            sinks: None,
        })
    }

    /// As [`new`](Self::new), with the usual keys for the width and the positions.
    pub(crate) fn read(b: &Builder, block: Block, pairing: Pairing) -> Result<Self> {
        let head = head_width(b, block, "")?;
        Self::new(block, head, rope::read(block.source, pairing, head, &rope::LINEAR_SCALING)?)
    }

    /// With a norm on each head of the queries and the keys.
    pub(crate) fn with_norms(self, b: &Builder, block: Block) -> Result<Self> {
        let norm = |name| b.norm(block, name, self.cache.width).map(Some);
        Ok(Self { q_norm: norm("attn_q_norm")?, k_norm: norm("attn_k_norm")?, ..self })
    }

    /// The width of all query heads, with their gates.
    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.cache.width * (1 + usize::from(self.gated))
    }

    /// The matrices of queries, keys and values.
    pub(crate) fn inputs(&self, b: &Builder, block: Block) -> Result<[Matrix; 3]> {
        let kv = self.cache.heads * self.cache.width;
        block.matrices("attn_qkv", b.width, [("attn_q", self.query_width()), ("attn_k", kv), ("attn_v", kv)])
    }

    /// The whole sublayer.
    pub(crate) fn sublayer(self, b: &mut Builder, block: Block, io: Io) -> Result<()> {
        let [q, k, v] = self.inputs(b, block)?;
        if io.sink == Sink::Nowhere {
            let kv = b.project(io.input, [k, v]);
            self.fill(b, block, kv);
            return Ok(());
        }
        let qkv = b.project(io.input, [q, k, v]);
        let out = self.attend(b, block, qkv);
        b.output(block, "attn_output", out, io.sink)
    }

    /// Stores keys and values, and returns the heads' results.
    pub(crate) fn attend(self, b: &mut Builder, block: Block, qkv: [Buffer; 3]) -> Buffer {
        let out = b.local(self.heads * self.cache.width);
        self.push(b, block, qkv, Some(out));
        out
    }

    /// Only stores keys and values.
    pub(crate) fn fill(self, b: &mut Builder, block: Block, [k, v]: [Buffer; 2]) {
        let unread = b.local(self.query_width());
        Self { mask: AttentionMask::All, ..self }.push(b, block, [unread, k, v], None);
    }

    fn push(self, b: &mut Builder, block: Block, [q, k, v]: [Buffer; 3], out: Option<Buffer>) {
        let Self { heads, cache, mask, rope, decoupled, scale, gated, q_norm, k_norm, v_norm, sinks } = self;
        let cache = b.cache(block, "attention", cache);
        let op =
            Attend { q, k, v, out, cache, mask, heads, gated, q_norm, k_norm, v_norm, rope, decoupled, scale, sinks };
        b.push(Op::Attend(Box::new(op)));
    }
}
