//! `llama`, dense or with Mixtral's experts.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::{Attention, with_yarn};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::{feed_forward, rope};
use crate::passes::Passes;
use crate::source::Source;
use strata_ops::{Head, Pairing};

/// The factors by which a relative of llama differs from it.
pub(super) struct Scales {
    pub(super) embedding: f32,
    pub(super) residual: f32,
    /// Replaces `1 / sqrt(head width)`.
    pub(super) attention: Option<f32>,
    pub(super) logits: f32,
}

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    build_scaled(b, source, Scales { embedding: 1.0, residual: 1.0, attention: None, logits: 1.0 })
}

pub(super) fn build_scaled(b: &mut Builder, source: &Source, scales: Scales) -> Result<Passes> {
    let residual = Residual::embed(b, Scheme::Plain { ffn_norm: "ffn_norm", scale: scales.residual }, scales.embedding);
    residual.trunk(b, source, source.size("block_count")?, |b, block, residual| {
        let mixer = |b: &mut Builder, io: Io| attention(b, block, scales.attention)?.sublayer(b, block, io);
        residual.block(b, block, mixer, |b, io| feed_forward::usual(b, block, io, false))
    })?;
    let head = b.head(source, Some("output_norm"), residual.stream)?;
    Ok(b.finish(Head { scale: scales.logits, ..head }))
}

fn attention(b: &Builder, block: Block, scale: Option<f32>) -> Result<Attention> {
    let (plain, gain) = (with_yarn(b, block, Pairing::Adjacent)?, rope::gain(block.source)?.unwrap_or(1.0));
    Ok(Attention { scale: scale.map_or(plain.scale, |scale| scale * gain), ..plain })
}
