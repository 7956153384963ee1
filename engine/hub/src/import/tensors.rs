//! Where each GGUF tensor lies in a checkpoint, and how it changes on the way.

use super::checkpoint::{Checkpoint, Values};
use super::config::{Config, DeltaNet};
use crate::Result;
use crate::part::{Part, Role, stem};

/// Gives each row of `part`.
pub(super) fn reader<'a>(
    checkpoint: &'a Checkpoint,
    config: &Config,
    part: &Part,
) -> Result<impl Fn(usize, &mut [f32]) + Sync + use<'a>> {
    let rows = locate(checkpoint, config, part)?;
    let (row_order, column_order) = orders(config, part);
    let change: Option<fn(f32) -> f32> = match part.role {
        // In f64, so that the last bit of the library's exp is rounded away.
        Role::Decay => Some(|log| -f64::from(log).exp() as f32),
        // Qwen3.5 stores all norms but DeltaNet's as their distance from 1.
        Role::Norm | Role::ScoreNorm | Role::OutputNorm
            if config.delta_net.is_some() && stem(&part.name) != "ssm_norm" =>
        {
            Some(|weight| weight + 1.0)
        }
        _ => None,
    };
    Ok(move |row, values: &mut [f32]| {
        rows.read(row_order.map_or(row, |order| order.source(row)), values);
        if let Some(order) = column_order {
            let stored = values.to_vec();
            values.iter_mut().enumerate().for_each(|(column, value)| *value = stored[order.source(column)]);
        }
        if let Some(change) = change {
            values.iter_mut().for_each(|value| *value = change(*value));
        }
    })
}

/// How a checkpoint stores the rows of one GGUF tensor. `each` counts the rows of one expert.
enum Rows<'a> {
    Whole(Values<'a>),
    /// Each expert's gate rows, then its up rows.
    Half {
        values: Values<'a>,
        each: usize,
        half: usize,
    },
    PerExpert {
        experts: Vec<Values<'a>>,
        each: usize,
    },
}

impl Rows<'_> {
    fn read(&self, row: usize, out: &mut [f32]) {
        match self {
            Self::Whole(values) => values.read_row(row, out),
            Self::Half { values, each, half } => values.read_row((row / each * 2 + half) * each + row % each, out),
            Self::PerExpert { experts, each } => experts[row / each].read_row(row % each, out),
        }
    }
}

fn locate<'a>(checkpoint: &'a Checkpoint, config: &Config, part: &Part) -> Result<Rows<'a>> {
    let prefix = match part.block {
        Some(_) if stem(&part.name).starts_with("nextn.") => "mtp.".into(),
        Some(block) if block == config.blocks => "mtp.layers.0.".into(),
        Some(block) => format!("model.layers.{block}."),
        None => String::new(),
    };
    let find = |names: &[&str]| names.iter().map(|name| format!("{prefix}{name}")).find(|name| checkpoint.has(name));
    let is_experts = NAMES[position(part)].1.is_empty();
    let (columns, size) = (part.shape[0], |axis: usize| part.shape.get(axis).copied().unwrap_or(1));
    let (each, count) = (size(1), size(2));
    if !is_experts {
        let names = NAMES[position(part)].1;
        let name = find(names).unwrap_or_else(|| format!("{prefix}{}", names[0]));
        return Ok(Rows::Whole(checkpoint.take(&name, &part.shape)?));
    }

    let (half, own_name, mixtral_name) = match stem(&part.name) {
        "ffn_gate_exps" => (Some(0), "gate_proj", "w1"),
        "ffn_up_exps" => (Some(1), "up_proj", "w3"),
        _ => (None, "down_proj", "w2"),
    };
    if let Some(half) = half {
        if let Some(name) = find(&FUSED_GATE_UP) {
            return Ok(Rows::Half { values: checkpoint.take(&name, &[columns, 2 * each, count])?, each, half });
        }
    } else if let Some(name) = find(&STACKED_DOWN) {
        return Ok(Rows::Whole(checkpoint.take(&name, &part.shape)?));
    }
    let expert = |expert| {
        let mixtral = find(&[&format!("block_sparse_moe.experts.{expert}.{mixtral_name}.weight")]);
        let name = mixtral.unwrap_or_else(|| format!("{prefix}mlp.experts.{expert}.{own_name}.weight"));
        checkpoint.take(&name, &[columns, each])
    };
    Ok(Rows::PerExpert { experts: (0..count).map(expert).collect::<Result<_>>()?, each })
}

const FUSED_GATE_UP: [&str; 3] =
    ["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"];
const STACKED_DOWN: [&str; 3] =
    ["mlp.experts.down_proj", "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"];

/// The names that each tensor may have in a checkpoint, after its block's prefix. The experts' are found apart.
const NAMES: [(&str, &[&str]); 37] = [
    ("token_embd", &["model.embed_tokens.weight"]),
    ("output_norm", &["model.norm.weight"]),
    ("output", &["lm_head.weight"]),
    ("attn_norm", &["input_layernorm.weight"]),
    ("attn_q", &["self_attn.q_proj.weight"]),
    ("attn_k", &["self_attn.k_proj.weight"]),
    ("attn_v", &["self_attn.v_proj.weight"]),
    ("attn_output", &["self_attn.o_proj.weight"]),
    ("attn_q_norm", &["self_attn.q_norm.weight"]),
    ("attn_k_norm", &["self_attn.k_norm.weight"]),
    ("attn_qkv", &["linear_attn.in_proj_qkv.weight"]),
    ("attn_gate", &["linear_attn.in_proj_z.weight"]),
    ("ssm_conv1d", &["linear_attn.conv1d.weight"]),
    ("ssm_dt.bias", &["linear_attn.dt_bias"]),
    ("ssm_a", &["linear_attn.A_log"]),
    ("ssm_alpha", &["linear_attn.in_proj_a.weight"]),
    ("ssm_beta", &["linear_attn.in_proj_b.weight"]),
    ("ssm_norm", &["linear_attn.norm.weight"]),
    ("ssm_out", &["linear_attn.out_proj.weight"]),
    ("ffn_norm", &["post_attention_layernorm.weight"]),
    ("post_attention_norm", &["post_attention_layernorm.weight"]),
    ("ffn_gate", &["mlp.gate_proj.weight"]),
    ("ffn_up", &["mlp.up_proj.weight"]),
    ("ffn_down", &["mlp.down_proj.weight"]),
    (
        "ffn_gate_inp",
        &[
            "mlp.gate.weight",
            "block_sparse_moe.gate.weight",
            "block_sparse_moe.router.layer.weight",
            "block_sparse_moe.router.weight",
        ],
    ),
    ("ffn_gate_exps", &[]),
    ("ffn_up_exps", &[]),
    ("ffn_down_exps", &[]),
    ("ffn_gate_inp_shexp", &["mlp.shared_expert_gate.weight"]),
    ("ffn_gate_shexp", &["mlp.shared_expert.gate_proj.weight"]),
    ("ffn_up_shexp", &["mlp.shared_expert.up_proj.weight"]),
    ("ffn_down_shexp", &["mlp.shared_expert.down_proj.weight"]),
    ("nextn.eh_proj", &["fc.weight"]),
    ("nextn.enorm", &["pre_fc_norm_embedding.weight"]),
    ("nextn.hnorm", &["pre_fc_norm_hidden.weight"]),
    ("nextn.shared_head_norm", &["norm.weight"]),
    ("rope_freqs", &[]),
];

fn position(part: &Part) -> usize {
    let found = NAMES.iter().position(|(name, _)| *name == stem(&part.name));
    found.unwrap_or_else(|| unreachable!("`{}` has no name in a checkpoint", part.name))
}

/// Where a tensor comes in the file: by blocks and then as in [`NAMES`], with what no checkpoint holds at the end.
pub(super) fn place(part: &Part) -> impl Ord + use<> {
    (part.role == Role::RopeDivisors, part.block, position(part))
}

/// A permutation of rows or columns.
#[derive(Clone, Copy)]
enum Order {
    /// RoPE turns a head's two halves against each other in a checkpoint, and adjacent pairs in a GGUF.
    RopePairs { head_width: usize },
    /// From `start` on come DeltaNet's value heads, `span` indices each. A checkpoint groups them by key head; a GGUF
    /// cycles through the key heads.
    ValueHeads { heads: DeltaNet, start: usize, span: usize },
}

impl Order {
    /// Where the checkpoint has what the GGUF has at `index`.
    fn source(self, index: usize) -> usize {
        match self {
            Self::RopePairs { head_width } => {
                let within = index % head_width;
                index - within + within / 2 + within % 2 * (head_width / 2)
            }
            Self::ValueHeads { start, .. } if index < start => index,
            Self::ValueHeads { heads: DeltaNet { key_heads, value_heads, .. }, start, span } => {
                let (head, within) = ((index - start) / span, (index - start) % span);
                start + (head % key_heads * (value_heads / key_heads) + head / key_heads) * span + within
            }
        }
    }
}

/// The orders of a tensor's rows and of its columns.
fn orders(config: &Config, part: &Part) -> (Option<Order>, Option<Order>) {
    let Some(delta_net) = config.delta_net else {
        return ((part.role == Role::Score).then_some(Order::RopePairs { head_width: config.head_width }), None);
    };
    let (heads, width) = (|start, span| Some(Order::ValueHeads { heads: delta_net, start, span }), delta_net.width);
    match stem(&part.name) {
        "attn_qkv" | "ssm_conv1d" => (heads(2 * delta_net.key_heads * width, width), None),
        "attn_gate" => (heads(0, width), None),
        "ssm_alpha" | "ssm_beta" => (heads(0, 1), None),
        "ssm_a" | "ssm_dt.bias" => (None, heads(0, 1)),
        "ssm_out" => (None, heads(0, width)),
        _ => (None, None),
    }
}
