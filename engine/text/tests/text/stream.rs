use std::sync::Arc;

use proptest::prelude::*;
use strata_text::{StopMatcher, TextStream, Utf8Decoder};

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

const AWKWARD_BYTES: &[u8] = &[97, 0x80, 0x9f, 0xa9, 0xc3, 0xe2, 0xed, 0xf0, 0xff];

proptest! {
    #[test]
    fn decoding_in_pieces_is_decoding_the_whole(
        pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(AWKWARD_BYTES), 0..4), 0..12),
    ) {
        let mut decoder = Utf8Decoder::default();
        let text = pieces.iter().map(|piece| decoder.push(piece)).collect::<String>() + &decoder.finish();
        prop_assert_eq!(text, String::from_utf8_lossy(&pieces.concat()).into_owned());
    }

    #[test]
    fn text_ends_at_the_first_stop_to_be_completed(
        pieces in prop::collection::vec("[abé]{0,4}", 0..8),
        stops in prop::collection::vec("[abé]{1,4}", 0..3),
    ) {
        let whole = pieces.concat();
        let cut = |end| stops.iter().filter_map(|stop| whole.get(..end)?.strip_suffix(stop.as_str())).min();
        let expected = (0..=whole.len()).find_map(cut);
        let mut matcher = StopMatcher::new(&stops);
        let text = pieces.iter().map(|piece| matcher.push(piece)).collect::<String>() + &matcher.finish();
        prop_assert_eq!(matcher.stopped().is_some(), expected.is_some());
        prop_assert_eq!(text, expected.unwrap_or(&whole));
    }
}
