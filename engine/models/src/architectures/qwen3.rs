//! `qwen3` and `qwen3moe`: llama's blocks, with a norm on each head of the queries and the keys.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::{Attention, head_width};
use crate::parts::residual::{Residual, plain_model};
use crate::parts::{feed_forward, rope};
use crate::passes::Passes;
use crate::source::Source;
use strata_ops::Pairing;

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    plain_model(b, source, "output_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| attention(b, block)?.sublayer(b, block, io);
    residual.block(b, block, mixer, |b, io| feed_forward::usual(b, block, io, false))
}

pub(super) fn attention(b: &Builder, block: Block) -> Result<Attention> {
    let (source, head) = (block.source, head_width(b, block, "")?);
    let positions = rope::read(source, Pairing::Halves, head, &rope::ANY_SCALING)?;
    let plain = Attention::new(block, head, positions)?.with_norms(b, block)?;
    let q_norm = plain.q_norm.map(|norm| rope::with_gain(source, &plain.rope, norm)).transpose()?;
    Ok(Attention { q_norm, ..plain })
}
