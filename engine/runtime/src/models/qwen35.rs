//! `qwen35moe` and its dense sibling `qwen35`: gated DeltaNet and gated attention, and an MTP block that drafts.

use super::builder::{Block, Builder};
use super::shapes::{Attention, FeedForward};
use super::source::{Source, block_of, weight};
use super::{Passes, WithMtp};
use crate::Result;
use strata_gguf::Metadata;
use strata_ops::{DELTA_HEAD, DELTA_TAPS, Decay, DeltaRule, Gate, Head, Op, Pairing, RingSpec, Stage, StateSpec};

const FFN_NORM: &str = "post_attention_norm";

pub(super) fn build(b: &mut Builder, source: &Source, mtp: WithMtp<&Source>) -> Result<Passes> {
    let attention = Attention { gated: true, ..Attention::read(source, b.width, Pairing::Halves)? };
    // The first three sections turn by the same position for text. A fourth would not turn at all.
    let sections = source.get("rope.dimension_sections", Metadata::optional_ints)?.unwrap_or_default();
    let fourth = sections.get(3).is_some_and(|&pairs| pairs != 0);
    source.require("rope.dimension_sections", format_args!("{sections:?}"), !fourth, "0 in its fourth place")?;
    let feed_forward = FeedForward::read(source, true)?;
    let state = state(source)?;
    let blocks = trunk_blocks(source)?;
    let recurrent = recurrent_blocks(source, blocks)?;

    let stream = b.program.stream(b.width);
    b.push(Op::Embed { table: b.embedding.clone(), scale: 1.0, out: stream });
    let mut layers = Vec::new();
    for index in 0..blocks {
        let block = Block { source, index, stream };
        if recurrent(index) {
            delta_net(b, block, state)?;
        } else {
            let cache = b.program.add_cache(attention.cache);
            b.attention(block, &attention, cache)?;
        }
        b.feed_forward(block, FFN_NORM, &feed_forward)?;
        layers.push(b.layer());
    }
    let head = b.head(source, stream, 1.0)?;
    let all_blocks = source.size("block_count")?;
    source.skip(|name| block_of(name).is_some_and(|block| (blocks..all_blocks).contains(&block)));

    let mtp = match mtp {
        WithMtp::No => None,
        WithMtp::Own => has_mtp(source, blocks).then_some(source),
        WithMtp::From(side) => Some(side),
    };
    let mut draft = None;
    if let Some(source) = mtp {
        let block = Block { source, index: blocks, stream: b.program.stream(b.width) };
        let (fill, stage) = mtp_block(b, block, &head, &attention, &feed_forward)?;
        layers.push(fill);
        draft = Some(stage);
    }
    let main = b.program.add_stage(Stage { layers, head: Some(head), prompts: true });
    Ok(Passes { main, draft: draft.map(|stage| b.program.add_stage(stage)) })
}

fn delta_net(b: &mut Builder, block: Block, spec: StateSpec) -> Result<()> {
    let Block { source, index, .. } = block;
    let (heads, inner) = (spec.value_heads, spec.value_heads * DELTA_HEAD);
    let input = b.normed(block, "attn_norm")?;
    let [qkv, z] =
        source.matrices(index, "attn_qkv_gate", b.width, [("attn_qkv", spec.channels()), ("attn_gate", inner)])?;
    let [beta, alpha] =
        source.matrices(index, "ssm_beta_alpha", b.width, [("ssm_beta", heads), ("ssm_alpha", heads)])?;
    let [qkv, z, beta, alpha] = b.project(input, [("q", qkv), ("z", z), ("beta", beta), ("alpha", alpha)]);
    let (out, state) = (b.local("mixed", inner), b.program.add_state(spec));
    let conv = source.tensor(&weight(index, "ssm_conv1d"), &[DELTA_TAPS, spec.channels()])?;
    let a = source.tensor(&format!("blk.{index}.ssm_a"), &[heads])?;
    let dt_bias = source.tensor(&format!("blk.{index}.ssm_dt.bias"), &[heads])?;
    let norm = b.norm(block, "ssm_norm", DELTA_HEAD)?;
    b.push(Op::DeltaRule(Box::new(DeltaRule {
        qkv: vec![qkv],
        z,
        alpha,
        beta,
        out,
        state,
        conv: vec![conv],
        a,
        dt_bias,
        decay: Decay::Softplus,
        eps: norm.eps,
        norm,
        gate: Gate::Silu,
    })));
    b.project_add(block, "ssm_out", out)
}

/// The MTP block reads a token and the trunk's normed result for the position before, and predicts the next token.
///
/// Returns a last layer for the main pass, which keeps that result in a ring and fills the block's cache for every
/// row, and the pass that drafts one token. That pass leaves its own result in the ring, for a further draft.
fn mtp_block(
    b: &mut Builder,
    block: Block,
    trunk: &Head,
    attention: &Attention,
    feed_forward: &FeedForward,
) -> Result<(Vec<Op>, Stage)> {
    let (width, vocabulary, x) = (b.width, b.embedding.rows(), block.stream);
    let own = |name| block.has(name).then(|| block.matrix(name, width, vocabulary)).transpose();
    let table = own("nextn.embed_tokens")?.map_or_else(|| b.embedding.clone(), |matrix| matrix.tensor);
    let matrix = own("nextn.shared_head_head")?.unwrap_or_else(|| trunk.matrix.clone());
    let name = "nextn.shared_head_norm";
    let trunk_norm = trunk.norm.clone().expect("the trunk's head has a norm");
    let norm = if block.has(name) { b.norm(block, name, width)? } else { trunk_norm.clone() };
    let (ring, cache) = (b.program.add_ring(RingSpec { width, reach: 1 }), b.program.add_cache(attention.cache));
    let (hidden, joined) = (b.program.stream(width), b.local("joined", 2 * width));
    let join = |b: &mut Builder| -> Result<()> {
        b.normalize(x, b.norm(block, "nextn.hnorm", width)?, joined, width);
        b.push(Op::Embed { table: table.clone(), scale: 1.0, out: x });
        b.normalize(x, b.norm(block, "nextn.enorm", width)?, joined, 0);
        b.push(Op::Project { input: joined, parts: vec![(block.matrix("nextn.eh_proj", 2 * width, width)?, x)] });
        Ok(())
    };

    b.normalize(trunk.input, trunk_norm, hidden, 0);
    b.push(Op::Previous { ring, batch: Some(hidden), out: x });
    b.push(Op::Keep { input: hidden, ring, last_only: false });
    join(b)?;
    b.fill_cache(block, attention, cache)?;
    let fill = b.layer();

    b.push(Op::Previous { ring, batch: None, out: x });
    join(b)?;
    b.attention(block, attention, cache)?;
    b.feed_forward(block, FFN_NORM, feed_forward)?;
    b.normalize(x, norm.clone(), hidden, 0);
    b.push(Op::Keep { input: hidden, ring, last_only: true });
    let head = Head { input: x, norm: Some(norm), matrix, scale: 1.0, cap: None };
    Ok((fill, Stage { layers: vec![b.layer()], head: Some(head), prompts: false }))
}

fn has_mtp(source: &Source, block: usize) -> bool {
    source.has(&weight(block, "nextn.eh_proj"))
}

/// The blocks of the main pass: all but the MTP blocks, which come last.
fn trunk_blocks(source: &Source) -> Result<usize> {
    let all = source.size("block_count")?;
    let mtp = source.optional_size("nextn_predict_layers")?.unwrap_or(usize::from(has_mtp(source, all - 1)));
    source.require("nextn_predict_layers", mtp, mtp < all, format_args!("less than the {all} blocks"))?;
    if has_mtp(source, all - mtp) && !source.has(&weight(0, "attn_norm")) {
        return Err(source.error("this file holds an MTP block alone; give it with --mtp, and the model with -m"));
    }
    Ok(all - mtp)
}

fn recurrent_blocks(source: &Source, blocks: usize) -> Result<impl Fn(usize) -> bool> {
    let key = "attention.recurrent_layers";
    let listed = source.get(key, Metadata::optional_bools)?;
    let count = listed.as_ref().map_or(blocks, Vec::len);
    source.require(key, format_args!("a list of {count}"), count >= blocks, format_args!("one of {blocks}"))?;
    let interval = source.optional_size("full_attention_interval")?.unwrap_or(4);
    Ok(move |block: usize| listed.as_ref().map_or(!(block + 1).is_multiple_of(interval), |listed| listed[block]))
}

fn state(source: &Source) -> Result<StateSpec> {
    let (key_heads, value_heads) = (source.size("ssm.group_count")?, source.size("ssm.time_step_rank")?);
    let divides = value_heads.is_multiple_of(key_heads);
    source.require(
        "ssm.group_count",
        key_heads,
        divides,
        format_args!("a divisor of the {value_heads} value heads"),
    )?;
    let inner = value_heads * DELTA_HEAD;
    for (key, wanted) in [("ssm.state_size", DELTA_HEAD), ("ssm.conv_kernel", DELTA_TAPS), ("ssm.inner_size", inner)] {
        let size = source.size(key)?;
        source.require(key, size, size == wanted, wanted)?;
    }
    Ok(StateSpec { key_heads, value_heads, decays_by_key: false })
}
