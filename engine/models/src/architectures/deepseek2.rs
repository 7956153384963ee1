//! `deepseek2`, which is also DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention with decoupled rotary positions,
//! experts beside a shared one, and an MTP block that drafts.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::{Attention, check_width, shared_cache};
use crate::parts::residual::Residual;
use crate::parts::{feed_forward, mtp, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use strata_gguf::Metadata;
use strata_ops::{Activation, CacheSpec, Cells, Decoupled, Holds, Pairing, ROTARY_KEY, Scoring};

pub(super) fn build(b: &mut Builder, source: &Source, with_mtp: WithMtp<&Source>) -> Result<Passes> {
    let key = "attention.temperature_scale";
    let is_constant = source.get(key, Metadata::optional_f32)?.is_none_or(|scale| scale == 0.0);
    source.require_stored(key, is_constant, "0: scores that grow with the position are not implemented")?;
    let key = "attention.key_length_mla";
    let rule = "given: files from before April 2025, with one `attn_kv_b`, do not run. Use a newer one";
    source.require_stored(key, source.optional_size(key)?.is_some(), rule)?;
    mtp::plain_model(b, source, with_mtp, "ffn_norm", body)
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    residual.block(b, block, |b, io| attention(b, block, io), |b, io| network(b, block, io))
}

/// The cache holds one latent vector and one rotary key for all heads. Queries are taken into the latent's space, and
/// results out of it.
fn attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let (source, heads) = (block.source, block.size("attention.head_count")?);
    let latent = check_width(source, source.within("attention.kv_lora_rank", 2 * ROTARY_KEY..=512)?)?;
    let (keys, values) =
        (source.within("attention.key_length_mla", ROTARY_KEY + 1..=1024)?, source.size("attention.value_length_mla")?);
    source.expect("rope.dimension_count", ROTARY_KEY)?;
    source.expect("attention.key_length", latent + ROTARY_KEY)?;
    source.expect("attention.value_length", latent)?;
    let plain = Attention {
        cache: CacheSpec { holds: Holds::Latent, ..shared_cache(block, latent, Cells::Every)? },
        scale: rope::score_gain(source)? / (keys as f32).sqrt(),
        k_norm: Some(b.norm(block, "attn_kv_a_norm", latent)?),
        ..Attention::new(block, latent, rope::read(source, Pairing::Adjacent, ROTARY_KEY, &rope::ANY_SCALING)?)?
    };

    let both = block.matrix("attn_kv_a_mqa", b.width, latent + ROTARY_KEY)?;
    let [of_latent, of_key] = [0..latent, latent..latent + ROTARY_KEY].map(|rows| both.with_rows(rows));
    if io.sink == Sink::Nowhere {
        let ([kv, k], q) = (b.project(io.input, [of_latent, of_key]), b.local(heads * keys));
        Attention { decoupled: Some(Decoupled { q, k }), ..plain }.fill(b, block, [kv, kv]);
        return Ok(());
    }
    let rank = source.optional_size("attention.q_lora_rank")?;
    let first = rank.map_or(("attn_q", heads * keys), |rank| ("attn_q_a", rank));
    let [mut q, kv, k] = b.project(io.input, [block.matrix(first.0, b.width, first.1)?, of_latent, of_key]);
    if rank.is_some() {
        let low_rank = b.normed(block, "attn_q_a_norm", q)?;
        [q] = b.linear(block, low_rank, [("attn_q_b", heads * keys)])?;
    }
    let unturned = b.columns(q, heads, 0..keys - ROTARY_KEY);
    let absorbed = b.grouped(block, "attn_k_b", unturned, heads, latent)?;
    let out = Attention { decoupled: Some(Decoupled { q, k }), ..plain }.attend(b, block, [absorbed, kv, kv]);
    let out = b.grouped(block, "attn_v_b", out, heads, values)?;
    b.output(block, "attn_output", out, io.sink)
}

fn network(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    if feed_forward::is_leading_dense(block)? {
        return feed_forward::dense(b, block, io, Activation::Silu);
    }
    // Early files do not name their scoring. Those with a bias have a sigmoid.
    let is_biased = block.source.has(&block.name("exp_probs_b.bias"));
    let router = match (block.source.optional_size("expert_gating_func")?, is_biased) {
        (None | Some(1), false) => {
            feed_forward::scaled_router(b, block, io.input, Scoring::Softmax { sharpness: 1.0 })?
        }
        (_, false) => feed_forward::router(b, block, io.input, Scoring::Sigmoid)?,
        (_, true) => feed_forward::biased_router(b, block, io.input, Scoring::Sigmoid)?,
    };
    feed_forward::clamped(b, block, io, router)
}
