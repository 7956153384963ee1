//! `nemotron_h_moe`: each block is Mamba-2, attention with no positions, or experts with a squared ReLU.

use crate::Result;
use crate::block::Block;
use crate::builder::{Builder, Io};
use crate::parts::attention::{Attention, head_width};
use crate::parts::residual::{Residual, Scheme, Sublayer};
use crate::parts::{feed_forward, mtp, rope};
use crate::passes::Passes;
use crate::source::Source;
use std::ops::Range;
use strata_gguf::Tensor;
use strata_ops::{Activation, DELTA_HEAD, DELTA_TAPS, Decay, Decays, DeltaRule, Gate, HeadOrder, Op, Scoring};
use strata_ops::{StateSpec, Update};

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    source.without("moe_latent_size", "experts in a latent space")?;
    let residual = Residual::embed(b, Scheme::PLAIN, 1.0);
    residual.trunk(b, source, mtp::trunk_blocks(source)?, |b, block, residual| {
        let sublayer: Sublayer = match (block.count("feed_forward_length")?, block.count("attention.head_count_kv")?) {
            (0, 0) => mamba,
            (0, _) => attention,
            _ => network,
        };
        residual.single(b, block, sublayer)
    })?;
    let head = b.head(source, Some("output_norm"), residual.stream)?;
    Ok(b.finish(head))
}

fn attention(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    Attention::new(block, head_width(b, block, "")?, rope::NONE)?.sublayer(b, block, io)
}

fn network(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let router = feed_forward::biased_router(b, block, io.input, Scoring::Sigmoid)?;
    let (router, activation) = (feed_forward::as_the_keys_weigh(block, router)?, Activation::SquaredRelu);
    let shared = feed_forward::shared(b, block, block.size("expert_shared_feed_forward_length")?, activation)?;
    feed_forward::routed(b, block, io, router, activation, Some(shared))
}

/// Mamba-2 (Dao and Gu, 2024). Its C, B and x are the queries, the keys and the values.
fn mamba(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    let source = block.source;
    let (groups, heads) = (source.size("ssm.group_count")?, source.size("ssm.time_step_rank")?);
    let rule = format_args!("a divisor of half of the {heads} heads");
    source.require("ssm.group_count", groups, heads.is_multiple_of(2 * groups), rule)?;
    let (keys, taps) =
        (groups * source.expect("ssm.state_size", DELTA_HEAD)?, source.expect("ssm.conv_kernel", DELTA_TAPS)?);
    let inner = source.expect("ssm.inner_size", heads * DELTA_HEAD / 2)?;
    let (channels, parts) = (inner + 2 * keys, [inner + keys..inner + 2 * keys, inner..inner + keys, 0..inner]);

    let all = block.matrix("ssm_in", b.width, inner + channels + heads)?;
    let [q, k, v] = parts.clone().map(|part| inner + part.start..inner + part.end);
    let rows = [0..inner, q, k, v, inner + channels..inner + channels + heads];
    let [z, q, k, v, alpha] = b.project(io.input, rows.map(|rows| all.with_rows(rows)));
    let (conv, out) = (block.tensor("ssm_conv1d", &[taps, channels])?, b.local(inner));
    let conv_bias = block.vector("ssm_conv1d.bias", channels)?;
    let of_heads = |name| source.reshaped(&block.name(name), &[&[1, heads]], &[heads]);
    let op = DeltaRule {
        qkv: vec![q, k, v],
        z,
        alpha,
        out,
        state: b.program.add_state(StateSpec { key_heads: groups, value_heads: heads / 2, decays: Decays::ByHalf }),
        conv: cut(&conv, channels, &parts),
        a: of_heads("ssm_a")?,
        dt_bias: block.vector("ssm_dt.bias", heads)?,
        decay: Decay::Softplus,
        update: Update::Mamba { conv_bias: cut(&conv_bias, channels, &parts), skip: of_heads("ssm_d")? },
        gate: Gate::Silu,
        order: HeadOrder::Grouped,
    };
    b.push(Op::DeltaRule(Box::new(op)));
    let out = b.normalized(out, b.norm_with(Some(block.tensor("ssm_norm", &[inner / groups, groups])?)), groups);
    b.output(block, "ssm_out", out, io.sink)
}

/// A tensor for each of some runs of a small tensor's channels.
fn cut(tensor: &Tensor, channels: usize, parts: &[Range<usize>]) -> Vec<Tensor> {
    let values = tensor.to_f32();
    let each = values.len() / channels;
    let part = |part: &Range<usize>| {
        let mut own = Tensor::vector(format!("{}{part:?}", tensor.name), &values[each * part.start..each * part.end]);
        own.shape = vec![each, part.len()];
        own
    };
    parts.iter().map(part).collect()
}
