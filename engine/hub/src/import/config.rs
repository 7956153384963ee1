//! A model's geometry, from `config.json`.

use super::json::{Json, shown};
use crate::Result;
use crate::shape::{Experts, Family, Hybrid, Scales, Shape};
use std::path::Path;

const MAX_BLOCKS: usize = 1024;

pub(super) struct Config {
    /// The checkpoint's tensors have the last word on the draft block and on a tied head.
    pub(super) shape: Shape,
    /// What Llama 3 divides each RoPE frequency by.
    pub(super) rope_divisors: Option<Vec<f32>>,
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
        if !heads.is_multiple_of(kv_heads) || head_width == 0 || !head_width.is_multiple_of(2) {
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
        let family = match kind {
            "granitemoe" => Family::Granite(Scales {
                embedding: json.number("embedding_multiplier", 1.0)? as f32,
                attention: json.number("attention_multiplier", 1.0)? as f32,
                residual: json.number("residual_multiplier", 1.0)? as f32,
                logit: json.number("logits_scaling", 1.0)? as f32,
            }),
            "qwen3_5" | "qwen3_5_moe" => Family::Qwen35(hybrid(&json, rope, blocks, head_width)?),
            _ => Family::Llama,
        };
        if !matches!(family, Family::Qwen35(_)) && rotary_share(&json, rope, 1.0)? != 1.0 {
            return Err(json.error(format!("a `partial_rotary_factor` cannot be imported in a model of type `{kind}`")));
        }
        let experts = |count_key, shared_width| -> Result<_> {
            let count = json.count(count_key, None)?;
            Ok(Some(Experts { count, used: json.count_up_to("num_experts_per_tok", None, count)?, shared_width }))
        };
        let (ffn_key, experts) = match kind {
            "qwen3_5_moe" => {
                let shared_width = json.count("shared_expert_intermediate_size", None)?;
                ("moe_intermediate_size", experts("num_experts", Some(shared_width))?)
            }
            "mixtral" | "granitemoe" => ("intermediate_size", experts("num_local_experts", None)?),
            _ => ("intermediate_size", None),
        };
        let shape = Shape {
            family,
            blocks,
            draft_block: false,
            width,
            heads,
            kv_heads,
            head_width,
            rope_base: rope_base as f32,
            epsilon: json.number("rms_norm_eps", if kind == "mixtral" { 1e-5 } else { 1e-6 })? as f32,
            ffn_width: json.count(ffn_key, None)?,
            experts,
            vocabulary: json.count("vocab_size", None)?,
            context,
            tied: json.flag("tie_word_embeddings", true)?,
        };
        Ok(Self { shape, rope_divisors: rope_divisors(&json, rope, rope_base, head_width)? })
    }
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

fn hybrid(json: &Json, rope: &str, blocks: usize, head_width: usize) -> Result<Hybrid> {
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
    Ok(Hybrid {
        attention_interval,
        key_heads,
        value_heads,
        state_width,
        conv_taps: json.count("linear_conv_kernel_dim", Some(4))?,
        rope_width: (head_width as f64 * share) as usize,
        rope_sections: [time, row, column, 0].map(i32::from),
    })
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
