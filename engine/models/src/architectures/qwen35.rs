//! `qwen35moe` and its dense sibling `qwen35`: gated DeltaNet and gated attention, and an MTP block that drafts.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::{Attention, head_width};
use crate::parts::mtp::{self, Mtp};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::{delta_net, feed_forward, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_ops::{Gate, Pairing};

pub(super) fn build(b: &mut Builder, source: &Source, mtp: WithMtp<&Source>) -> Result<Passes> {
    // Ollama's files hold the encoder of images, and an MTP block in the checkpoint's own form.
    source.skip_starting(&["v.", "mm.", "mtp."]);
    let (blocks, scheme) = (mtp::trunk_blocks(source)?, Scheme::Plain { ffn_norm: "post_attention_norm", scale: 1.0 });
    let residual = Residual::embed(b, scheme, 1.0);
    for block in source.blocks(blocks) {
        body(b, block, residual)?;
        b.end_layer();
    }
    let head = b.head(source, Some("output_norm"), residual.stream)?;
    match mtp::find(source, mtp, blocks) {
        Some(block) => Mtp { block, scheme, body }.passes(b, residual, head),
        None => Ok(b.finish(head)),
    }
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| match delta_net::is_in(block)? {
        true => delta_net::sublayer(b, block, io, Gate::Silu),
        false => gated_attention(b, block)?.sublayer(b, block, io),
    };
    residual.block(b, block, mixer, |b, io| feed_forward::usual(b, block, io, true))
}

pub(super) fn gated_attention(b: &Builder, block: Block) -> Result<Attention> {
    let (source, head) = (block.source, head_width(b, block, "")?);
    let positions = rope::read(source, Pairing::Halves, head, &rope::ANY_SCALING)?;
    let plain = Attention::new(block, head, positions)?.with_norms(b, block)?;
    let q_norm = plain.q_norm.map(|norm| rope::with_gain(source, &plain.rope, norm)).transpose()?;
    Ok(Attention { gated: true, q_norm, ..plain })
}
