//! Lists of prompts, several answers, and the log-probabilities of given text.

use serde_json::{Value, json};

use crate::fixture::{CHAT, CONTEXT, Fixture, SHARED, hello, joined, with};

const COMPLETIONS: &str = "/v1/completions";

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// A request as lm-eval makes it.
fn scoring(prompt: Value) -> Value {
    json!({ "model": "any", "prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": true })
}

#[test]
fn an_echoed_token_has_the_log_probability_with_which_it_is_generated() {
    let tokens = SHARED.tokens("12345");
    let choice = SHARED.ask(COMPLETIONS, &scoring(json!(tokens)))["choices"][0].take();
    let scores = &choice["logprobs"];
    assert!(choice["text"].as_str().unwrap().starts_with("12345"));
    assert_eq!((&scores["token_logprobs"][0], &scores["top_logprobs"][0]), (&Value::Null, &Value::Null));
    assert_eq!(scores["text_offset"], json!([0, 1, 2, 3, 4, 5]));
    for at in 1..tokens.len() {
        let forced = json!({ "echo": false, "logit_bias": [[tokens[at], 1000]] });
        let generated = SHARED.ask(COMPLETIONS, &with(&scoring(json!(tokens[..at])), forced))["choices"][0].take();
        let expected = generated["logprobs"]["token_logprobs"][0].as_f64().unwrap();
        assert!((scores["token_logprobs"][at].as_f64().unwrap() - expected).abs() < 1e-3, "at {at}");
    }

    let read_only = with(&scoring(json!("12345")), json!({ "max_tokens": 0 }));
    for choice in [&SHARED.ask(COMPLETIONS, &read_only), &SHARED.stream(COMPLETIONS, &read_only)[0]] {
        assert_eq!(choice["choices"][0]["text"], "12345");
        assert_eq!(list(&choice["choices"][0]["logprobs"]["token_logprobs"]), &list(&scores["token_logprobs"])[..5]);
    }
}

#[test]
fn a_list_of_prompts_shares_its_prefix_and_scores_as_each_alone() {
    let server = Fixture::start(2, |_| {});
    let prompts = ["2", "34", "567"].map(|ending| server.tokens(&("1".repeat(270) + ending)));
    let batch = server.ask(COMPLETIONS, &scoring(json!(prompts)));
    assert_eq!(batch["usage"]["prompt_tokens"], 3 * 270 + 6);
    assert_eq!(batch["usage"]["prompt_tokens_details"]["cached_tokens"], 2 * 269);
    for (index, prompt) in prompts.iter().enumerate() {
        let alone = server.ask(COMPLETIONS, &with(&scoring(json!(prompt)), json!({ "cache_prompt": false })));
        assert_eq!(batch["choices"][index], with(&alone["choices"][0], json!({ "index": index })));
    }
}

#[test]
fn several_answers_read_their_prompt_once_and_stream_as_they_come_whole() {
    let server = Fixture::start(2, |_| {});
    let messages = json!([{ "role": "user", "content": "1".repeat(270) }]);
    let body =
        with(&hello(8), json!({ "messages": messages, "n": 3, "temperature": 2, "seed": 5, "ignore_eos": true }));
    let whole = server.ask(CHAT, &body);
    let tokens = whole["usage"]["prompt_tokens"].as_f64().unwrap();
    assert_eq!(server.metric("prompt_tokens_total"), 3.0 * tokens - 2.0 * 275.0);
    assert_eq!(whole["usage"]["completion_tokens"], 24);
    assert_ne!(whole["choices"][0]["message"], whole["choices"][1]["message"]);

    let events = server.stream(CHAT, &body);
    for index in 0..3 {
        let own: Vec<_> = events.iter().filter(|event| event["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/choices/0/delta/content"), whole["choices"][index]["message"]["content"]);
        assert_eq!(joined(&own, "/choices/0/finish_reason"), "length");
    }
    assert_eq!(events.iter().position(|event| event == "[DONE]"), Some(events.len() - 1));
}

#[test]
fn answers_are_numbered_by_prompt_and_one_bad_prompt_refuses_all() {
    let body = json!({ "prompt": ["a", "b"], "n": 2, "max_tokens": 0 });
    let echoed = SHARED.ask(COMPLETIONS, &with(&body, json!({ "echo": true })));
    assert_eq!(joined(list(&echoed["choices"]), "/text"), "aabb");
    assert_eq!(joined(list(&SHARED.ask("/completion", &body)), "/prompt"), "aabb");
    for (prompts, words) in [(json!(["a", ""]), "prompt[1]"), (json!([[1], vec![1; CONTEXT + 1]]), "context")] {
        let refusal = SHARED.post(COMPLETIONS, &json!({ "prompt": prompts, "stream": true })).json(400);
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn others_take_turns_with_a_long_list() {
    let server = Fixture::start(1, |_| {});
    let body = json!({ "prompt": vec!["a"; 4096], "max_tokens": 8, "ignore_eos": true, "stream": true });
    let _list = server.post(COMPLETIONS, &body);
    server.ask(CHAT, &hello(1));
    assert!(server.metric("generated_tokens_total") < 4096.0 * 8.0);
}

#[test]
fn lm_eval_can_use_the_servers_tokenizer() {
    assert!(SHARED.get("/tokenizer_info").json(200)["eos_token"].is_string());
    let tokens = SHARED.ask("/tokenize", &json!({ "prompt": "né", "add_special_tokens": false }));
    assert_eq!(SHARED.ask("/detokenize", &tokens)["prompt"], "né");
}
