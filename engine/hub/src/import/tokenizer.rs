//! A checkpoint's vocabulary, special tokens, chat template and sampling defaults, as GGUF keys.

use super::json::{Json, optional_text, shown};
use crate::Result;
use crate::token_type::*;
use serde_json::Value;
use std::collections::HashMap;
use std::path::Path;
use strata_gguf::Metadata;

/// GGUF names a way to split text where `tokenizer.json` spells it out.
const SPLIT_PATTERNS: [(&str, &str); 3] = [
    (
        "qwen35",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen2",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "dbrx",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

/// The keys for a model whose embedding has `size` rows.
pub(super) fn read(folder: &Path, size: usize) -> Result<Metadata> {
    let json = Json::read(folder, "tokenizer.json")?;
    let settings = Json::read_optional(folder, "tokenizer_config.json")?;
    let generation = Json::read_optional(folder, "generation_config.json")?;
    let (tokens, types) = vocabulary(&json, &settings, size)?;
    let ids: HashMap<_, _> = tokens.iter().map(String::as_str).zip(0u32..).collect();
    let merges = merges(&json)?;

    let mut keys = Metadata::new();
    if json.root["model"]["byte_fallback"] == true {
        // SentencePiece joins the pair whose result scores highest, which is the order of the merges.
        let mut scores = vec![-1e9f32; size];
        for (rank, (left, right)) in merges.iter().enumerate().rev() {
            if let Some(&id) = ids.get(&*format!("{left}{right}")) {
                scores[id as usize] = -(rank as f32);
            }
        }
        keys.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.pre", "default");
        keys.set("tokenizer.ggml.scores", scores).set("tokenizer.ggml.add_space_prefix", adds_space(&json));
    } else {
        let merges: Vec<_> = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        keys.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", splitter(&json)?);
        keys.set("tokenizer.ggml.merges", merges);
    }
    special_tokens(&Json::read(folder, "config.json")?.text_config(), &settings, &generation, &ids, &mut keys);
    let starts_with_marker =
        steps(&json.root["post_processor"]).any(|step| step["single"][0]["SpecialToken"].is_object());
    keys.set("tokenizer.ggml.add_bos_token", starts_with_marker || settings.root["add_bos_token"] == true);
    keys.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types);
    chat_templates(folder, &settings, &mut keys)?;

    if let Some(top_k) = generation.root["top_k"].as_i64().and_then(|top_k| i32::try_from(top_k).ok()) {
        keys.set("general.sampling.top_k", top_k);
    }
    for (theirs, ours) in [("top_p", "top_p"), ("min_p", "min_p"), ("temperature", "temp")] {
        if let Some(value) = generation.root[theirs].as_f64() {
            keys.set(format!("general.sampling.{ours}"), value as f32);
        }
    }
    Ok(keys)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The steps of one stage of the tokenizer, which is a single step or a sequence.
fn steps(stage: &Value) -> impl Iterator<Item = &Value> {
    let sequence = ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array());
    sequence.map_or(std::slice::from_ref(stage), Vec::as_slice).iter().filter(|step| !step.is_null())
}

fn vocabulary(json: &Json, settings: &Json, size: usize) -> Result<(Vec<String>, Vec<i32>)> {
    let model = &json.root["model"];
    let Some(vocabulary) = model["vocab"].as_object().filter(|_| model["merges"].is_array()) else {
        return Err(
            json.error(format!("only BPE tokenizers can be imported, and this one is {}", shown(&model["type"])))
        );
    };
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let mut place = |id: Option<u64>, text: &str, ty| {
        let Some(token) = id.and_then(|id| tokens.get_mut(id as usize)) else {
            return Err(
                json.error(format!("token {} has no id below the model's `vocab_size` of {size}", shown(&text.into())))
            );
        };
        // An added token may take the place of an ordinary one.
        if matches!(ty, NORMAL | BYTE) && token.1 != UNUSED {
            let [first, second] = [token.0.as_str(), text].map(|text| shown(&text.into()));
            return Err(json.error(format!("the tokens {first} and {second} have the same id")));
        }
        *token = (text.into(), if model["unk_token"] == text && model["byte_fallback"] == true { UNKNOWN } else { ty });
        Ok(())
    };
    for (text, id) in vocabulary {
        let is_byte =
            model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        place(id.as_u64(), text, if is_byte { BYTE } else { NORMAL })?;
    }
    // Either file may hold markers that the other lacks.
    let configured = settings.root["added_tokens_decoder"].as_object().into_iter().flatten();
    let added = items(&json.root["added_tokens"]).iter().map(|token| (token["id"].as_u64(), token));
    for (id, token) in added.chain(configured.map(|(id, token)| (id.parse().ok(), token))) {
        let text = token["content"].as_str().ok_or_else(|| json.error("an added token has no `content`"))?;
        let is_control = token["special"] == true || text.starts_with("<|") && text.ends_with("|>");
        place(id, text, if is_control { CONTROL } else { USER_DEFINED })?;
    }
    Ok(tokens.into_iter().unzip())
}

/// Older files join each pair with a space.
fn merges(json: &Json) -> Result<Vec<(&str, &str)>> {
    let pairs = items(&json.root["model"]["merges"]).iter().map(|merge| {
        let pair = merge.as_str().map_or(merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '));
        pair.ok_or_else(|| json.error(format!("the merge {} is not a pair of tokens", shown(merge))))
    });
    pairs.collect()
}

fn adds_space(json: &Json) -> bool {
    steps(&json.root["normalizer"]).any(|step| step["type"] == "Prepend")
        || steps(&json.root["pre_tokenizer"]).any(|step| {
            step["type"] == "Metaspace" && step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
        })
}

fn splitter(json: &Json) -> Result<&'static str> {
    let is_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] != true && (step["use_regex"] != false) == splits
    };
    let name = match steps(&json.root["pre_tokenizer"]).collect::<Vec<_>>()[..] {
        [bytes] if is_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if digits["individual_digits"] == true && is_bytes(bytes, true) => Some("smollm"),
        [split, bytes] if is_bytes(bytes, false) => {
            SPLIT_PATTERNS.iter().find(|(_, pattern)| split["pattern"]["Regex"] == *pattern).map(|(name, _)| *name)
        }
        _ => None,
    };
    match (name, json.root["model"]["ignore_merges"] == true) {
        (Some("dbrx"), true) => Ok("llama-bpe"),
        (Some(name), false) => Ok(name),
        _ => Err(json.error("this `pre_tokenizer` is not one that can be imported; look for a GGUF of the model")),
    }
}

fn special_tokens(config: &Json, settings: &Json, generation: &Json, ids: &HashMap<&str, u32>, keys: &mut Metadata) {
    let valid = |id: &Value| id.as_u64().filter(|&id| id < ids.len() as u64).map(|id| id as u32);
    let find = |name: &str| {
        let (token, numbered) = (&settings.root[format!("{name}_token")], &config.root[format!("{name}_token_id")]);
        let named = token.as_str().or(token["content"].as_str()).and_then(|text| ids.get(text).copied());
        named.or_else(|| valid(numbered)).or_else(|| valid(&numbered[0]))
    };
    let named = [("bos", find("bos")), ("eos", find("eos")), ("unknown", find("unk")), ("padding", find("pad"))];
    // GGUF has two more keys for tokens that end generation.
    let other_ends = items(&generation.root["eos_token_id"]).iter().map(valid).filter(|id| *id != find("eos"));
    for (name, id) in named.into_iter().chain(["eot", "eom"].into_iter().zip(other_ends)) {
        if let Some(id) = id {
            keys.set(format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
}

fn chat_templates(folder: &Path, settings: &Json, keys: &mut Metadata) -> Result<()> {
    const KEY: &str = "tokenizer.chat_template";
    let (configured, side_file) = (&settings.root["chat_template"], Json::read_optional(folder, "chat_template.json")?);
    for template in items(configured) {
        match (template["name"].as_str(), template["template"].as_str()) {
            (Some("default"), Some(text)) => keys.set(KEY, text),
            (Some(name), Some(text)) => keys.set(format!("{KEY}.{}", name.escape_default()), text),
            _ => return Err(settings.error("each `chat_template` needs a `name` and a `template`")),
        };
    }
    let jinja = optional_text(&folder.join("chat_template.jinja"))?;
    if let Some(text) = jinja.as_deref().or(configured.as_str()).or(side_file.root["chat_template"].as_str()) {
        keys.set(KEY, text);
    }
    Ok(())
}
