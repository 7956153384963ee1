//! A byte-level BPE vocabulary of any size: 256 bytes, then ever longer words of small letters, then markers.

use crate::token_type::{CONTROL, NORMAL, USER_DEFINED};
use strata_gguf::Metadata;

const MARKERS: [(&str, i32); 7] = [
    ("<think>", USER_DEFINED),
    ("</think>", USER_DEFINED),
    ("<tool_call>", USER_DEFINED),
    ("</tool_call>", USER_DEFINED),
    ("<|endoftext|>", CONTROL),
    ("<|im_start|>", CONTROL),
    ("<|im_end|>", CONTROL),
];

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Printable ASCII comes first among the bytes.
const PRINTABLE_ASCII: usize = 94;

/// Whether a token is printable text by itself, and not a marker or a part of a character.
pub(super) fn is_plain_text(token: usize, vocabulary: usize) -> bool {
    token < PRINTABLE_ASCII || (256..vocabulary - MARKERS.len()).contains(&token)
}

pub(super) fn describe(vocabulary: usize, pre: &str, own: &[String], metadata: &mut Metadata) {
    // GPT-2's alphabet: printable bytes stand for themselves, and the other 68 take the code points from 256 up.
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='ÿ').chain(('\u{100}'..).take(68));
    let mut tokens: Vec<String> = alphabet.map(String::from).collect();
    let mut merges = Vec::new();
    let mut stems: std::collections::VecDeque<_> = ['Ġ'].into_iter().chain('a'..='z').map(String::from).collect();
    let words_end = vocabulary - own.len() - MARKERS.len();
    while let Some(stem) = stems.pop_front() {
        for letter in ('a'..='z').take(words_end - tokens.len()) {
            merges.push(format!("{stem} {letter}"));
            tokens.push(format!("{stem}{letter}"));
            stems.push_back(format!("{stem}{letter}"));
        }
    }
    let markers = own.iter().map(|text| (&**text, USER_DEFINED)).chain(MARKERS);
    let types: Vec<_> = std::iter::repeat_n(NORMAL, words_end).chain(markers.clone().map(|(_, ty)| ty)).collect();
    tokens.extend(markers.map(|(text, _)| text.into()));
    metadata
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", pre)
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.merges", merges)
        .set("tokenizer.ggml.bos_token_id", vocabulary as u32 - 3)
        .set("tokenizer.ggml.eos_token_id", vocabulary as u32 - 1)
        .set("tokenizer.ggml.add_bos_token", false)
        .set("tokenizer.chat_template", TEMPLATE);
}
