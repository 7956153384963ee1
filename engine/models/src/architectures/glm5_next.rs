//! `glm5-next`: four residual streams, a delta rule that decays by key, and sparse latent attention with no positions.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::{Attention, check_width, shared_cache};
use crate::parts::mtp::{self, Mtp};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::sparse::{Indexer, Pooling, Queries};
use crate::parts::{feed_forward, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::{EPSILONS, Source};
use strata_gguf::Metadata;
use strata_ops::{
    Blend, Cache, Cells, DELTA_HEAD, DELTA_TAPS, Decay, Decays, DeltaRule, Gate, HeadOrder, LayerNorm, Op, PoolScores,
    StateSpec, Update,
};

const INDEXER_TYPES: &str = "attention.indexer.types";

pub(super) fn build(b: &mut Builder, source: &Source, mtp: WithMtp<&Source>) -> Result<Passes> {
    let blocks = mtp::trunk_blocks(source)?;
    let residual = Residual::embed(b, Scheme::sinkhorn(source)?, 1.0);
    let mut selected = false;
    for block in source.blocks(blocks) {
        if !is_recurrent(block)? {
            selected |= selects(block)?;
            source.require(INDEXER_TYPES, "false", selected, "true for the first block with attention")?;
        }
        body(b, block, residual)?;
        b.end_layer();
    }
    let mean = b.result();
    residual.read(b, Blend::Mean, mean);
    let head = b.head(source, Some("output_norm"), mean)?;
    match mtp::find(source, mtp, blocks) {
        Some(block) => Mtp { block, scheme: Scheme::PLAIN, body }.passes(b, residual, head),
        None => Ok(b.finish(head)),
    }
}

fn body(b: &mut Builder, block: Block, residual: Residual) -> Result<()> {
    let mixer = if is_recurrent(block)? { delta_attention } else { latent_attention };
    residual.block(b, block, |b, io| mixer(b, block, io), |b, io| feed_forward::balanced(b, block, io))
}

fn is_recurrent(block: Block) -> Result<bool> {
    Ok(!mtp::is_in(block) && block.count("attention.head_count_kv")? == 0)
}

/// Whether a block with attention has an indexer, and does not take the selection of the one before.
fn selects(block: Block) -> Result<bool> {
    Ok(mtp::is_in(block) || block.optional_flag(INDEXER_TYPES)?.unwrap_or(true))
}

/// Kimi Delta Attention (Kimi Team, 2025).
fn delta_attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let (source, heads) = (block.source, block.size("attention.head_count")?);
    source.expect("kda.head_dim", DELTA_HEAD)?;
    source.expect("ssm.conv_kernel", DELTA_TAPS)?;
    let floor = source.get("kda.gate_lower_bound", Metadata::optional_f32)?;
    source.require_stored("kda.gate_lower_bound", floor.is_none_or(|floor| floor < 0.0), "negative")?;

    let inner = heads * DELTA_HEAD;
    let qkv = block.matrices("attn_qkv", b.width, ["attn_q", "attn_k", "attn_v"].map(|name| (name, inner)))?;
    let qkv = b.project(io.input, qkv).into();
    let parts = [("ssm_f_a", DELTA_HEAD), ("ssm_g_a", DELTA_HEAD), ("ssm_beta", heads)];
    let [alpha, z, beta] = b.linear(block, io.input, parts)?;
    let ([alpha], [z]) = (b.linear(block, alpha, [("ssm_f_b", inner)])?, b.linear(block, z, [("ssm_g_b", inner)])?);
    let conv = ["q", "k", "v"].map(|of| {
        source.reshaped(&block.weight(&format!("ssm_conv1d_{of}")), &[&[DELTA_TAPS, 1, inner]], &[DELTA_TAPS, inner])
    });
    let out = b.local(inner);
    let op = DeltaRule {
        qkv,
        z,
        alpha,
        out,
        state: b.program.add_state(StateSpec { key_heads: heads, value_heads: heads, decays: Decays::ByKey }),
        conv: conv.into_iter().collect::<Result<_>>()?,
        a: block.vector("ssm_a", heads)?,
        dt_bias: block.vector("ssm_dt.bias", inner)?,
        decay: floor.map_or(Decay::Softplus, |floor| Decay::Bounded { floor }),
        update: Update::Delta { beta, eps: 1e-6, norm: b.norm(block, "ssm_norm", DELTA_HEAD)? },
        gate: Gate::Sigmoid,
        order: HeadOrder::Tiled,
    };
    b.push(Op::DeltaRule(Box::new(op)));
    b.output(block, "attn_output", out, io.sink)
}

/// The cache holds one latent vector for all heads. Queries are taken into its space, and results out of it.
fn latent_attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let source = block.source;
    source.without("rope.dimension_count", "rotary positions in this architecture")?;
    rope::linear_stretch(source)?;
    let key = "attention.indexer.kpool_select_tail";
    let tail = source.get(key, Metadata::optional_bool)?.unwrap_or(true);
    source.require(key, tail, tail, "true: attention that skips the latest positions is not implemented")?;
    let indexer = Indexer::of_blocks(source, "attention.indexer.kpool", source.size("attention.indexer.kpool")?)?;
    let latent = check_width(source, source.size("attention.kv_lora_rank")?)?;
    let stated = source.optional_size("attention.key_length")?.unwrap_or(latent);
    source.require("attention.key_length", stated, stated == latent, format_args!("{latent}, as the latent is"))?;
    let (keys, values) = (source.size("attention.key_length_mla")?, source.size("attention.value_length_mla")?);
    let attention = Attention {
        cache: shared_cache(block, latent, Cells::Every)?,
        mask: indexer.blocks(b),
        scale: (keys as f32).sqrt().recip(),
        k_norm: Some(b.norm(block, "attn_kv_a_norm", latent)?),
        ..Attention::new(block, latent, rope::NONE)?
    };

    let parts = [("attn_q_a", source.size("attention.q_lora_rank")?), ("attn_kv_a_mqa", latent)];
    let [low_rank, kv] = b.linear(block, io.input, parts)?;
    let index = selects(block)?.then(|| index(b, block, io, indexer)).transpose()?;
    if io.sink == Sink::Nowhere {
        attention.fill(b, block, [kv, kv]);
        return Ok(());
    }
    let (low_rank, heads) = (b.normed(block, "attn_q_a_norm", low_rank)?, attention.heads);
    match index {
        Some(cache) => {
            let queries = Queries::weighted(b, block, indexer, [io.input, low_rank], rope::NONE)?;
            indexer.select(b, cache, queries);
        }
        None => block.skip("indexer"),
    }
    let [q] = b.linear(block, low_rank, [("attn_q_b", heads * keys)])?;
    let q = b.grouped(block, "attn_k_b", q, heads, latent)?;
    let out = attention.attend(b, block, [q, kv, kv]);
    let out = b.grouped(block, "attn_v_b", out, heads, values)?;
    b.output(block, "attn_output", out, io.sink)
}

/// Pools the indexer's keys by a learned softmax.
fn index(b: &mut Builder, block: Block, io: Io, indexer: Indexer) -> Result<Cache> {
    let (width, group) = (indexer.cache.width, indexer.cache.group());
    let [values, scores] =
        b.linear(block, io.input, [("indexer.attn_k", width), ("indexer_compressor_gate", width)])?;
    let value_norm = Some(LayerNorm {
        weight: block.tensor("indexer.k_norm", &[width])?,
        bias: block.vector("indexer.k_norm.bias", width)?,
        eps: block.source.optional_number("attention.layer_norm_epsilon", EPSILONS)?.unwrap_or(1e-6),
    });
    let scores = Some(PoolScores { scores, bias: block.tensor("indexer_compressor_ape", &[width, group])? });
    Ok(Pooling { values, value_norm, scores, norm: None, rope: rope::NONE }.push(b, block, indexer.cache))
}
