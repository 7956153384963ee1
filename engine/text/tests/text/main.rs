//! Tests of tokenizers, templates and parsers, on vocabularies that are small enough to read.

mod agents;
mod calls;
mod chat;
mod forms;
mod reply;
mod stream;
mod tokenizer;
mod written;

use strata_gguf::Metadata;
use strata_text::Tokenizer;

const MERGES: [&str; 7] = ["h e", "l l", "he ll", "hell o", "Ġ hello", "a a", "1 2"];
const CONTROL: [&str; 4] = ["<|im_start|>", "<|im_end|>", "<|tool_call|>", "<s>"];
const USER_DEFINED: [&str; 2] = ["<think>", "</think>"];

fn strings(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// A byte-level vocabulary whose first 256 ids are the bytes.
fn metadata() -> Metadata {
    let mut spare = '\u{100}'..;
    let printable = |byte: u8| byte.is_ascii_graphic() || (byte > 0xa0 && byte != 0xad);
    let mut tokens = strings((0..=255).map(|byte| if printable(byte) { byte.into() } else { spare.next().unwrap() }));
    tokens.extend(MERGES.map(|merge| merge.replace(' ', "")));
    let types = [vec![1; tokens.len()], vec![3; CONTROL.len()], vec![4; USER_DEFINED.len()], vec![5]].concat();
    tokens.extend(strings(CONTROL.iter().chain(&USER_DEFINED).chain(&["[PAD]"])));
    let mut metadata = Metadata::new();
    metadata
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", "qwen35")
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.merges", strings(MERGES))
        .set("tokenizer.ggml.bos_token_id", 266u32);
    metadata
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_gguf(&metadata()).unwrap()
}

/// The tokens' texts, with a bar between each two.
fn spelled(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    tokens.iter().map(|&token| tokenizer.decode(&[token])).collect::<Vec<_>>().join("¦")
}
