//! `deepseek4`: four residual streams, and attention over a short window and over compressed groups of all positions.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::{Attention, head_width, shared_cache, window};
use crate::parts::mtp::{self, Mtp};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::sparse::{Indexer, Pooling, Queries};
use crate::parts::{feed_forward, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_ops::{AttentionMask, Buffer, Cache, CacheSpec, Cells, Pairing, PoolScores, Rope, Scoring};

/// Groups of this size overlap, and an indexer selects among them.
const SELECTED: usize = 4;
/// Groups of this size are all seen.
const COARSE: usize = 128;

pub(super) fn build(b: &mut Builder, source: &Source, mtp: WithMtp<&Source>) -> Result<Passes> {
    // Some files announce an MTP block that they neither hold nor count.
    let last = source.block(source.size("block_count")? - 1);
    let all_trunk = last.has("attn_norm") && !mtp::is_in(last);
    let blocks = if all_trunk { last.index + 1 } else { mtp::trunk_blocks(source)? };
    let scheme = Scheme::sinkhorn(source)?;
    let residual = Residual::embed(b, scheme, 1.0);
    residual.trunk(b, source, blocks, body)?;
    let merged = residual.merged(b, source, "output_hc")?;
    let head = b.head(source, Some("output_norm"), merged)?;
    match mtp::find(source, mtp, blocks) {
        Some(block) => Mtp { block, scheme, body }.passes(b, residual, head),
        None => Ok(b.finish(head)),
    }
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    residual.block(b, block, |b, io| attention(b, block, io), |b, io| experts(b, block, io))
}

fn experts(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    // This bias routes only the tokens of images.
    block.skip("exp_probs_b_vl.");
    let hashed = block.index < block.source.optional_size("hash_layer_count")?.unwrap_or(0);
    let router = if hashed { feed_forward::hashed_router } else { feed_forward::biased_router };
    let router = router(b, block, io.input, Scoring::RootSoftplus)?;
    feed_forward::clamped(b, block, io, router)
}

fn attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let (source, key) = (block.source, "attention.compress_ratios");
    let ratio = block.count(key)?;
    source.require(key, ratio, matches!(ratio, 0 | SELECTED | COARSE), format_args!("0, {SELECTED} or {COARSE}"))?;
    let head = head_width(b, block, "")?;
    let mut attention = Attention::new(block, head, positions(source, ratio, head)?)?;
    attention.cache = shared_cache(block, head, window(source)?)?;
    attention.q_norm = Some(b.norm_with(None));
    attention.k_norm = Some(b.norm(block, "attn_kv_a_norm", head)?);
    attention.sinks = Some(block.tensor("attn_sinks", &[attention.heads])?);

    let parts = [("attn_q_a", source.size("attention.q_lora_rank")?), ("attn_kv", head)];
    let [low_rank, kv] = b.linear(block, io.input, parts)?;
    let low_rank = b.normed(block, "attn_q_a_norm", low_rank)?;
    if ratio > 0 {
        let cache = compress(b, block, "attn", io.input, CacheSpec { cells: Cells::Pooled(ratio), ..attention.cache })?;
        let selection = (ratio == SELECTED).then(|| select(b, block, [io.input, low_rank])).transpose()?;
        attention.mask = AttentionMask::WithPooled { cache, selection };
    }
    if io.sink == Sink::Nowhere {
        attention.fill(b, block, [kv, kv]);
        return Ok(());
    }
    let (key, heads) = ("attention.output_group_count", attention.heads);
    let groups = source.size(key)?;
    source.require(key, groups, heads.is_multiple_of(groups), format_args!("a divisor of the {heads} heads"))?;
    let [q] = b.linear(block, low_rank, [("attn_q_b", attention.query_width())])?;
    let out = attention.attend(b, block, [q, kv, kv]);
    let out = b.grouped(block, "attn_output_a", out, groups, source.size("attention.output_lora_rank")?)?;
    b.output(block, "attn_output_b", out, io.sink)
}

/// The last values of a head turn. Blocks that compress have a base of their own, and only they are scaled.
fn positions(source: &Source, ratio: usize, head: usize) -> Result<Rope> {
    let key = "rope.dimension_count";
    let turned = source.within(key, 1..=head)?;
    source.require(key, turned, turned.is_multiple_of(32), "a multiple of 32")?;
    let frequencies = match ratio {
        0 => rope::plain(rope::base(source, "rope.freq_base")?, turned / 2),
        _ => rope::with_yarn(
            source,
            source.number("attention.compress_rope_freq_base", rope::BASES)?.into(),
            turned / 2,
        )?,
    };
    Ok(Rope { pairing: Pairing::Adjacent, offset: head - turned, frequencies, positions: None })
}

/// Pools `input` into a cache, with the compressor of attention or of its indexer.
fn compress(b: &mut Builder, block: Block, of: &str, input: Buffer, spec: CacheSpec) -> Result<Cache> {
    let [kv, gate, bias, norm] = ["kv", "gate", "ape", "norm"].map(|part| format!("{of}_compressor_{part}"));
    let width = if spec.group() == SELECTED { 2 * spec.width } else { spec.width };
    let [values, scores] = b.linear(block, input, [(&kv, width), (&gate, width)])?;
    let scores = Some(PoolScores { scores, bias: block.tensor(&bias, &[width, spec.group()])? });
    let (norm, rope) = (Some(b.norm(block, &norm, spec.width)?), positions(block.source, spec.group(), spec.width)?);
    Ok(Pooling { values, value_norm: None, scores, norm, rope }.push(b, block, spec))
}

/// Selects groups, given the sublayer's input and its low-rank queries.
fn select(b: &mut Builder, block: Block, inputs: [Buffer; 2]) -> Result<Buffer> {
    let indexer = Indexer::of_groups(block.source, SELECTED)?;
    let cache = compress(b, block, "indexer", inputs[0], indexer.cache)?;
    let queries =
        Queries::weighted(b, block, indexer, inputs, positions(block.source, SELECTED, indexer.cache.width)?)?;
    indexer.select(b, cache, queries);
    Ok(indexer.selection(b))
}
