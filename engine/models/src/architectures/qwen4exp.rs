//! `qwen4exp`: the sublayers of `qwen35moe` around four residual streams, with sparse attention and hashed n-grams.

use super::qwen35::gated_attention;
use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::Attention;
use crate::parts::mtp::{self, Mtp};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::sparse::{Indexer, Pooling, Queries};
use crate::parts::{delta_net, feed_forward, ngrams, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_ops::{AttentionMask, Gate, Rope};

pub(super) fn build(b: &mut Builder, source: &Source, mtp: WithMtp<&Source>) -> Result<Passes> {
    let (blocks, scheme) = (mtp::trunk_blocks(source)?, Scheme::gated(source)?);
    let with_ngrams = ngrams::place(source, blocks)?;
    let residual = Residual::embed(b, scheme, 1.0);
    for block in source.blocks(blocks) {
        if with_ngrams == Some(block.index) {
            ngrams::sublayer(b, block, residual.stream)?;
        }
        body(b, block, residual)?;
        b.end_layer();
    }
    let merged = residual.merged(b, source, "output_hc")?;
    let head = b.head(source, None, merged)?;
    match mtp::find(source, mtp, blocks) {
        Some(block) => Mtp { block, scheme, body }.passes(b, residual, head),
        None => Ok(b.finish(head)),
    }
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| match delta_net::is_in(block)? {
        true => delta_net::sublayer(b, block, io, Gate::Sigmoid, delta_net::Heads::Tiled),
        false => {
            let dense = gated_attention(b, block)?;
            Attention { mask: select(b, block, io, dense.rope.clone())?, ..dense }.sublayer(b, block, io)
        }
    };
    residual.block(b, block, mixer, |b, io| feed_forward::usual(b, block, io, true))
}

/// Scores blocks of positions by the mean of their keys. Without a size of block, attention is dense.
fn select(b: &mut Builder, block: Block, io: Io, rope: Rope) -> Result<AttentionMask> {
    let key = "attention.compress_ratios";
    let Some(size) = block.optional_size(key)? else {
        block.skip("indexer.");
        return Ok(AttentionMask::All);
    };
    let indexer = Indexer::of_blocks(block.source, key, size)?;
    let width = indexer.cache.width;
    let (turned, rule) = (2 * rope.frequencies.len(), format_args!("at most the indexer's {width}"));
    block.source.require("rope.dimension_count", turned, turned <= width, rule)?;

    let [values] = b.linear(block, io.input, [("indexer.k_proj", width)])?;
    let norm = Some(b.norm(block, "indexer.k_norm", width)?);
    let cache =
        Pooling { values, value_norm: None, scores: None, norm, rope: rope.clone() }.push(b, block, indexer.cache);
    if io.sink != Sink::Nowhere {
        let [q] = b.linear(block, io.input, [("indexer.q_proj", indexer.query_width())])?;
        let q_norm = Some(rope::with_gain(block.source, &rope, b.norm(block, "indexer.q_norm", width)?)?);
        indexer.select(b, cache, Queries { q, q_norm, rope, weights: None });
    }
    Ok(indexer.blocks(b))
}
