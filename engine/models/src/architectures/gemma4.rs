//! `gemma4`: attention over a window in most blocks, a dense network beside the experts, and a norm after each. The
//! smallest models have an embedding for each block, and their last blocks take the keys and values of earlier ones.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::{Attention, head_width, window};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::{feed_forward, rope};
use crate::passes::Passes;
use crate::source::{FACTORS, Source};
use strata_gguf::Metadata;
use strata_ops::{Activation, Buffer, Head, Norm, Op, Pairing, Rope, Router, Scoring};

const PATTERN: &str = "attention.sliding_window_pattern";

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    // Ollama's files hold the encoders of sound and images.
    source.skip_starting(&["a.", "v.", "mm.", "model.vision_tower."]);
    let stream = Residual::embed(b, Scheme::PLAIN, (b.width as f32).sqrt()).stream;
    let (result, blocks) = (b.result(), source.size("block_count")?);
    let own = source.optional_size("embedding_length_per_layer_input")?;
    let own = own.map(|width| embeddings(b, source, stream, [blocks, width])).transpose()?;
    let with_keys = with_keys(source, blocks)?;
    for block in source.blocks(blocks) {
        let io =
            |b: &mut Builder, norm| b.normed(block, norm, stream).map(|input| Io { input, sink: Sink::Set(result) });
        let to_attention = io(b, "attn_norm")?;
        attention(b, block, to_attention, with_keys)?;
        add_normed(b, block, "post_attention_norm", [result, stream], 1.0)?;

        let to_dense = io(b, "ffn_norm")?;
        feed_forward::dense(b, block, to_dense, Activation::Gelu)?;
        let mut sum = result;
        if block.has("ffn_gate_inp") {
            sum = b.stream("sum", b.width);
            b.normalize(result, b.norm(block, "post_ffw_norm_1", b.width)?, 1, sum);
            b.end_sublayer();
            let (router, to_experts) = (router(b, block, stream)?, io(b, "pre_ffw_norm_2")?);
            experts(b, block, to_experts, router)?;
            add_normed(b, block, "post_ffw_norm_2", [result, sum], 1.0)?;
        }
        let name = block.weight("layer_output_scale");
        let [scale] = if source.has(&name) { source.scalars(&name)? } else { [1.0] };
        add_normed(b, block, "post_ffw_norm", [sum, stream], if own.is_some() { 1.0 } else { scale })?;
        if let Some(all) = own {
            embedding_gate(b, block, stream, all, blocks)?;
            add_normed(b, block, "post_norm", [result, stream], scale)?;
        }
        b.end_layer();
    }
    let key = "final_logit_softcapping";
    let cap =
        source.get(key, Metadata::optional_f32)?.map_or(Ok(Some(30.0)), |_| source.optional_number(key, FACTORS))?;
    let head = b.head(source, Some("output_norm"), stream)?;
    Ok(b.finish(Head { cap, ..head }))
}

fn add_normed(b: &mut Builder, block: Block, norm: &str, [input, stream]: [Buffer; 2], scale: f32) -> Result<()> {
    b.push(Op::NormAdd { input, norm: b.norm(block, norm, b.width)?, stream, scale });
    b.end_sublayer();
    Ok(())
}

/// Makes the stream that has an embedding for each block: the token's own, and a projection of its usual one.
fn embeddings(b: &mut Builder, source: &Source, stream: Buffer, [blocks, width]: [usize; 2]) -> Result<Buffer> {
    let all = b.stream("embeddings", blocks * width);
    let table = source.weights("per_layer_token_embd.weight", &[blocks * width, b.embedding.rows()])?;
    b.push(Op::Embed { table, scale: (width as f32).sqrt(), replaceable: false, out: all });
    let usual = b.columns(stream, 1, 0..b.width);
    let [input] = b.project(usual, [source.matrix("per_layer_model_proj.weight", b.width, blocks * width)?]);
    // The projection is divided by the root of the model's width, which only the epsilon notices.
    let norm =
        Norm { weight: Some(source.tensor("per_layer_proj_norm.weight", &[width])?), eps: b.eps * b.width as f32 };
    b.push(Op::NormAdd { input, norm, stream: all, scale: 0.5f32.sqrt() });
    b.end_sublayer();
    Ok(all)
}

/// Leaves in the result a projection of the block's own embedding, gated by the stream.
fn embedding_gate(b: &mut Builder, block: Block, stream: Buffer, all: Buffer, blocks: usize) -> Result<()> {
    let (width, input) = (b.program[all].width / blocks, b.columns(stream, 1, 0..b.width));
    let [gate] = b.linear(block, input, [("inp_gate", width)])?;
    let (up, out) = (b.columns(all, 1, block.index * width..(block.index + 1) * width), b.local(width));
    b.push(Op::Activate { activation: Activation::Gelu, scale: 1.0, gate, up: Some(up), out });
    let result = b.result();
    b.output(block, "proj", out, Sink::Set(result))
}

fn is_windowed(block: Block) -> Result<bool> {
    // A single number would be the period of a pattern, which this architecture does not have.
    let is_list = block.source.value(PATTERN).is_some_and(|list| list.as_array().is_some());
    block.source.require_stored(PATTERN, is_list, "a list of booleans")?;
    Ok(block.optional_flag(PATTERN)? == Some(true))
}

/// If the last blocks have no keys and values of their own, how many others there are. The last but one of those serves
/// the later windows, and the last serves the rest.
fn with_keys(source: &Source, blocks: usize) -> Result<Option<usize>> {
    let key = "attention.shared_kv_layers";
    let Some(sharing) = source.optional_size(key)? else { return Ok(None) };
    let own = blocks.saturating_sub(sharing);
    let sound = own >= 2 && is_windowed(source.block(own - 2))? && !is_windowed(source.block(own - 1))?;
    source.require(key, sharing, sound, "such that the blocks before them end in a window, and then one without")?;
    Ok(Some(own))
}

fn attention(b: &mut Builder, block: Block, io: Io, with_keys: Option<usize>) -> Result<()> {
    let is_windowed = is_windowed(block)?;
    let giver = with_keys.map(|count| count - 1 - usize::from(is_windowed)).filter(|&giver| giver <= block.index);
    let owner = block.source.block(giver.unwrap_or(block.index));
    let plain = if is_windowed { windowed(b, block)? } else { global(b, block)? };
    let norm = |block, name| b.norm(block, name, plain.cache.width).map(Some);
    let (q_norm, k_norm) = (norm(block, "attn_q_norm")?, norm(owner, "attn_k_norm")?);
    let attention = Attention { scale: 1.0, q_norm, k_norm, v_norm: Some(b.norm_with(None)), ..plain };

    // Without a matrix of their own, the values are the keys before their norm and their positions.
    let (width, has_values) =
        (attention.cache.heads * attention.cache.width, owner.has("attn_v") || owner.has("attn_qkv"));
    let roles = if is_windowed { ["window's keys", "window's values"] } else { ["keys", "values"] };
    let mut place = |role| if giver.is_some() { b.stream(role, width) } else { b.local(width) };
    let k = place(roles[0]);
    let (v, q) = (if has_values { place(roles[1]) } else { k }, b.local(attention.query_width()));
    let parts = [("attn_q", attention.query_width()), ("attn_k", width)];
    let matrices = if owner.index != block.index {
        ["attn_k.", "attn_k_norm.", "attn_v."].into_iter().for_each(|spare| block.skip(spare));
        vec![if block.has("attn_qkv") {
            attention.inputs(b, block)?[0].clone()
        } else {
            block.matrix(parts[0].0, b.width, parts[0].1)?
        }]
    } else if has_values {
        attention.inputs(b, block)?.into()
    } else {
        block.matrices("attn_qkv", b.width, parts)?.into()
    };
    b.push(Op::Project { input: io.input, parts: matrices.into_iter().zip([q, k, v]).collect() });
    // A block that takes another's keys keeps its own cache of them, so that the two may be on different devices.
    let out = attention.attend(b, block, [q, k, v]);
    b.output(block, "attn_output", out, io.sink)
}

fn global(b: &Builder, block: Block) -> Result<Attention> {
    let attention = Attention::read(b, block, Pairing::Halves)?;
    // Without these divisors every pair would turn.
    block.source.tensor(rope::DIVISORS, &[attention.rope.frequencies.len()])?;
    Ok(attention)
}

fn windowed(b: &Builder, block: Block) -> Result<Attention> {
    let (source, head) = (block.source, head_width(b, block, "_swa")?);
    let own = "rope.dimension_count_swa";
    let pairs = rope::pairs(source, if source.value(own).is_some() { own } else { "rope.dimension_count" }, head)?;
    let frequencies = rope::plain(rope::base(source, "rope.freq_base_swa")?, pairs);
    let mut attention =
        Attention::new(block, head, Rope { pairing: Pairing::Halves, offset: 0, frequencies, positions: None })?;
    attention.cache.cells = window(source)?;
    Ok(attention)
}

/// The router reads the stream through a norm of its own, divided by the root of the width.
fn router(b: &mut Builder, block: Block, stream: Buffer) -> Result<Router> {
    let input = b.normalized(stream, b.norm_with(Some(block.vector("ffn_gate_inp.scale", b.width)?)), 1);
    feed_forward::router(b, block, input, Scoring::Softmax { sharpness: (b.width as f32).sqrt().recip() })
}

/// Ollama's files have the experts' scales beside the router.
fn experts(b: &mut Builder, block: Block, io: Io, router: Router) -> Result<()> {
    let Some(mut op) = feed_forward::experts(b, block, io, router, Activation::Gelu, None)? else { return Ok(()) };
    if op.down.affine.scale.is_none() {
        op.down.affine.scale = block.source.beside(&block.weight("ffn_gate_inp"), "per_expert_scale", &[op.count()])?;
    }
    b.push(Op::Experts(Box::new(op)));
    Ok(())
}
