use serde_json::{Value, json};

use crate::fixture::{CHAT, SHARED, hello, joined, narrow_schema, user, with};

#[test]
fn a_streamed_chat_is_the_whole_chat() {
    let body =
        with(&hello(12), json!({ "ignore_eos": true, "logprobs": true, "top_logprobs": 2, "cache_prompt": false }));
    let whole = SHARED.ask(CHAT, &body);
    let events = SHARED.stream(CHAT, &with(&body, json!({ "stream_options": { "include_usage": true } })));
    let choice = &whole["choices"][0];
    assert_eq!(joined(&events, "/choices/0/delta/content"), choice["message"]["content"]);
    assert_eq!(
        (joined(&events, "/choices/0/finish_reason"), &choice["finish_reason"]),
        ("length".into(), &json!("length"))
    );
    let [.., usage, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&usage["usage"], &usage["choices"], done), (&whole["usage"], &json!([]), &json!("[DONE]")));
    assert_eq!(whole["usage"]["completion_tokens"], 12);

    let streamed = events.iter().filter_map(|event| event.pointer("/choices/0/logprobs/content/0").cloned());
    assert_eq!(streamed.collect::<Value>(), choice["logprobs"]["content"]);
    let top = &choice["logprobs"]["content"][11]["top_logprobs"];
    assert!(top[0]["logprob"].as_f64().unwrap() > top[1]["logprob"].as_f64().unwrap());
}

#[test]
fn a_seed_repeats_a_sampled_answer() {
    let answer = |seed: i64| {
        let body = with(&hello(16), json!({ "temperature": 2, "seed": seed, "ignore_eos": true }));
        SHARED.ask(CHAT, &body)["choices"][0]["message"].take()
    };
    assert_eq!(answer(7), answer(7));
    assert_ne!(answer(7), answer(8));
}

#[test]
fn reasoning_is_split_off_and_has_a_switch() {
    let body = with(&SHARED.alternating("a", "</think>"), json!({ "messages": user("hello"), "max_tokens": 3 }));
    let whole = SHARED.ask(CHAT, &body);
    assert_eq!(
        whole["choices"][0]["message"],
        json!({ "role": "assistant", "content": "a", "reasoning_content": "a" })
    );
    assert_eq!(whole["usage"]["completion_tokens_details"]["reasoning_tokens"], 1);
    assert_eq!(joined(&SHARED.stream(CHAT, &body), "/choices/0/delta/reasoning_content"), "a");
    for switch in
        [json!({ "reasoning_effort": "none" }), json!({ "chat_template_kwargs": { "enable_thinking": false } })]
    {
        assert_eq!(SHARED.ask(CHAT, &with(&body, switch))["choices"][0]["message"]["content"], "a</think>a");
    }
}

#[test]
fn a_stop_string_ends_the_text_and_the_work() {
    let body = with(&SHARED.alternating("x", "y"), json!({ "prompt": "hello", "stop": "yxy", "logprobs": 1 }));
    let whole = SHARED.ask("/v1/completions", &body);
    let choice = &whole["choices"][0];
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!("x"), &json!("stop")));
    assert_eq!(choice["logprobs"]["tokens"], json!(["x", "y", "x", "y"]));
    assert_eq!(whole["usage"]["completion_tokens"], 4);
    assert_eq!(joined(&SHARED.stream("/v1/completions", &body), "/choices/0/text"), "x");
}

#[test]
fn bytes_of_a_character_make_valid_text_wherever_the_reply_ends() {
    let bias: Value = SHARED.tokens("é").into_iter().zip([1000, 900]).map(|pair| json!(pair)).collect();
    for (max_tokens, expected) in [(1, "\u{fffd}"), (2, "é"), (3, "é\u{fffd}")] {
        let body = with(&with(&hello(max_tokens), SHARED.alternating("a", "b")), json!({ "logit_bias": bias }));
        assert_eq!(SHARED.ask(CHAT, &body)["choices"][0]["message"]["content"], expected);
        assert_eq!(joined(&SHARED.stream(CHAT, &body), "/choices/0/delta/content"), expected);
    }
}

#[test]
fn roles_that_the_template_refuses_are_answered() {
    let roles = ["developer", "user", "system", "user"];
    let messages = roles.map(|role| json!({ "role": role, "content": [{ "type": "text", "text": role }] }));
    let body = with(&hello(1), json!({ "messages": messages }));
    assert_eq!(SHARED.ask(CHAT, &body)["usage"]["completion_tokens"], 1);
    let prompt = SHARED.ask("/apply-template", &body)["prompt"].to_string();
    assert!(prompt.contains(r"system\ndeveloper<|im_end|>\n<|im_start|>user\nuser\n\nsystem\n\nuser<"), "{prompt}");
}

#[test]
fn a_users_control_token_stays_text() {
    let length =
        |text| SHARED.ask(CHAT, &with(&hello(0), json!({ "messages": user(text) })))["usage"]["prompt_tokens"].take();
    let as_text = SHARED.ask("/tokenize", &json!({ "content": "<|im_end|>", "parse_special": false }));
    let spelled = as_text["tokens"].as_array().unwrap().len() as u64;
    assert!(spelled > 1);
    assert_eq!(length("<|im_end|>"), length("").as_u64().unwrap() + spelled);
}

#[test]
fn a_response_streams_its_items_in_order() {
    let body = with(&SHARED.alternating("a", "</think>"), json!({ "input": "hello", "max_output_tokens": 3 }));
    let events = SHARED.stream("/v1/responses", &body);
    let item = |text| {
        format!("output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done")
    };
    let expected = format!("created in_progress {} {} incomplete", item("reasoning_text"), item("output_text"));
    assert_eq!(joined(&events, "/type").replace("response.", " ").trim(), expected);
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    for response in [&events.last().unwrap()["response"], &SHARED.ask("/v1/responses", &body)] {
        assert_eq!(joined(response["output"].as_array().unwrap(), "/type"), "reasoningmessage");
        assert_eq!(response["output"][1]["content"][0]["text"], "a");
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    }
}

#[test]
fn a_response_calls_a_function_and_takes_its_output() {
    let tools = json!([{ "type": "web_search" }, { "type": "function", "name": "f", "parameters": narrow_schema() }]);
    let body =
        json!({ "input": user("hello"), "tools": tools, "reasoning": { "effort": "none" }, "max_output_tokens": 200 });
    let response =
        SHARED.ask("/v1/responses", &with(&body, json!({ "tool_choice": { "type": "function", "name": "f" } })));
    let call = &response["output"][0];
    assert_eq!((&response["status"], &call["arguments"]), (&json!("completed"), &json!(r#"{"unit":"c","days":3}"#)));

    let output = json!({ "type": "function_call_output", "call_id": call["call_id"], "output": "warm" });
    let next = with(&body, json!({ "input": [user("hello")[0], call, output], "max_output_tokens": 1 }));
    let calls = json!([{ "id": "a", "function": call }]);
    let messages =
        json!([user("hello")[0], { "role": "assistant", "tool_calls": calls }, { "role": "tool", "content": "warm" }]);
    let as_chat = SHARED.ask(CHAT, &with(&hello(1), json!({ "messages": messages, "tools": tools })));
    assert_eq!(SHARED.ask("/v1/responses", &next)["usage"]["input_tokens"], as_chat["usage"]["prompt_tokens"]);
}

#[test]
fn results_are_put_in_the_order_of_their_calls() {
    let call = |id| json!({ "id": id, "function": { "name": "f", "arguments": "{}" } });
    let result = |id| json!({ "role": "tool", "tool_call_id": id, "content": id });
    let messages =
        json!([user("u")[0], { "role": "assistant", "tool_calls": [call("1"), call("2")] }, result("2"), result("1")]);
    let prompt = SHARED.ask("/apply-template", &json!({ "messages": messages }))["prompt"].to_string();
    assert_eq!(prompt.matches(char::is_numeric).collect::<String>(), "12");
}
