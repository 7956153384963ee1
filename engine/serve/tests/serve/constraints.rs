use serde_json::{Value, json};

use crate::fixture::{CHAT, Fixture, SHARED, hello, joined, narrow_schema, with};

fn with_schema(body: &Value, schema: Value) -> Value {
    with(
        body,
        json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "s", "schema": schema } } }),
    )
}

fn forced(schema: Value) -> Value {
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": schema } }]);
    with(&hello(400), json!({ "tools": tools, "tool_choice": "required", "parallel_tool_calls": false }))
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

/// The arguments of the one call, which streams the same.
fn arguments(server: &Fixture, body: &Value) -> Value {
    let choice = &server.ask(CHAT, body)["choices"][0];
    let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else { panic!("{choice}") };
    assert_eq!((&choice["finish_reason"], &call["function"]["name"]), (&json!("tool_calls"), &json!("f")));
    let streamed = joined(&server.stream(CHAT, body), "/choices/0/delta/tool_calls/0/function/arguments");
    assert_eq!(streamed, call["function"]["arguments"]);
    parsed(&call["function"]["arguments"])
}

#[test]
fn a_random_model_keeps_to_a_schema() {
    let schema = json!({
        "type": "array", "minItems": 2, "maxItems": 2, "items": { "$ref": "#/$defs/word" },
        "$defs": { "word": { "type": "string", "pattern": "^[a-f]{3}$" } },
    });
    for seed in 0..4 {
        let body = with_schema(&with(&hello(99), json!({ "temperature": 2, "seed": seed })), schema.clone());
        let choice = &SHARED.ask(CHAT, &body)["choices"][0];
        let words: [String; 2] = serde_json::from_value(parsed(&choice["message"]["content"])).unwrap();
        assert!(
            words.iter().all(|word| word.len() == 3 && word.chars().all(|c| ('a'..='f').contains(&c))),
            "{words:?}"
        );
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn reasoning_is_free_and_the_answer_after_it_is_not() {
    let body = with(&with(&hello(99), SHARED.alternating("x", "</think>")), json!({ "enable_thinking": true }));
    let message = &SHARED.ask(CHAT, &with_schema(&body, narrow_schema()))["choices"][0]["message"];
    assert_eq!(
        (&message["reasoning_content"], parsed(&message["content"])),
        (&json!("x"), json!({ "unit": "c", "days": 3 }))
    );

    let eager = with(&body, SHARED.alternating("<|im_end|>", "</think>"));
    assert_eq!(
        parsed(&SHARED.ask(CHAT, &with_schema(&eager, json!({ "const": 1 })))["choices"][0]["message"]["content"]),
        1
    );
}

#[test]
fn a_forced_call_fits_its_schema_in_xml_and_in_json() {
    assert_eq!(arguments(&SHARED, &forced(narrow_schema())), json!({ "unit": "c", "days": 3 }));
    assert_eq!(arguments(&SHARED, &forced(json!({ "type": "object", "properties": {} }))), json!({}));
    let pattern = json!({ "properties": { "id": { "type": "string", "pattern": "^7$" } }, "required": ["id"] });
    assert_eq!(arguments(&SHARED, &forced(pattern)), json!({ "id": "7" }));

    let without_tools_in_its_template = Fixture::start(1, |args| args.chat_template_file = None);
    assert_eq!(arguments(&without_tools_in_its_template, &forced(narrow_schema())), json!({ "unit": "c", "days": 3 }));
}

#[test]
fn a_forced_call_takes_the_form_that_the_template_shows() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("gemma-like.jinja");
    let source =
        "{# <|tool_call>call: <channel|> #}{% for tool in tools %}{{ tool.function.description }}{% endfor %}.";
    std::fs::write(&path, source).unwrap();
    let server = Fixture::start(1, |args| args.chat_template_file = Some(path));
    let body = forced(narrow_schema());
    assert_eq!(arguments(&server, &body).to_string(), r#"{"days":3,"unit":"c"}"#, "Gemma sorts the keys");
}

#[test]
fn a_call_that_is_cut_short_says_so() {
    let free = json!({ "type": "object", "properties": { "text": { "type": "string" } }, "required": ["text"] });
    let body = with(&with(&forced(free), SHARED.alternating("7", "8")), json!({ "max_tokens": 50 }));
    let choice = &SHARED.ask(CHAT, &body)["choices"][0];
    let arguments = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    assert!(arguments.starts_with(r#"{"text":"7878"#) && !arguments.ends_with('}'), "{arguments}");
    assert_eq!(choice["finish_reason"], "length");
}

#[test]
fn schemas_that_cannot_be_enforced_are_refused() {
    for (body, expected) in [
        (with_schema(&hello(9), json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
        (with_schema(&hello(9), json!({ "$ref": "#/$defs/absent" })), "$defs"),
        (with_schema(&hello(9), json!({ "type": "integer", "minimum": 2, "maximum": 1 })), "minimum"),
        (with_schema(&hello(9), json!({ "type": "integer", "multipleOf": 1 << 30 })), "multipleOf"),
        (with_schema(&hello(9), json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] })), "oneOf"),
        (with_schema(&hello(9), json!({ "description": "x".repeat(300_000) })), "limit"),
        (with(&forced(narrow_schema()), json!({ "tool_choice": { "type": "function", "name": "g" } })), "\"g\""),
        (with(&hello(9), json!({ "tool_choice": "required" })), "tools"),
    ] {
        let error = SHARED.post(CHAT, &body).json(400);
        assert!(error["error"]["message"].as_str().unwrap().contains(expected), "{error}");
    }
}

#[test]
fn a_stream_whose_schema_proves_too_complex_ends_with_its_protocols_error() {
    let schema = json!({ "type": "string", "pattern": format!("^{}$", "a?b?".repeat(20_000)) });
    let body = with(&hello(4), json!({ "json_schema": schema, "input": "hello" }));
    for (path, pointer) in
        [(CHAT, "/error/message"), ("/v1/messages", "/error/message"), ("/v1/responses", "/response/error/message")]
    {
        assert!(joined(&SHARED.stream(path, &body), pointer).starts_with("the schema cannot be enforced"), "{path}");
    }
}

#[test]
fn schemas_that_recurse_deeply_leave_the_server_alive() {
    let link = |at: usize| (at.to_string(), json!({ "$ref": format!("#/$defs/{}", at + 1) }));
    let chain: Value = (0..8000).map(link).chain([("8000".into(), json!({ "type": "null" }))]).collect();
    let nested = format!("{}a{}", "(".repeat(20_000), ")".repeat(20_000));
    for schema in [
        json!({ "$ref": "#/$defs/0", "$defs": chain }),
        json!({ "$ref": "#" }),
        json!({ "allOf": [{ "$ref": "#" }, { "$ref": "#" }] }),
        json!({ "type": "string", "pattern": nested }),
        json!({ "type": "string", "pattern": format!("^{}$", "a?b?".repeat(20_000)) }),
        json!({ "type": "array", "minItems": 4_000_000_000u64 }),
    ] {
        let status = SHARED.post(CHAT, &with_schema(&hello(4), schema)).status;
        assert!([200, 400].contains(&status), "{status}");
    }
    assert_eq!(SHARED.ask(CHAT, &hello(1))["usage"]["completion_tokens"], 1);
}
