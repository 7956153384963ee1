use std::sync::Arc;

use strata_text::TextStream;

use crate::{strings, tokenizer};

fn streamed(tokens: &[u32], stops: &[&str]) -> Vec<String> {
    let tokenizer = Arc::new(tokenizer());
    let mut stream = TextStream::new(&tokenizer, &strings(stops));
    let mut pieces: Vec<String> = tokens.iter().map(|&token| stream.push(token)).collect();
    pieces.push(stream.finish());
    pieces
}

#[test]
fn characters_split_over_tokens_come_out_whole() {
    assert_eq!(streamed(&[0xc3, 0xa9], &[]), ["", "é", ""]);
    assert_eq!(streamed(&[0xc3, 97], &[]), ["", "\u{fffd}a", ""]);
    assert_eq!(streamed(&[97, 0xe2, 0x82], &[]), ["a", "", "", "\u{fffd}"]);
    assert_eq!(streamed(&[0xc3, 97, 0xa9], &["a"]), ["", "\u{fffd}", "", ""]);
    assert_eq!(streamed(&[97, 0xc3, 0xa9, 98], &["é"]), ["a", "", "", "", ""]);
}

#[test]
fn the_start_of_a_stop_string_is_held_until_it_is_settled() {
    assert_eq!(streamed(&[97, 99, 97], &["ab", ""]), ["", "ac", "", "a"]);
}

#[test]
fn control_tokens_are_hidden_unless_they_are_asked_for() {
    let tokenizer = Arc::new(tokenizer());
    let tokens = tokenizer.encode("a<s>b<|tool_call|>");
    assert_eq!(streamed(&tokens, &[]).concat(), "ab");
    assert_eq!(streamed(&tokens, &["<s>"]).concat(), "a");
    let mut stream = TextStream::new(&tokenizer, &[]).keeping(vec!["<|tool_call|>"]);
    assert_eq!(tokens.iter().map(|&token| stream.push(token)).collect::<String>(), "ab<|tool_call|>");
}
