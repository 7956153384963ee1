//! What the model writes comes out the same on every chat route, whole and streamed.

use serde_json::{Value, json};

use crate::fixture::{CHAT, Fixture, MESSAGES, RESPONSES, joined, user, with};
use crate::puppet::{PIECE, call, reciting};

/// What a client makes of a reply. Its calls are those that it would run.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
    cut: bool,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn called(name: &Value, arguments: &str) -> (String, Value) {
    (name.as_str().unwrap().to_owned(), serde_json::from_str(arguments).unwrap())
}

/// A whole message is read as a stream of one delta.
fn of_chat(choices: &[Value], key: &str) -> Reply {
    let parts: Vec<_> = choices.iter().flat_map(|choice| list(&choice[key]["tool_calls"])).cloned().collect();
    let (finish, mut calls) = (joined(choices, "/finish_reason"), Vec::new());
    for call in parts.chunk_by(|_, next| next["id"].is_null()) {
        let arguments = joined(call, "/function/arguments");
        // As at OpenAI, the last call of a reply that was cut may be open.
        if finish != "length" || serde_json::from_str::<Value>(&arguments).is_ok() {
            calls.push(called(&call[0]["function"]["name"], &arguments));
        }
    }
    assert!(finish == "length" || (finish == "tool_calls") != calls.is_empty(), "{finish}");
    let [reasoning, text] = ["reasoning_content", "content"].map(|field| joined(choices, &format!("/{key}/{field}")));
    Reply { reasoning, text, calls, cut: finish == "length" }
}

fn of_response(response: &Value) -> Reply {
    let of_type = |kind| list(&response["output"]).iter().filter(move |item| item["type"] == kind);
    let text = |kind| of_type(kind).map(|item| joined(list(&item["content"]), "/text")).collect();
    let calls = of_type("function_call").filter(|item| item["status"] == "completed");
    let calls = calls.map(|item| called(&item["name"], item["arguments"].as_str().unwrap())).collect();
    Reply { reasoning: text("reasoning"), text: text("message"), calls, cut: response["status"] == "incomplete" }
}

fn of_response_events(events: &[Value]) -> Reply {
    let of_type = |kind| events.iter().filter(move |event| event["type"] == kind);
    let text = |kind| of_type(kind).map(|event| event["delta"].as_str().unwrap()).collect();
    let done = of_type("response.output_item.done").map(|event| &event["item"]);
    let calls = done.filter(|item| item["type"] == "function_call");
    Reply {
        reasoning: text("response.reasoning_text.delta"),
        text: text("response.output_text.delta"),
        calls: calls.map(|item| called(&item["name"], item["arguments"].as_str().unwrap())).collect(),
        cut: events.last().unwrap()["type"] == "response.incomplete",
    }
}

fn of_message(message: &Value) -> Reply {
    let (blocks, reason) = (list(&message["content"]), &message["stop_reason"]);
    let uses = blocks.iter().filter(|block| block["type"] == "tool_use");
    let calls: Vec<_> = uses.map(|block| called(&block["name"], &block["input"].to_string())).collect();
    assert!(reason == "max_tokens" || (reason == "tool_use") != calls.is_empty(), "{message}");
    Reply { reasoning: joined(blocks, "/thinking"), text: joined(blocks, "/text"), calls, cut: reason == "max_tokens" }
}

fn of_message_events(events: &[Value]) -> Reply {
    let blocks = events.chunk_by(|one, next| one["index"] == next["index"]);
    let uses = blocks.filter(|block| block[0]["content_block"]["type"] == "tool_use");
    Reply {
        reasoning: joined(events, "/delta/thinking"),
        text: joined(events, "/delta/text"),
        calls: uses.map(|it| called(&it[0]["content_block"]["name"], &joined(it, "/delta/partial_json"))).collect(),
        cut: joined(events, "/delta/stop_reason") == "max_tokens",
    }
}

/// The reply to a request with these fields, after a check that all six ways to get it agree.
#[track_caller]
fn reply(server: &Fixture, fields: Value) -> Reply {
    let schema =
        json!({ "type": "object", "properties": { "line": { "type": "string" }, "wait": { "type": "integer" } } });
    let tools = json!([{ "name": "shell", "parameters": schema }, { "name": "ask", "parameters": schema }]);
    let body = json!({ "messages": user("go"), "input": "go", "tools": tools, "enable_thinking": true });
    let body = with(&body, fields);
    let chunks: Vec<_> = server.stream(CHAT, &body).iter().flat_map(|chunk| list(&chunk["choices"])).cloned().collect();
    let events = server.stream(RESPONSES, &body);
    let whole = of_chat(list(&server.ask(CHAT, &body)["choices"]), "message");
    for (way, other) in [
        ("streamed chat", of_chat(&chunks, "delta")),
        ("response", of_response(&server.ask(RESPONSES, &body))),
        ("streamed response", of_response_events(&events)),
        ("last event", of_response(&events.last().unwrap()["response"])),
        ("message", of_message(&server.ask(MESSAGES, &body))),
        ("streamed message", of_message_events(&server.stream(MESSAGES, &body))),
    ] {
        assert_eq!(other, whole, "{way}, with {body}");
    }
    whole
}

fn shell(line: &str) -> (String, (String, Value)) {
    let arguments = json!({ "line": line, "wait": 3 });
    (call("shell", &arguments), ("shell".into(), arguments))
}

fn said(reasoning: &str, text: &str) -> Reply {
    Reply { reasoning: reasoning.into(), text: text.into(), ..Reply::default() }
}

#[test]
fn reasoning_text_and_calls_come_apart() {
    let [(first, one), (second, two)] = ["echo \"Grüße\"", "ls"].map(shell);
    let server = reciting(&format!("Hm.</think>\n\nI will look.\n{first}\n{second}"));
    assert_eq!(reply(&server, json!({})), Reply { calls: vec![one.clone(), two], ..said("Hm.", "I will look.") });
    assert_eq!(reply(&server, json!({ "parallel_tool_calls": false })).calls, [one]);
}

#[test]
fn a_call_that_is_not_meant_is_no_call_on_any_route() {
    let (danger, _) = shell("rm -r build");
    for (reasoning, text) in [
        ("Hm.".into(), format!("It would look like this:\n```\n{danger}\n```")),
        (format!("Perhaps\n{danger}\nNo."), "May I?".into()),
        ("Hm.".into(), "A call starts with `<function=shell>` there.".into()),
        ("Hm.".into(), call("absent", &json!({ "line": "ls" }))),
        ("Hm.".into(), "<tool_call>\n<function=shell>\n<parameter line".into()),
    ] {
        assert_eq!(reply(&reciting(&format!("{reasoning}</think>{text}")), json!({})), said(&reasoning, &text));
    }
}

#[test]
fn a_call_that_a_limit_cuts_is_never_left_to_run() {
    let (written, whole) = shell("rm -r build/old");
    let text = format!("Hm.</think>{written}");
    let server = reciting(&text);
    for max_tokens in 0..=text.len() / PIECE {
        let reply = reply(&server, json!({ "max_tokens": max_tokens }));
        assert!(reply.cut && reply.calls.iter().all(|call| *call == whole), "{max_tokens}: {reply:?}");
    }
}

#[test]
fn stop_strings_apply_to_the_answer() {
    let server = reciting("One. END Two.</think>Three.END Four.");
    assert_eq!(reply(&server, json!({ "stop": ["END"] })), said("One. END Two.", "Three."));
    let (written, whole) = shell("echo END");
    assert_eq!(reply(&reciting(&format!("Hm.</think>{written}")), json!({ "stop": ["END"] })).calls, [whole]);
}

#[test]
fn a_budget_closes_the_reasoning_by_any_of_its_names() {
    let text = "abcd".repeat(12);
    let server = reciting(&text);
    for fields in [
        json!({ "thinking": { "type": "enabled", "budget_tokens": 8 } }),
        json!({ "reasoning": { "max_tokens": 8 } }),
        json!({ "thinking_budget_tokens": 8 }),
    ] {
        assert_eq!(reply(&server, fields), said(&text[..8 * PIECE], &text));
    }
}

#[test]
fn only_the_allowed_tools_are_called() {
    let server = reciting(&format!("Hm.</think>{}", shell("ls").0));
    let calls = |choice: Value| {
        let calls = reply(&server, json!({ "tool_choice": choice, "max_tokens": 80, "temperature": 0 })).calls;
        calls.iter().filter(|(name, _)| name == "shell").count()
    };
    for (name, expected) in [("shell", 1), ("ask", 0)] {
        let flat = json!([{ "type": "function", "name": name }]);
        assert_eq!(calls(json!({ "type": "allowed_tools", "mode": "auto", "tools": flat })), expected);
        let nested = json!({ "mode": "auto", "tools": [{ "type": "function", "function": { "name": name } }] });
        assert_eq!(calls(json!({ "type": "allowed_tools", "allowed_tools": nested })), expected);
    }
    assert_eq!(calls(json!("none")), 0);
}

#[test]
fn a_choice_a_regex_or_a_grammar_holds_the_answer() {
    let server = reciting("Hmm.</think>Who knows?");
    for fields in [
        json!({ "guided_choice": ["yes", "no"] }),
        json!({ "structured_outputs": { "choice": ["yes", "no"] } }),
        json!({ "guided_regex": "yes|no" }),
        json!({ "grammar": "root ::= \"yes\" | \"no\"" }),
    ] {
        let text = reply(&server, with(&fields, json!({ "tools": [], "temperature": 0 }))).text;
        assert!(["yes", "no"].contains(&text.as_str()), "{fields}: {text}");
    }
}

#[test]
fn a_token_that_closes_the_reasoning_does_not_begin_the_answer() {
    // The piece `nk>W` would end the tag, and break the choice.
    let fields = json!({ "messages": user("go"), "guided_choice": ["yes"], "temperature": 0, "max_tokens": 20 });
    let reply = reciting("Hm.</think>Who knows?").ask(CHAT, &fields);
    assert_eq!(reply["choices"][0]["message"]["content"], "", "{reply}");
}
