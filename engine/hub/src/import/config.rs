//! A model's keys, from `config.json`.

use super::json::{Json, shown};
use crate::Result;
use std::path::Path;
use strata_gguf::{Metadata, Value};

const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_WIDTH: usize = 4096;

/// Keys without their architecture's prefix.
type Keys = Vec<(&'static str, Value)>;

pub(super) struct Config {
    architecture: &'static str,
    /// All but those that count blocks.
    keys: Keys,
    /// Blocks of the main pass.
    pub(super) blocks: usize,
    pub(super) head_width: usize,
    pub(super) has_experts: bool,
    pub(super) delta_net: Option<DeltaNet>,
    pub(super) vocabulary: usize,
    /// Whether the embedding serves as the head, if the checkpoint has no other.
    pub(super) tied: bool,
    /// What Llama 3 divides each RoPE frequency by.
    pub(super) rope_divisors: Option<Vec<f32>>,
}

/// The heads of Qwen3.5's DeltaNet.
#[derive(Clone, Copy)]
pub(super) struct DeltaNet {
    pub(super) key_heads: usize,
    pub(super) value_heads: usize,
    pub(super) width: usize,
}

fn whole(number: usize) -> Value {
    Value::U32(number.try_into().unwrap_or(u32::MAX))
}

impl Config {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let json = Json::read(folder, "config.json")?.text_config();
        let kind = json.root["model_type"].as_str().unwrap_or("unnamed").trim_end_matches("_text");
        if !matches!(kind, "llama" | "mistral" | "mixtral" | "granitemoe" | "qwen3_5" | "qwen3_5_moe") {
            let kind = kind.escape_debug().to_string();
            return Err(json.error(format!(
                "a model of type `{kind:.80}` cannot be imported (llama, mistral, mixtral, granitemoe, qwen3_5 and \
                 qwen3_5_moe can); look for a GGUF of it"
            )));
        }
        let context = json.count_up_to("max_position_embeddings", None, u32::MAX as usize)?;
        refuse_variants(&json, context)?;

        let (width, heads) = (json.count("hidden_size", None)?, json.count("num_attention_heads", None)?);
        let kv_heads = json.count("num_key_value_heads", Some(heads))?;
        let head_width = json.count("head_dim", Some(width / heads))?;
        if !heads.is_multiple_of(kv_heads)
            || !(1..=MAX_HEAD_WIDTH).contains(&head_width)
            || !head_width.is_multiple_of(2)
        {
            return Err(json.error(format!("{heads} heads of {head_width} over {kv_heads} KV heads are impossible")));
        }
        let blocks = json.count_up_to("num_hidden_layers", None, MAX_BLOCKS)?;
        // Transformers 5 gathers under one key what earlier versions kept apart.
        let rope = if json.get("rope_parameters").is_some() { "rope_parameters" } else { "rope_scaling" };
        if json.get("rope_scaling").is_some() && scaling(&json, "rope_scaling")? != scaling(&json, rope)? {
            return Err(json.error("`rope_scaling` and `rope_parameters` name different scalings; keep one of them"));
        }
        let default_base = if kind == "mixtral" { 1e6 } else { 1e4 };
        let rope_base = json.number(&format!("{rope}.rope_theta"), json.number("rope_theta", default_base)?)?;
        let epsilon = json.number("rms_norm_eps", if kind == "mixtral" { 1e-5 } else { 1e-6 })?;
        let mut keys = vec![
            ("context_length", whole(context)),
            ("embedding_length", whole(width)),
            ("attention.head_count", whole(heads)),
            ("attention.head_count_kv", whole(kv_heads)),
            ("attention.key_length", whole(head_width)),
            ("attention.value_length", whole(head_width)),
            ("attention.layer_norm_rms_epsilon", (epsilon as f32).into()),
            ("rope.dimension_count", whole(head_width)),
            ("rope.freq_base", (rope_base as f32).into()),
        ];
        keys.extend(feed_forward(&json, kind)?);
        let (architecture, delta_net) = match kind {
            "qwen3_5" | "qwen3_5_moe" => {
                let delta_net = hybrid(&json, rope, blocks, head_width, &mut keys)?;
                (if kind == "qwen3_5" { "qwen35" } else { "qwen35moe" }, Some(delta_net))
            }
            _ if rotary_share(&json, rope, 1.0)? != 1.0 => {
                return Err(
                    json.error(format!("a `partial_rotary_factor` cannot be imported in a model of type `{kind}`"))
                );
            }
            "granitemoe" => {
                for (key, theirs) in [
                    ("embedding_scale", "embedding_multiplier"),
                    ("attention.scale", "attention_multiplier"),
                    ("residual_scale", "residual_multiplier"),
                    ("logit_scale", "logits_scaling"),
                ] {
                    keys.push((key, (json.number(theirs, 1.0)? as f32).into()));
                }
                ("granitemoe", None)
            }
            _ => ("llama", None),
        };
        Ok(Self {
            architecture,
            has_experts: keys.iter().any(|(key, _)| *key == "expert_count"),
            keys,
            blocks,
            head_width,
            delta_net,
            vocabulary: json.count("vocab_size", None)?,
            tied: json.flag("tie_word_embeddings", true)?,
            rope_divisors: rope_divisors(&json, rope, rope_base, head_width)?,
        })
    }

    /// The keys that describe the architecture, of a model with or without an MTP block.
    pub(super) fn metadata(&self, title: &str, with_mtp: bool) -> Metadata {
        let mut metadata = Metadata::new();
        metadata.set("general.architecture", self.architecture).set("general.name", title);
        let blocks = ("block_count", whole(self.blocks + usize::from(with_mtp)));
        let mtp = with_mtp.then(|| ("nextn_predict_layers", whole(1)));
        for (key, value) in [blocks].into_iter().chain(self.keys.clone()).chain(mtp) {
            metadata.set(format!("{}.{key}", self.architecture), value);
        }
        metadata
    }
}

fn feed_forward(json: &Json, kind: &str) -> Result<Keys> {
    let size = |key, theirs| json.count(theirs, None).map(|size| (key, whole(size)));
    let experts = |theirs| -> Result<_> {
        let count = json.count(theirs, None)?;
        let used = json.count_up_to("num_experts_per_tok", None, count)?;
        Ok(vec![("expert_count", whole(count)), ("expert_used_count", whole(used))])
    };
    let dense = || size("feed_forward_length", "intermediate_size").map(|key| vec![key]);
    Ok(match kind {
        "qwen3_5_moe" => {
            let shared = size("expert_shared_feed_forward_length", "shared_expert_intermediate_size")?;
            let routed = size("expert_feed_forward_length", "moe_intermediate_size")?;
            [vec![routed], experts("num_experts")?, vec![shared]].concat()
        }
        "mixtral" | "granitemoe" => [dense()?, experts("num_local_experts")?].concat(),
        _ => dense()?,
    })
}

/// Refuses what would import without an error and then give other answers.
fn refuse_variants(json: &Json, context: usize) -> Result<()> {
    if json.get("quantization_config").or(json.get("quantization")).is_some() {
        return Err(json.error("this checkpoint is already quantized; use the original one, or a GGUF"));
    }
    if json.get("hidden_act").is_some_and(|name| name != "silu") {
        return Err(json.must_be("hidden_act", "\"silu\": no other can be imported"));
    }
    let slides = json.get("sliding_window").is_some_and(|window| window.as_u64() < Some(context as u64));
    if slides && json.flag("use_sliding_window", true)? {
        return Err(json.must_be("sliding_window", "the whole context: only full attention can be imported"));
    }
    Ok(())
}

/// The share of each head that turns.
fn rotary_share(json: &Json, rope: &str, default: f64) -> Result<f64> {
    let share =
        json.number(&format!("{rope}.partial_rotary_factor"), json.number("partial_rotary_factor", default)?)?;
    if share > 1.0 {
        Err(json.error(format!("`partial_rotary_factor` is {share}, but must be at most 1")))
    } else {
        Ok(share)
    }
}

#[derive(PartialEq)]
enum Scaling {
    None,
    Llama3,
}

/// The scaling of positions that the object under the key `rope` names.
fn scaling(json: &Json, rope: &str) -> Result<Scaling> {
    let Some(keys) = json.get(rope) else { return Ok(Scaling::None) };
    match json.get(&format!("{rope}.rope_type")).or(json.get(&format!("{rope}.type"))) {
        Some(kind) if kind == "llama3" => Ok(Scaling::Llama3),
        Some(kind) if kind == "default" => Ok(Scaling::None),
        Some(kind) => Err(json.error(format!("RoPE scaling {} cannot be imported; only \"llama3\" can", shown(kind)))),
        None if keys.is_object() && keys["factor"].is_null() => Ok(Scaling::None),
        None => Err(json.must_be(rope, "an object with a `rope_type`")),
    }
}

/// Adds Qwen3.5's own keys.
fn hybrid(json: &Json, rope: &str, blocks: usize, head_width: usize, keys: &mut Keys) -> Result<DeltaNet> {
    if json.get("layer_types").is_some_and(|types| !types.is_array()) {
        return Err(json.must_be("layer_types", "a list"));
    }
    let attends: Option<Vec<_>> =
        json.root["layer_types"].as_array().map(|types| types.iter().map(|ty| ty == "full_attention").collect());
    let attention_interval = match attends.as_ref().and_then(|attends| attends.iter().position(|&attends| attends)) {
        Some(first) => first + 1,
        None => json.count("full_attention_interval", Some(4))?,
    };
    if attends.is_some_and(|attends| !(1..=blocks).map(|n| n.is_multiple_of(attention_interval)).eq(attends)) {
        return Err(json.error("`layer_types` must list every block, with full attention at a fixed interval"));
    }
    let (key_heads, value_heads) =
        (json.count("linear_num_key_heads", None)?, json.count("linear_num_value_heads", None)?);
    let state_width = json.count("linear_key_head_dim", None)?;
    if json.count("linear_value_head_dim", None)? != state_width || !value_heads.is_multiple_of(key_heads) {
        return Err(json.error("DeltaNet's value heads must be as wide as its key heads, and a multiple of them"));
    }
    let share = rotary_share(json, rope, 0.25)?;
    let sections = json.get(&format!("{rope}.mrope_section")).cloned().map_or(Ok([11, 11, 10]), serde_json::from_value);
    let [time, row, column]: [u8; 3] =
        sections.map_err(|_| json.must_be(&format!("{rope}.mrope_section"), "three counts of pairs"))?;
    keys.extend([
        ("rope.dimension_count", whole((head_width as f64 * share) as usize)),
        ("rope.dimension_sections", [time, row, column, 0].map(i32::from).to_vec().into()),
        ("ssm.conv_kernel", whole(json.count("linear_conv_kernel_dim", Some(4))?)),
        ("ssm.state_size", whole(state_width)),
        ("ssm.group_count", whole(key_heads)),
        ("ssm.time_step_rank", whole(value_heads)),
        ("ssm.inner_size", whole(value_heads * state_width)),
        ("full_attention_interval", whole(attention_interval)),
    ]);
    Ok(DeltaNet { key_heads, value_heads, width: state_width })
}

/// Llama 3 slows the pairs that turn less than `low` times in its original context, leaves those that turn more than
/// `high` times, and blends between.
fn rope_divisors(json: &Json, rope: &str, base: f64, head_width: usize) -> Result<Option<Vec<f32>>> {
    if scaling(json, rope)? == Scaling::None {
        return Ok(None);
    }
    let number = |key, default| json.number(&format!("{rope}.{key}"), default);
    let (low, high) = (number("low_freq_factor", 1.0)?, number("high_freq_factor", 4.0)?);
    if low >= high {
        return Err(json.error(format!("`low_freq_factor` is {low}, but must be below `high_freq_factor`, {high}")));
    }
    let (factor, context) = (number("factor", 8.0)?, number("original_max_position_embeddings", 8192.0)?);
    let divisor = |pair| {
        let turns = context * base.powf(-2.0 * pair as f64 / head_width as f64) / std::f64::consts::TAU;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok(Some((0..head_width / 2).map(divisor).collect()))
}
