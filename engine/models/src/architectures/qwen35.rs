//! `qwen35moe`, its dense sibling `qwen35` and their forerunner `qwen3next`: gated DeltaNet and gated attention, and an
//! MTP block that drafts.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::Attention;
use crate::parts::delta_net::{self, Heads};
use crate::parts::residual::{Body, Residual};
use crate::parts::{feed_forward, mtp};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_ops::Gate;

pub(super) fn build(b: &mut Builder, source: &Source, with_mtp: WithMtp<&Source>) -> Result<Passes> {
    model(b, source, with_mtp, |b, block, residual| body(b, block, residual, Heads::Tiled))
}

pub(super) fn build_next(b: &mut Builder, source: &Source, with_mtp: WithMtp<&Source>) -> Result<Passes> {
    model(b, source, with_mtp, |b, block, residual| body(b, block, residual, Heads::Grouped))
}

fn model(b: &mut Builder, source: &Source, with_mtp: WithMtp<&Source>, body: Body) -> Result<Passes> {
    // Ollama's files hold the encoder of images, and an MTP block in the checkpoint's own form.
    source.skip_starting(&["v.", "mm.", "mtp."]);
    mtp::plain_model(b, source, with_mtp, "post_attention_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual, heads: Heads) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| match delta_net::is_in(block)? {
        true => delta_net::sublayer(b, block, io, Gate::Silu, heads),
        false => gated_attention(b, block)?.sublayer(b, block, io),
    };
    residual.block(b, block, mixer, |b, io| feed_forward::usual(b, block, io, true))
}

pub(super) fn gated_attention(b: &Builder, block: Block) -> Result<Attention> {
    Ok(Attention { gated: true, ..super::qwen3::attention(b, block)? })
}
