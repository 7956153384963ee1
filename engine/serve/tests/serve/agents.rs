//! Requests in the shapes that coding agents send.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::fixture::{CHAT, Fixture, MESSAGES, RESPONSES, joined, user, with};
use crate::puppet::{call, reciting};

fn schema(key: &str) -> Value {
    json!({ "type": "object", "properties": { key: { "type": "string" } }, "required": [key] })
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn extended(body: &Value, key: &str, more: Value) -> Value {
    let mut body = body.clone();
    body[key].as_array_mut().unwrap().extend(more.as_array().unwrap().iter().cloned());
    body
}

/// The later prompt, after a check that it starts with all of the earlier one's messages.
#[track_caller]
fn continuation(server: &Fixture, route: &str, earlier: &Value, later: &Value) -> String {
    let (earlier, later) = (server.prompt(route, earlier), server.prompt(route, later));
    let messages = &earlier[..earlier.rfind("<|im_start|>assistant").unwrap()];
    later.strip_prefix(messages).unwrap_or_else(|| panic!("{later}\ndoes not continue\n{earlier}")).to_owned()
}

fn codex(tools: Value) -> Value {
    let message =
        |role, text| json!({ "type": "message", "role": role, "content": [{ "type": "input_text", "text": text }] });
    json!({
        "model": "any", "instructions": "You are an agent.", "tools": tools, "tool_choice": "auto",
        "input": [message("developer", "Ask first."), message("user", "Is it cold?")],
        "parallel_tool_calls": false, "reasoning": { "effort": "none", "summary": "auto" }, "store": false,
        "include": ["reasoning.encrypted_content"], "prompt_cache_key": "1", "client_metadata": { "a": "b" },
    })
}

fn namespace(name: &str, more: Value) -> Value {
    let tool = json!({ "type": "function", "name": "get", "description": name, "strict": false, "parameters": schema("city") });
    json!({ "type": "namespace", "name": name, "description": "A server.", "tools": [with(&tool, more)] })
}

/// The one item of a response, which Codex takes from the stream.
#[track_caller]
fn item(server: &Fixture, body: &Value) -> Value {
    let events = server.stream(RESPONSES, body);
    let done: Vec<_> = events.iter().filter(|event| event["type"] == "response.output_item.done").collect();
    let [done] = done[..] else { panic!("{events:?}") };
    let ids = ["id", "call_id"].into_iter().filter_map(|key| Some((key, done["item"].get(key)?.clone()))).collect();
    assert_eq!(with(&server.ask(RESPONSES, body)["output"][0], ids), done["item"]);
    done["item"].clone()
}

#[test]
fn codex_gets_a_call_back_under_its_namespace() {
    let server = reciting(&call("mcp__w__get", &json!({ "city": "Oslo" })));
    let body = codex(json!([namespace("mcp__v", json!({})), namespace("mcp__w", json!({})), { "type": "web_search" }]));
    let prompt = server.prompt(RESPONSES, &body);
    assert!(prompt.contains("mcp__v__get") && prompt.contains("A server.") && !prompt.contains("web_"), "{prompt}");
    let call = item(&server, &body);
    assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["mcp__w", "get", r#"{"city":"Oslo"}"#]);

    let output = json!({ "type": "function_call_output", "call_id": call["call_id"], "output": "Sleet" });
    let more = continuation(&server, RESPONSES, &body, &extended(&body, "input", json!([call, output])));
    assert!(more.contains("<function=mcp__w__get>") && more.contains("tool\nSleet"), "{more}");
}

#[test]
fn a_call_without_its_namespace_counts_if_only_one_tool_has_the_name() {
    let (server, tool) = (reciting(&call("get", &json!({ "city": "Oslo" }))), |name| namespace(name, json!({})));
    assert_eq!(item(&server, &codex(json!([tool("mcp__w")])))["namespace"], "mcp__w");
    assert_eq!(item(&server, &codex(json!([tool("mcp__v"), tool("mcp__w")])))["type"], "message");
}

#[test]
fn a_custom_tool_takes_free_text() {
    let patch = "*** Add File: a.txt\n+a \"quoted\" \\ line";
    let server = reciting(&call("apply_patch", &json!({ "input": patch })));
    let format = json!({ "type": "grammar", "syntax": "lark", "definition": "start: hunk+" });
    let body = codex(json!([{ "type": "custom", "name": "apply_patch", "description": "Edits.", "format": format }]));
    assert!(server.prompt(RESPONSES, &body).contains("start: hunk+"));
    let call = item(&server, &body);
    assert_eq!([&call["type"], &call["name"], &call["input"]], ["custom_tool_call", "apply_patch", patch]);
    let output = json!({ "type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done" });
    let more = continuation(&server, RESPONSES, &body, &extended(&body, "input", json!([call, output])));
    assert!(more.contains(patch) && more.contains("tool\nDone"), "{more}");

    let tools = json!([{ "type": "custom", "custom": { "name": "apply_patch" } }]);
    let body = json!({ "messages": user("go"), "tools": tools, "enable_thinking": false });
    let message = server.ask(CHAT, &body)["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][0]["custom"]["input"], patch);
    assert_eq!(joined(&server.stream(CHAT, &body), "/choices/0/delta/tool_calls/0/custom/input"), patch);
    assert!(server.prompt(CHAT, &extended(&body, "messages", json!([message]))).contains(patch));
    let cut = with(&body, json!({ "max_tokens": 16 }));
    assert!(server.ask(CHAT, &cut)["choices"][0]["message"]["tool_calls"].is_null());
    assert_eq!(joined(&server.stream(CHAT, &cut), "/choices/0/delta/tool_calls/0/id"), "");
}

#[test]
fn codex_finds_a_tool_by_a_search_and_the_prefix_stays() {
    let search = json!({ "type": "tool_search", "execution": "client", "parameters": schema("query") });
    let (server, body) = (reciting(&call("tool_search", &json!({ "query": "weather" }))), codex(json!([search])));
    let searched = item(&server, &body);
    assert_eq!([&searched["type"], &searched["arguments"]["query"]], ["tool_search_call", "weather"]);

    let tools = json!([namespace("mcp__w", json!({ "defer_loading": true }))]);
    let found = json!({ "type": "tool_search_output", "call_id": searched["call_id"], "tools": tools });
    let next = extended(&body, "input", json!([searched, found]));
    assert!(continuation(&server, RESPONSES, &body, &next).contains("mcp__w__get"));
    assert_eq!(item(&reciting(&call("mcp__w__get", &json!({ "city": "Oslo" }))), &next)["namespace"], "mcp__w");
}

#[test]
fn items_that_another_server_made_are_shown() {
    let items = json!([
        { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "w1" }], "encrypted_content": "AAAA" },
        { "type": "web_search_call", "status": "completed", "action": { "type": "search", "query": "w2" } },
        { "type": "local_shell_call", "call_id": "a", "action": { "type": "exec", "command": ["w3"] } },
        { "type": "local_shell_call_output", "call_id": "a", "output": "w4" },
        { "type": "function_call", "call_id": "b", "name": "gone", "arguments": "{\"w5" },
        { "type": "function_call_output", "call_id": "b", "output": { "content": "w6" } },
        { "type": "a_later_invention", "note": "w7" },
        { "role": "user", "content": "w8" },
    ]);
    let prompt = reciting("Yes.").prompt(RESPONSES, &extended(&codex(json!([])), "input", items));
    assert!((1..=8).all(|number| prompt.contains(&format!("w{number}"))), "{prompt}");
}

fn billing(turn: usize) -> String {
    format!("x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch={turn}a0f;")
}

fn claude_code() -> Value {
    let cached = |text: Value| with(&text, json!({ "cache_control": { "type": "ephemeral" } }));
    json!({
        "model": "any", "max_tokens": 32000, "system": [text(&billing(1)), cached(text("You are an agent."))],
        "messages": [{ "role": "user", "content": [text("A reminder."), cached(text("Is it cold?"))] }],
        "tools": [{ "name": "Read", "description": "Reads.", "input_schema": schema("path") }],
        "thinking": { "type": "adaptive" }, "metadata": { "user_id": "1" },
        "context_management": { "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] },
    })
}

/// Claude Code's next request, after `Read` has given this result.
fn after_reading(content: Value) -> Value {
    let thinking = json!({ "type": "thinking", "thinking": "Hm.", "signature": "" });
    let turns = json!([
        { "role": "assistant", "content": [thinking, { "type": "tool_use", "id": "a", "name": "Read", "input": {} }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": content }] },
    ]);
    extended(&claude_code(), "messages", turns)
}

#[test]
fn a_deferred_tool_is_loaded_where_it_is_referred_to() {
    let server = reciting(&format!("Hm.</think>{}", call("Fetch", &json!({ "url": "a" }))));
    let fetch =
        json!([{ "name": "Fetch", "description": "Fetches.", "input_schema": schema("url"), "defer_loading": true }]);
    let first = extended(&claude_code(), "tools", fetch.clone());
    assert_eq!(server.prompt(MESSAGES, &first), server.prompt(MESSAGES, &claude_code()));
    let next = extended(&after_reading(json!([{ "type": "tool_reference", "tool_name": "Fetch" }])), "tools", fetch);
    let more = continuation(&server, MESSAGES, &first, &next);
    assert!(more.contains("<think>Hm.</think>") && more.contains("Fetches."), "{more}");
    assert_eq!(server.ask(MESSAGES, &next)["content"][1]["input"], json!({ "url": "a" }));
}

fn inline(media: &str, bytes: &[u8]) -> (Value, String) {
    let data = BASE64_STANDARD.encode(bytes);
    (json!({ "type": "base64", "media_type": media, "data": data }), format!("data:{media};base64,{data}"))
}

#[test]
fn a_document_of_text_is_read() {
    let utf16: Vec<u8> = "\u{feff}Grüße".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let ((source, url), server) = (inline("text/plain", &utf16), reciting("Yes."));
    for part in [
        json!({ "type": "document", "title": "a.txt", "source": { "type": "text", "data": "Grüße" } }),
        json!({ "type": "document", "title": "a.txt", "source": { "type": "content", "content": [text("Grüße")] } }),
        json!({ "type": "document", "title": "a.txt", "source": source }),
        json!({ "type": "search_result", "source": "a.txt", "content": [text("Grüße")] }),
        json!({ "type": "file", "file": { "filename": "a.txt", "file_data": url } }),
        json!({ "type": "input_file", "filename": "a.txt", "file_data": url }),
    ] {
        let messages = json!([{ "role": "user", "content": [part] }]);
        for route in [CHAT, RESPONSES, MESSAGES] {
            let prompt = server.prompt(route, &json!({ "messages": messages, "input": messages }));
            assert!(prompt.contains("user\na.txt\nGrüße<|im_end|>"), "{prompt}");
        }
    }
}

#[test]
fn what_the_model_cannot_see_becomes_a_note_unless_a_person_has_just_sent_it() {
    let ((png, png_url), (pdf, pdf_url)) = (inline("image/png", b"\x89PNG"), inline("application/pdf", b"%PDF-1.7"));
    let server = reciting("Yes.");
    for (part, reason) in [
        (json!({ "type": "image", "source": png }), "--mmproj"),
        (json!({ "type": "image_url", "image_url": { "url": png_url } }), "--mmproj"),
        (json!({ "type": "input_image", "image_url": png_url }), "--mmproj"),
        (json!({ "type": "document", "source": pdf }), "PDF"),
        (json!({ "type": "input_file", "filename": "a.pdf", "file_data": pdf_url }), "PDF"),
        (json!({ "type": "file", "file": { "file_id": "file-1" } }), "keeps no files"),
        (json!({ "type": "input_audio", "input_audio": { "data": "AAAA" } }), "input_audio"),
    ] {
        let shown = json!({ "role": "user", "content": [text("Look."), part] });
        let earlier = json!([shown, { "role": "assistant", "content": "No." }, user("Why?")[0]]);
        let output = json!({ "type": "function_call_output", "call_id": "a", "output": [part] });
        let result = json!({ "role": "tool", "tool_call_id": "a", "content": [part] });
        let mut asked = vec![
            (MESSAGES, after_reading(json!([part]))),
            (RESPONSES, extended(&codex(json!([])), "input", json!([output]))),
            (CHAT, json!({ "messages": [user("go")[0], result] })),
        ];
        for route in [CHAT, RESPONSES, MESSAGES] {
            asked.push((route, json!({ "messages": earlier, "input": earlier })));
            let refusal = server.post(route, &json!({ "messages": [shown], "input": [shown] })).json(400).to_string();
            assert!(refusal.contains(reason) && refusal.contains("[0].content[1]"), "{refusal}");
        }
        for (route, body) in asked {
            let prompt = server.prompt(route, &body);
            assert!(prompt.contains("[Not shown: ") && prompt.contains(reason), "{prompt}");
            server.ask(route, &body);
        }
    }
}

#[test]
fn a_result_of_any_shape_reaches_the_model() {
    let server = reciting("Yes.");
    for content in [
        json!({ "sky": "Sleet" }),
        json!(["Sleet"]),
        json!([{ "sky": "Sleet" }]),
        json!([{ "type": "resource", "resource": { "uri": "a:b", "text": "Sleet" } }]),
    ] {
        assert!(server.prompt(MESSAGES, &after_reading(content.clone())).contains("Sleet"), "{content}");
    }
}

#[test]
fn the_billing_line_is_left_out_however_a_router_passes_it_on() {
    let (server, rules) = (reciting("Yes."), "You are an agent. ".repeat(9));
    let chat = |systems: Vec<Value>| {
        let systems = systems.into_iter().map(|content| json!({ "role": "system", "content": content }));
        json!({ "messages": systems.chain([user("go")[0].clone()]).collect::<Value>() })
    };
    let plain = chat(vec![json!(rules)]);
    let tokens = server.ask(CHAT, &plain)["usage"]["prompt_tokens"].as_u64().unwrap();
    for body in [
        chat(vec![json!([text(&billing(1)), text(&rules)])]),
        chat(vec![json!(billing(2)), json!(rules)]),
        chat(vec![json!(format!("{}\n\n{rules}", billing(3)))]),
        chat(vec![json!(format!("{} {rules}", billing(4)))]),
    ] {
        assert_eq!(server.prompt(CHAT, &body), server.prompt(CHAT, &plain));
        // Only the start of the reply, which follows the last message, is read again.
        let cached = server.ask(CHAT, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        assert!((1..24).contains(&(tokens - cached)), "{cached} of {tokens}");
    }
    let routed = json!({ "instructions": format!("{}\n{rules}", billing(5)), "input": "go" });
    assert_eq!(server.prompt(RESPONSES, &routed), server.prompt(CHAT, &plain));
}

#[test]
fn earlier_reasoning_is_read_however_a_router_passes_it_on() {
    let (server, block) = (reciting("Yes."), json!({ "type": "thinking", "thinking": "Hm.", "signature": "" }));
    for fields in [
        json!({ "content": "No.", "reasoning_content": "Hm." }),
        json!({ "content": "No.", "reasoning": "Hm." }),
        json!({ "content": "No.", "thinking_blocks": [block] }),
        json!({ "content": [block, text("No.")], "reasoning_content": "Hm." }),
        json!({ "content": [{ "type": "thinking", "thinking": [text("Hm.")] }, text("No.")] }),
    ] {
        let messages = json!([user("go")[0], with(&fields, json!({ "role": "assistant" })), user("Why?")[0]]);
        let prompt = server.prompt(CHAT, &json!({ "messages": messages }));
        assert!(prompt.contains("assistant\n<think>Hm.</think>No.<|im_end|>"), "{prompt}");
    }
}

#[test]
fn a_history_without_a_users_message_is_answered() {
    let (server, mut body) = (reciting("Hm.</think>Yes."), after_reading(json!("Sleet")));
    body["messages"].as_array_mut().unwrap().remove(0);
    assert_eq!(server.ask(MESSAGES, &body)["content"][1]["text"], "Yes.");
    let items = json!([
        { "type": "function_call", "call_id": "a", "name": "f", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "a", "output": "Sleet" },
    ]);
    let response = server.ask(RESPONSES, &json!({ "instructions": "Go on.", "input": items }));
    assert_eq!(response["output"][1]["content"][0]["text"], "Yes.");
}

#[test]
fn the_assistants_turn_is_opened_or_continued_as_asked() {
    let server = reciting("Yes.");
    let ending = |messages: &Value, fields| server.prompt(CHAT, &with(&fields, json!({ "messages": messages })));
    let begun = json!([user("go")[0], { "role": "assistant", "content": "Well" }]);
    assert!(ending(&user("go"), json!({ "add_generation_prompt": false })).ends_with("go<|im_end|>\n"));
    assert!(ending(&begun, json!({ "continue_final_message": true })).ends_with("Well"));
    assert!(ending(&begun, json!({ "continue_final_message": false })).ends_with("assistant\n<think>"));
}
