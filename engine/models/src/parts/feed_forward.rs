//! Feed-forward sublayers, dense and routed.

use crate::block::Block;
use crate::builder::{Builder, Io, Sink};
use crate::source::{FACTORS, Source};
use crate::{Error, Result};
use strata_gguf::{Metadata, WeightType};
use strata_ops::experts::ExpertTable;
use strata_ops::{
    Activation, Affine, Buffer, ExpertGroups, Experts, MAX_EXPERTS, Matrix, Op, Program, Router, Scoring, SharedExpert,
};

const MAX_USED: usize = 16;
const WEIGHTS_SCALE: &str = "expert_weights_scale";
const DENSE_WIDTH: &str = "feed_forward_length";

/// The sublayer of llama's and Qwen's relatives: dense, or routed by a softmax if the model has experts.
///
/// With `shared_gate` it always has a shared expert, which a sigmoid weighs.
pub(crate) fn usual(b: &mut Builder, block: Block, io: Io, shared_gate: bool) -> Result<()> {
    if block.source.optional_size("expert_count")?.is_none() {
        return dense(b, block, io, Activation::Silu);
    }
    let router = router(b, block, io.input, Scoring::Softmax { sharpness: 1.0 })?;
    let hidden = match block.optional_size("expert_shared_feed_forward_length")? {
        None if shared_gate => Some(block.size(DENSE_WIDTH)?),
        hidden => hidden,
    };
    let weight = shared_gate.then(|| block.matrix("ffn_gate_inp_shexp", b.width, 1)).transpose()?;
    let shared = hidden.map(|hidden| shared(b, block, hidden, Activation::Silu)).transpose()?;
    routed(b, block, io, router, Activation::Silu, shared.map(|shared| SharedExpert { weight, ..shared }))
}

/// GLM's sublayer: dense in the first blocks, and then routed by a sigmoid with a bias.
pub(crate) fn balanced(b: &mut Builder, block: Block, io: Io) -> Result<()> {
    if is_leading_dense(block)? {
        return dense(b, block, io, clamps(block)?[1]);
    }
    let router = biased_router(b, block, io.input, Scoring::Sigmoid)?;
    clamped(b, block, io, router)
}

/// The routed sublayer of DeepSeek's relatives, with clamped activations and a shared expert that has no gate.
pub(crate) fn clamped(b: &mut Builder, block: Block, io: Io, router: Router) -> Result<()> {
    let source = block.source;
    let [activation, of_shared] = clamps(block)?;
    let (same, rule) = (activation == of_shared, "the routed experts' limit: one limit for both is implemented");
    source.require("swiglu_clamp_shexp", format_args!("different in block {}", block.index), same, rule)?;
    let (hidden, count) = (expert_width(block)?, source.optional_size("expert_shared_count")?);
    let shared = count.map(|count| shared(b, block, count * hidden, activation)).transpose()?;
    routed(b, block, io, as_the_keys_weigh(block, router)?, activation, shared)
}

/// A router whose weights are renormalized only if the file says so.
pub(crate) fn as_the_keys_weigh(block: Block, router: Router) -> Result<Router> {
    let renormalized = block.source.get("expert_weights_norm", Metadata::optional_bool)?.unwrap_or(false);
    let scale = block.source.optional_number(WEIGHTS_SCALE, FACTORS)?.unwrap_or(1.0);
    Ok(Router { renormalized, scale, ..router })
}

/// The activation of a block's routed experts, and that of its shared expert or its dense network.
pub(crate) fn clamps(block: Block) -> Result<[Activation; 2]> {
    let routed = block.optional_number("swiglu_clamp_exp")?;
    let limits = [routed, block.optional_number("swiglu_clamp_shexp")?.or(routed)];
    Ok(limits.map(|limit| match limit {
        Some(limit) if limit > 0.0 => Activation::ClampedSilu { limit },
        _ => Activation::Silu,
    }))
}

/// Whether this is one of the first blocks, which have no experts.
pub(crate) fn is_leading_dense(block: Block) -> Result<bool> {
    Ok(block.index < block.source.optional_size("leading_dense_block_count")?.unwrap_or(0))
}

pub(crate) fn dense(b: &mut Builder, block: Block, io: Io, activation: Activation) -> Result<()> {
    let hidden = block.size(DENSE_WIDTH)?;
    let [gate, up] = b.linear(block, io.input, [("ffn_gate", hidden), ("ffn_up", hidden)])?;
    let out = b.local(hidden);
    b.push(Op::Activate { activation, scale: 1.0, gate, up: Some(up), out });
    b.output(block, "ffn_down", out, io.sink)
}

/// A router with the architecture's scoring, which the file must agree with. A softmax has no scale.
pub(crate) fn router(b: &mut Builder, block: Block, input: Buffer, scoring: Scoring) -> Result<Router> {
    let router = scaled_router(b, block, input, scoring)?;
    let sound = router.scale == 1.0 || !matches!(scoring, Scoring::Softmax { .. });
    block.source.require(WEIGHTS_SCALE, router.scale, sound, "1: this architecture has no other scale")?;
    Ok(router)
}

/// As [`router`], with the file's scale under any scoring.
pub(crate) fn scaled_router(b: &mut Builder, block: Block, input: Buffer, scoring: Scoring) -> Result<Router> {
    let (source, key) = (block.source, "expert_count");
    let experts = source.within(key, 1..=MAX_EXPERTS)?;
    let first = *b.experts.get_or_insert(experts);
    source.require(key, experts, experts == first, format_args!("{first}, as in the model"))?;
    let (used, most) = (block.size("expert_used_count")?, experts.min(MAX_USED));
    source.require("expert_used_count", used, used <= most, format_args!("at most {most}"))?;
    let groups = groups(source, experts, used, scoring)?;

    let (code, name) = match scoring {
        Scoring::Softmax { .. } => (1, "softmax"),
        Scoring::Sigmoid => (2, "sigmoid"),
        Scoring::RootSoftplus => (4, "root-of-softplus"),
    };
    let gating = source.optional_size("expert_gating_func")?.unwrap_or(code);
    let rule = format_args!("{code}: only {name} routing is implemented for this architecture");
    source.require("expert_gating_func", gating, gating == code, rule)?;
    let scale = source.optional_number(WEIGHTS_SCALE, FACTORS)?.unwrap_or(1.0);
    // Gemma's `.scale` beside it is the weight of a norm.
    let name = block.weight("ffn_gate_inp");
    let matrix = Matrix::from(source.weights(&name, &[b.width, experts])?);
    let matrix = Matrix { affine: Affine { scale: None, bias: source.beside(&name, "bias", &[experts])? }, ..matrix };
    Ok(Router { input, matrix, scoring, used, bias: None, chosen: None, groups, renormalized: true, scale })
}

fn groups(source: &Source, experts: usize, used: usize, scoring: Scoring) -> Result<Option<ExpertGroups>> {
    let key = "expert_group_count";
    let Some(count) = source.optional_size(key)?.filter(|&count| count > 1) else { return Ok(None) };
    let has_scores = !matches!(scoring, Scoring::Softmax { .. });
    source.require(key, count, has_scores, "1: groups are not implemented under a softmax")?;
    let (most, size) = (ExpertGroups::MOST, experts / count);
    let sound = count <= most && size >= 2 && experts.is_multiple_of(count);
    source.require(
        key,
        count,
        sound,
        format_args!("at most {most}, and cut the {experts} experts into equal groups of two or more"),
    )?;
    Ok(Some(ExpertGroups {
        count,
        used: source.within("expert_group_used_count", used.div_ceil(size.max(1))..=count)?,
    }))
}

/// As [`router`], with the bias that balances the experts' load.
pub(crate) fn biased_router(b: &mut Builder, block: Block, input: Buffer, scoring: Scoring) -> Result<Router> {
    let router = router(b, block, input, scoring)?;
    Ok(Router { bias: Some(block.vector("exp_probs_b.bias", router.matrix.rows.len())?), ..router })
}

/// As [`router`], with each token's experts from a table.
pub(crate) fn hashed_router(b: &mut Builder, block: Block, input: Buffer, scoring: Scoring) -> Result<Router> {
    let router = router(b, block, input, scoring)?;
    let table = block.source.ids(&block.weight("ffn_gate_tid2eid"), &[router.used, b.embedding.rows()])?;
    let out = b.stream("chosen", router.used);
    b.push(Op::Embed { table, scale: 1.0, replaceable: false, out });
    Ok(Router { chosen: Some(out), ..router })
}

/// Refuses a table of a [`hashed_router`] that gives some token an expert twice, or one that does not exist.
pub(crate) fn check_chosen_experts(program: &Program) -> Result<()> {
    let experts = ExpertTable::new(program).per_layer;
    let tables = program.ops().filter_map(|op| if let Op::Embed { table, .. } = op { Some(table) } else { None });
    for table in tables.filter(|table| table.ty == WeightType::I32) {
        for (token, ids) in table.to_f32().chunks(table.columns()).enumerate() {
            let sound = |(place, id)| (0.0..experts as f32).contains(id) && !ids[..place].contains(id);
            if !ids.iter().enumerate().all(sound) {
                let (path, name) = (table.location().0.display(), &table.name);
                let ids: Vec<_> = ids.iter().map(|&id| id as i64).collect();
                return Err(Error::File(format!(
                    "{path}: tensor `{name}` gives token {token} the experts {ids:?}, but they must differ and be below \
                     {experts}"
                )));
            }
        }
    }
    Ok(())
}

pub(crate) fn routed(
    b: &mut Builder,
    block: Block,
    io: Io,
    router: Router,
    activation: Activation,
    shared: Option<SharedExpert>,
) -> Result<()> {
    if let Some(op) = experts(b, block, io, router, activation, shared)? {
        b.push(Op::Experts(Box::new(op)));
    }
    Ok(())
}

/// The operation of [`routed`], unless its result goes nowhere.
pub(crate) fn experts(
    b: &Builder,
    block: Block,
    io: Io,
    router: Router,
    activation: Activation,
    shared: Option<SharedExpert>,
) -> Result<Option<Experts>> {
    let (experts, hidden) = (router.matrix.rows.len(), expert_width(block)?);
    let parts = [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)];
    let (gate, up) = match is_gated(activation) {
        true => block.cut("ffn_gate_up_exps", &[b.width, experts], parts).map(|[gate, up]| (gate, Some(up)))?,
        false => (block.stack("ffn_up_exps", &[b.width, hidden, experts])?, None),
    };
    let down = block.stack("ffn_down_exps", &[hidden, b.width, experts])?;
    let (stream, overwrite, scale) = match io.sink {
        Sink::Add(stream, scale) => (stream, false, scale),
        Sink::Set(stream) => (stream, true, 1.0),
        Sink::Nowhere => return Ok(None),
    };
    Ok(Some(Experts { input: io.input, stream, overwrite, scale, router, activation, gate, up, down, shared }))
}

/// A network with a squared ReLU has one matrix on the way in, which files call `up`.
fn is_gated(activation: Activation) -> bool {
    activation != Activation::SquaredRelu
}

fn expert_width(block: Block) -> Result<usize> {
    block.optional_size("expert_feed_forward_length")?.map_or_else(|| block.size(DENSE_WIDTH), Ok)
}

pub(crate) fn shared(b: &Builder, block: Block, hidden: usize, activation: Activation) -> Result<SharedExpert> {
    let inward = |name| block.matrix(name, b.width, hidden);
    let (gate, up) = match is_gated(activation) {
        true => (inward("ffn_gate_shexp")?, Some(inward("ffn_up_shexp")?)),
        false => (inward("ffn_up_shexp")?, None),
    };
    Ok(SharedExpert { gate, up, down: block.matrix("ffn_down_shexp", hidden, b.width)?, weight: None })
}
