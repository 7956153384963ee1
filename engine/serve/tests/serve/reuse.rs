//! The model is recurrent, so it can go back only to a checkpoint.

use serde_json::{Value, json};

use crate::fixture::{CHAT, Fixture, with};

/// A message of about this many tokens.
fn message(role: &str, digit: char, tokens: usize) -> Value {
    json!({ "role": role, "content": digit.to_string().repeat(tokens) })
}

fn ask(server: &Fixture, messages: &[Value], more: Value) -> (u64, Value) {
    let body =
        with(&server.alternating("a", "</think>"), json!({ "messages": messages, "max_tokens": 3, "logprobs": true }));
    let mut answer = server.ask(CHAT, &with(&body, more));
    (answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(), answer["choices"].take())
}

#[test]
fn a_second_turn_without_its_reasoning_reads_only_what_is_new() {
    let server = Fixture::start(1, |_| {});
    let mut messages = vec![message("user", '1', 330)];
    let (cached, first) = ask(&server, &messages, json!({}));
    assert_eq!(cached, 0);
    messages.extend([first[0]["message"].clone(), message("user", '2', 20)]);
    let (cached, reused) = ask(&server, &messages, json!({}));
    assert_eq!(cached, 335);
    assert_eq!(ask(&server, &messages, json!({ "cache_prompt": false })), (0, reused));
}

#[test]
fn one_prompt_with_changing_endings_is_read_once_though_others_come_between() {
    let server = Fixture::start(1, |_| {});
    let cached = ['2', '3', '4'].map(|digit| {
        ask(&server, &[message("user", digit, 70)], json!({}));
        ask(&server, &[message("system", '1', 270), message("user", digit, 100)], json!({})).0
    });
    assert_eq!(cached, [0, 276, 276]);
}

#[test]
fn an_edit_far_from_the_end_keeps_what_precedes_it() {
    let server = Fixture::start(1, |_| {});
    let mut messages = vec![message("system", '1', 530), message("user", '2', 2000), message("user", '3', 2000)];
    ask(&server, &messages, json!({}));
    messages.splice(1.., [message("user", '4', 10)]);
    assert_eq!(ask(&server, &messages, json!({})).0, 536);
}
