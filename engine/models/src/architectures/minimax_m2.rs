//! `minimax-m2`: one norm over all queries and one over all keys, and experts that a sigmoid routes.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::Attention;
use crate::parts::feed_forward;
use crate::parts::residual::{Residual, plain_model};
use crate::passes::Passes;
use crate::source::Source;
use strata_ops::{Activation, Pairing, Scoring};

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    plain_model(b, source, "output_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    residual.block(b, block, |b, io| attention(b, block, io), |b, io| network(b, block, io))
}

fn attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let attention = Attention::read(b, block, Pairing::Halves)?;
    let [q, k, v] = b.project(io.input, attention.inputs(b, block)?);
    let (q, k) = (b.normed(block, "attn_q_norm", q)?, b.normed(block, "attn_k_norm", k)?);
    let out = attention.attend(b, block, [q, k, v]);
    b.output(block, "attn_output", out, io.sink)
}

fn network(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    // Files give the experts' width twice, and llama.cpp takes this key's.
    let (key, width) = ("feed_forward_length", block.size("expert_feed_forward_length")?);
    block.source.expect(key, width)?;
    let router = feed_forward::biased_router(b, block, io.input, Scoring::Sigmoid)?;
    feed_forward::routed(b, block, io, router, Activation::Silu, None)
}
