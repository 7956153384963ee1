//! `gemma4`: attention over a window in most blocks, a dense network beside the experts, and a norm after each.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::parts::attention::{Attention, head_width, window};
use crate::parts::residual::{Residual, Scheme};
use crate::parts::{feed_forward, rope};
use crate::passes::Passes;
use crate::source::{FACTORS, Source};
use strata_gguf::Metadata;
use strata_ops::{Activation, Buffer, Head, Op, Pairing, Rope, Router, Scoring};

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    source.without("attention.shared_kv_layers", "blocks that share a cache")?;
    source.without("embedding_length_per_layer_input", "embeddings for each block")?;
    // Ollama's files hold the encoders of sound and images.
    source.skip_starting(&["a.", "v.", "mm.", "model.vision_tower."]);
    let stream = Residual::embed(b, Scheme::PLAIN, (b.width as f32).sqrt()).stream;
    let result = b.result();
    for block in source.blocks(source.size("block_count")?) {
        let io =
            |b: &mut Builder, norm| b.normed(block, norm, stream).map(|input| Io { input, sink: Sink::Set(result) });
        let to_attention = io(b, "attn_norm")?;
        attention(b, block, to_attention)?;
        add_normed(b, block, "post_attention_norm", [result, stream], 1.0)?;

        let to_dense = io(b, "ffn_norm")?;
        feed_forward::dense(b, block, to_dense, Activation::Gelu)?;
        let mut sum = result;
        if block.has("ffn_gate_inp") {
            sum = b.stream("sum", b.width);
            b.normalize(result, b.norm(block, "post_ffw_norm_1", b.width)?, 1, sum);
            b.end_sublayer();
            let (router, to_experts) = (router(b, block, stream)?, io(b, "pre_ffw_norm_2")?);
            feed_forward::routed(b, block, to_experts, router, Activation::Gelu, None)?;
            add_normed(b, block, "post_ffw_norm_2", [result, sum], 1.0)?;
        }
        let name = block.weight("layer_output_scale");
        let [scale] = if source.has(&name) { source.scalars(&name)? } else { [1.0] };
        add_normed(b, block, "post_ffw_norm", [sum, stream], scale)?;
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

fn attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let (source, key) = (block.source, "attention.sliding_window_pattern");
    // A single number would be the period of a pattern, which this architecture does not have.
    source.require_stored(
        key,
        source.value(key).is_some_and(|list| list.as_array().is_some()),
        "a list of booleans",
    )?;
    let plain = if block.optional_flag(key)? == Some(true) { windowed(b, block)? } else { global(b, block)? };
    let attention = Attention { scale: 1.0, v_norm: Some(b.norm_with(None)), ..plain.with_norms(b, block)? };
    if block.has("attn_v") || block.has("attn_qkv") {
        return attention.sublayer(b, block, io);
    }
    // The values are the keys, before their norm and their positions.
    let keys = attention.cache.heads * attention.cache.width;
    let [q, k] = b.linear(block, io.input, [("attn_q", attention.query_width()), ("attn_k", keys)])?;
    let out = attention.attend(b, block, [q, k, k]);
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
    let router =
        feed_forward::router(b, block, input, Scoring::Softmax { sharpness: (b.width as f32).sqrt().recip() })?;
    let source = block.source;
    let name = source.either(block.name("ffn_down_exps.scale"), block.name("ffn_gate_inp.per_expert_scale"));
    let gains = source.has(&name).then(|| source.tensor(&name, &[router.matrix.rows.len()])).transpose()?;
    Ok(Router { gains, ..router })
}
