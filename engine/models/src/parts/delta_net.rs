//! Qwen's gated DeltaNet.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::source::Source;
use strata_gguf::Metadata;
use strata_ops::{DELTA_HEAD, DELTA_TAPS, Decay, Decays, DeltaRule, Gate, HeadOrder, Op, StateSpec, Update};

/// Whether a block has a DeltaNet in place of attention. An MTP block never has.
pub(crate) fn is_in(block: Block) -> Result<bool> {
    if super::mtp::is_in(block) {
        return Ok(false);
    }
    let interval = block.source.optional_size("full_attention_interval")?.unwrap_or(4);
    Ok(block.optional_flag("attention.recurrent_layers")?.unwrap_or(!(block.index + 1).is_multiple_of(interval)))
}

/// The order of a file's value heads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heads {
    /// As in the checkpoint. Qwen3-Next's files have this.
    Grouped,
    /// As the converter leaves those of later models.
    Tiled,
}

pub(crate) fn sublayer(b: &mut Builder, block: Block, io: Io, gate: Gate, stored: Heads) -> Result<()> {
    let grouped = stored == Heads::Grouped;
    let (source, spec) = (block.source, state(block.source)?);
    let (head, taps) = (source.expect("ssm.state_size", DELTA_HEAD)?, source.expect("ssm.conv_kernel", DELTA_TAPS)?);
    let (heads, inner) = (spec.value_heads, source.expect("ssm.inner_size", spec.value_heads * head)?);
    let channels = 2 * spec.key_heads * head + inner;
    let tiled = source.get("ssm.v_head_reordered", Metadata::optional_bool)?.unwrap_or(!grouped);
    let rule = format_args!("{}: only llama.cpp's order of heads is implemented", !grouped);
    source.require("ssm.v_head_reordered", tiled, tiled != grouped, rule)?;
    let inputs = || block.matrices("attn_qkv_gate", b.width, [("attn_qkv", channels), ("attn_gate", inner)]);
    let (order, [qkv, z, beta, alpha]) = if !grouped {
        let [qkv, z] = inputs()?;
        let [beta, alpha] = block.matrices("ssm_beta_alpha", b.width, [("ssm_beta", heads), ("ssm_alpha", heads)])?;
        (HeadOrder::Tiled, b.project(io.input, [qkv, z, beta, alpha]))
    } else if block.has("ssm_in") {
        let [all, rates] = b.linear(block, io.input, [("ssm_in", channels + inner), ("ssm_ba", 2 * heads)])?;
        (HeadOrder::Joined, [all, all, rates, rates])
    } else {
        let [qkv, z] = inputs()?;
        let [qkv, z, rates] = b.project(io.input, [qkv, z, block.matrix("ssm_ba", b.width, 2 * heads)?]);
        (HeadOrder::Grouped, [qkv, z, rates, rates])
    };
    let out = b.local(inner);
    let op = DeltaRule {
        qkv: vec![qkv],
        z,
        alpha,
        out,
        state: b.program.add_state(spec),
        conv: vec![block.tensor("ssm_conv1d", &[taps, channels])?],
        a: block.vector("ssm_a", heads)?,
        dt_bias: source.tensor(&source.either(block.name("ssm_dt.bias"), block.name("ssm_dt")), &[heads])?,
        decay: Decay::Softplus,
        update: Update::Delta { beta, eps: b.eps, norm: b.norm(block, "ssm_norm", head)? },
        gate,
        order,
    };
    b.push(Op::DeltaRule(Box::new(op)));
    b.output(block, "ssm_out", out, io.sink)
}

fn state(source: &Source) -> Result<StateSpec> {
    let (key_heads, value_heads) = (source.size("ssm.group_count")?, source.size("ssm.time_step_rank")?);
    let rule = format_args!("a divisor of the {value_heads} value heads");
    source.require("ssm.group_count", key_heads, value_heads.is_multiple_of(key_heads), rule)?;
    Ok(StateSpec { key_heads, value_heads, decays: Decays::ByHead })
}
