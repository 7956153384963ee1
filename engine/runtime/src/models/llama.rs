//! `llama`, dense or with Mixtral's experts.

use super::Passes;
use super::builder::{Block, Builder};
use super::shapes::{Attention, FeedForward};
use super::source::Source;
use crate::Result;
use strata_ops::{Op, Pairing, Stage};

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
    let mut attention = Attention::read(source, b.width, Pairing::Adjacent)?;
    attention.scale = scales.attention.unwrap_or(attention.scale);
    let feed_forward = FeedForward::read(source, false)?;
    b.residual_scale = scales.residual;

    let stream = b.program.stream(b.width);
    b.push(Op::Embed { table: b.embedding.clone(), scale: scales.embedding, out: stream });
    let mut layers = Vec::new();
    for index in 0..source.size("block_count")? {
        let block = Block { source, index, stream };
        let cache = b.program.add_cache(attention.cache);
        b.attention(block, &attention, cache)?;
        b.feed_forward(block, "ffn_norm", &feed_forward)?;
        layers.push(b.layer());
    }
    let head = b.head(source, stream, scales.logits)?;
    Ok(Passes { main: b.program.add_stage(Stage { layers, head: Some(head), prompts: true }), draft: None })
}
