//! `glm4moe`: attention with biases, experts that a sigmoid routes beside a shared one, and an MTP block that drafts.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::Attention;
use crate::parts::feed_forward;
use crate::parts::mtp;
use crate::parts::residual::Residual;
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_ops::Pairing;

pub(super) fn build(b: &mut Builder, source: &Source, with_mtp: WithMtp<&Source>) -> Result<Passes> {
    mtp::plain_model(b, source, with_mtp, "post_attention_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = |b: &mut Builder, io: Io| {
        let plain = Attention::read(b, block, Pairing::Halves)?;
        // GLM-4.5-Air has no such norms.
        if block.has("attn_q_norm") { plain.with_norms(b, block)? } else { plain }.sublayer(b, block, io)
    };
    residual.block(b, block, mixer, |b, io| feed_forward::balanced(b, block, io))
}
