//! A server whose model recites a text, whatever it is asked.
//!
//! Each piece of the text is a token with a dimension of its own, and the head maps that to the next piece. The block
//! adds nothing. Any other token, such as one that a grammar forces, starts the text again.

use std::path::Path;

use serde_json::{Value, json};
use strata_gguf::{Metadata, TensorInfo, WeightType, Writer};
use strata_runtime::{Engine, Options};
use strata_serve::Args;

use crate::fixture::{CONTEXT, Fixture};

/// The bytes in a token. Markers are longer, so they arrive in parts.
pub const PIECE: usize = 4;
const HEAD: usize = 64;
const END: usize = 257;

pub fn reciting(text: &str) -> Fixture {
    reciting_with(text, |_| {})
}

pub fn reciting_with(text: &str, configure: impl FnOnce(&mut Args)) -> Fixture {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let model = folder.path().join("puppet.gguf");
    write_model(&model, text);
    let options = json!({ "model": model, "device": "cpu", "threads": 1, "max_context": CONTEXT });
    let engine = Engine::open(&serde_json::from_value::<Options>(options).unwrap()).unwrap();
    let mut server = Fixture::around(engine, |args| {
        args.chat_template_file = Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/serve/agent.jinja"));
        configure(args);
    });
    server.folder = Some(folder);
    server
}

/// A call in the template's form.
pub fn call(name: &str, arguments: &Value) -> String {
    let each = arguments.as_object().unwrap().iter().map(|(key, value)| {
        format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().map_or(value.to_string(), str::to_owned))
    });
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", each.collect::<String>())
}

/// How byte-level BPE writes bytes.
fn spelled(bytes: &[u8]) -> String {
    let is_plain = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
    let shifted = |byte: u8| char::from_u32(256 + (0..byte).filter(|it| !is_plain(it)).count() as u32).unwrap();
    bytes.iter().map(|&byte| if is_plain(&byte) { byte.into() } else { shifted(byte) }).collect()
}

fn write_model(path: &Path, text: &str) {
    let mut tokens: Vec<String> = (0..=255).map(|byte| spelled(&[byte])).collect();
    tokens.extend(["<|im_start|>", "<|im_end|>", "~~"].map(String::from));
    let first = tokens.len();
    // The last piece takes the remainder, as one of a single byte would also be found in prompts.
    let pieces = (text.len() / PIECE).max(1);
    let end = |piece: usize| if piece + 1 == pieces { text.len() } else { (piece + 1) * PIECE };
    tokens.extend((0..pieces).map(|piece| spelled(&text.as_bytes()[piece * PIECE..end(piece)])));
    let (count, width) = (tokens.len(), (pieces + 1).next_multiple_of(HEAD));
    let (mut embedding, mut head) = (vec![0.0; count * width], vec![0.0; count * width]);
    for token in 0..count {
        let place = (token + 1).saturating_sub(first);
        let next = if place == pieces { END } else { first + place };
        (embedding[token * width + place], head[next * width + place]) = (1.0, 10.0);
    }

    let mut metadata = Metadata::new();
    let types: Vec<i32> = tokens.iter().map(|token| if token.starts_with("<|im_") { 3 } else { 1 }).collect();
    metadata.set("general.architecture", "llama").set("llama.attention.layer_norm_rms_epsilon", 1e-6f32);
    metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "qwen2");
    metadata.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", vec!["~ ~".to_owned()]).set("tokenizer.ggml.add_bos_token", false);
    for (key, value) in [
        ("tokenizer.ggml.eos_token_id", END),
        ("llama.block_count", 1),
        ("llama.context_length", CONTEXT),
        ("llama.embedding_length", width),
        ("llama.feed_forward_length", HEAD),
        ("llama.attention.head_count", 1),
        ("llama.attention.head_count_kv", 1),
        ("llama.attention.key_length", HEAD),
        ("llama.attention.value_length", HEAD),
        ("llama.rope.dimension_count", HEAD),
    ] {
        metadata.set(key, value as u32);
    }

    let mut tensors = vec![("token_embd", vec![width, count], embedding), ("output", vec![width, count], head)];
    let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"];
    tensors.extend(norms.map(|name| (name, vec![width], vec![1.0f32; width])));
    let inward = ["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.ffn_gate", "blk.0.ffn_up"];
    tensors.extend(inward.map(|name| (name, vec![width, HEAD], vec![0.0; width * HEAD])));
    let outward = ["blk.0.attn_output", "blk.0.ffn_down"];
    tensors.extend(outward.map(|name| (name, vec![HEAD, width], vec![0.0; width * HEAD])));
    let table = tensors
        .iter()
        .map(|(name, shape, _)| TensorInfo::new(format!("{name}.weight"), shape.clone(), WeightType::F32));
    let mut writer = Writer::create(path, &metadata, &table.collect::<Vec<_>>()).unwrap();
    for (.., values) in &tensors {
        writer.write(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()).unwrap();
    }
    writer.finish().unwrap();
}
