//! `gpt-oss`: attention with sinks, over a window in every other block, and experts with biases and a clamped activation.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::{Attention, window, with_yarn};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::{feed_forward, rope};
use crate::passes::Passes;
use crate::source::Source;
use strata_ops::{Activation, Pairing, Scoring};

const PATTERN: &str = "attention.sliding_window_pattern";

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    let key = "rope.freq_base_swa";
    let is_alike = source.value(key).is_none() || rope::base(source, key)? == rope::base(source, "rope.freq_base")?;
    source.require_stored(key, is_alike, "that of the other blocks")?;
    let residual = Residual::embed(b, Scheme::Plain { ffn_norm: "post_attention_norm", scale: 1.0 }, 1.0);
    residual.trunk(b, source, source.size("block_count")?, |b, block, residual| {
        residual.block(b, block, |b, io| attention(b, block)?.sublayer(b, block, io), |b, io| network(b, block, io))
    })?;
    let head = b.head(source, Some("output_norm"), residual.stream)?;
    Ok(b.finish(head))
}

fn attention(b: &Builder, block: Block) -> Result<Attention> {
    let mut attention = with_yarn(b, block, Pairing::Halves)?;
    attention.sinks = Some(block.tensor("attn_sinks", &[attention.heads])?);
    if is_windowed(block)? {
        attention.cache.cells = window(block.source)?;
    }
    Ok(attention)
}

/// The pattern is a list, or a period whose last block sees all. A period of 0 has no such block.
fn is_windowed(block: Block) -> Result<bool> {
    if block.source.value(PATTERN).is_some_and(|list| list.as_array().is_some()) {
        return Ok(block.optional_flag(PATTERN)? == Some(true));
    }
    Ok(!(block.index + 1).is_multiple_of(block.optional_count(PATTERN)?.unwrap_or(2)))
}

fn network(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let router = feed_forward::router(b, block, io.input, Scoring::Softmax { sharpness: 1.0 })?;
    feed_forward::routed(b, block, io, router, Activation::ClampedQuickGelu { limit: 7.0 }, None)
}
