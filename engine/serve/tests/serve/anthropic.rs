use serde_json::json;

use crate::fixture::{SHARED, joined, narrow_schema, user, with};

const MESSAGES: &str = "/v1/messages";

#[test]
fn thinking_is_off_until_it_is_asked_for() {
    let body = with(&SHARED.alternating("a", "</think>"), json!({ "messages": user("hello"), "max_tokens": 3 }));
    assert_eq!(SHARED.ask(MESSAGES, &body)["content"], json!([{ "type": "text", "text": "a</think>a" }]));

    let body = with(&body, json!({ "thinking": { "type": "enabled", "budget_tokens": 1024 } }));
    let whole = SHARED.ask(MESSAGES, &body);
    let blocks = json!([{ "type": "thinking", "thinking": "a", "signature": "" }, { "type": "text", "text": "a" }]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&blocks, &json!("max_tokens")));
    let block = "content_block_startcontent_block_deltacontent_block_stop";
    assert_eq!(
        joined(&SHARED.stream(MESSAGES, &body), "/type"),
        format!("message_start{block}{block}message_deltamessage_stop")
    );
}

#[test]
fn usage_agrees_with_count_tokens_and_a_stop_sequence_is_named() {
    let system = json!([{ "type": "text", "text": "be brief ".repeat(30) }]);
    let body = json!({ "system": system, "messages": user("hello"), "max_tokens": 9, "stop_sequences": ["y"] });
    let whole = SHARED.ask(MESSAGES, &with(&body, SHARED.alternating("x", "y")));
    assert_eq!((&whole["stop_reason"], &whole["stop_sequence"]), (&json!("stop_sequence"), &json!("y")));
    let read = ["input_tokens", "cache_read_input_tokens"].map(|key| whole["usage"][key].as_u64().unwrap());
    let count = |body| SHARED.ask("/v1/messages/count_tokens", body)["input_tokens"].take();
    assert_eq!(count(&body), read[0] + read[1]);

    let billed =
        with(&body, json!({ "system": [{ "type": "text", "text": "x-anthropic-billing-header: n=1" }, system[0]] }));
    assert_eq!(count(&billed), count(&body));
}

#[test]
fn a_tool_is_used_and_its_result_read() {
    let tools = json!([{ "name": "f", "input_schema": narrow_schema() }]);
    let choice = json!({ "type": "tool", "name": "f" });
    let body = json!({ "messages": user("hello"), "max_tokens": 200, "tools": tools, "tool_choice": choice });
    let whole = SHARED.ask(MESSAGES, &body);
    assert_eq!(
        (&whole["content"][0]["input"], &whole["stop_reason"]),
        (&json!({ "unit": "c", "days": 3 }), &json!("tool_use"))
    );
    assert_eq!(joined(&SHARED.stream(MESSAGES, &body), "/delta/partial_json"), r#"{"unit":"c","days":3}"#);

    let count = |text: &str| {
        let result = json!([{ "type": "tool_result", "tool_use_id": whole["content"][0]["id"], "content": text }]);
        let call = json!({ "role": "assistant", "content": whole["content"] });
        let turns = json!([user("hello")[0], call, { "role": "user", "content": result }]);
        SHARED.ask("/v1/messages/count_tokens", &with(&body, json!({ "messages": turns })))["input_tokens"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(count("12345"), count("") + 5);
}
