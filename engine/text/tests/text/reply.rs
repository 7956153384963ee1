use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use strata_text::Reasoning::{Off, Open, Optional};
use strata_text::ToolFormat::{
    Bare, DeepSeek, DeepSeekFenced, Dsml, Gemma, Glm, Harmony, Kimi, MiniMax, Mistral, Python, Tagged, Xml,
};
use strata_text::{Reasoning, ReasoningFormat, Reply, ReplyParser, Syntax, Tool, ToolFormat};

use crate::written::{FORMS, GRANITE};

pub fn syntax(reasoning: Reasoning, tools: ToolFormat) -> Syntax {
    let thoughts = match tools {
        Gemma => ReasoningFormat::Channel,
        Mistral => ReasoningFormat::Brackets,
        Harmony => ReasoningFormat::Harmony,
        _ => ReasoningFormat::Think,
    };
    Syntax::new(reasoning, thoughts, tools)
}

pub fn parser(reasoning: Reasoning, tools: ToolFormat) -> ReplyParser {
    let properties = json!({
        "s": { "type": "string" },
        "n": { "type": "integer" },
        "b": { "type": "boolean" },
        "o": { "$ref": "#/$defs/o" },
        "maybe": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
    });
    let parameters = json!({ "type": "object", "properties": properties, "$defs": { "o": { "type": "object" } } });
    let text = json!({ "type": "string" });
    let note = json!({ "properties": { "path": text, "text": text }, "required": ["path", "text"] });
    let declared = [("f", parameters), ("g", json!({})), ("g.h", json!({})), ("note", note)];
    ReplyParser::new(syntax(reasoning, tools), &declared.map(|(name, parameters)| Tool::new(name, "", parameters)))
}

/// Pieces with these numbers of characters, by turns.
pub fn cut(text: &str, lengths: &[usize]) -> Vec<String> {
    let mut chars = text.chars();
    let pieces = lengths.iter().cycle().map(|&length| chars.by_ref().take(length).collect::<String>());
    pieces.take_while(|piece| !piece.is_empty()).collect()
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(cases) }
}

pub fn parse(mut parser: ReplyParser, pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Reply {
    let mut reply = Reply::default();
    for piece in pieces {
        reply.extend(parser.push(piece.as_ref()));
    }
    reply.extend(parser.finish());
    reply
}

/// Expects `[reasoning, answer, [name, arguments]...]`, whole and a character at a time.
#[track_caller]
pub fn check(reasoning: Reasoning, format: ToolFormat, text: &str, expected: Value) {
    let reply = parse(parser(reasoning, format), [text]);
    assert_eq!(reply, parse(parser(reasoning, format), text.chars().map(String::from)), "{text}");
    let mut found = vec![json!(reply.reasoning), json!(reply.text)];
    for call in reply.calls {
        found.push(json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()]));
    }
    assert_eq!(Value::from(found), expected, "{text}");
}

fn xml(parameters: &[(&str, &str)]) -> String {
    let parameters = parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", parameters.collect::<String>())
}

#[test]
fn reasoning_is_split_from_the_answer() {
    check(Open, Xml, "a < b\n</think>\n\nyes </think>\n", json!(["a < b", "yes </think>\n"]));
    check(Open, Xml, "cut short </thi", json!(["cut short </thi", ""]));
    check(Optional, Xml, "\n<think>\nhm\n</think> yes", json!(["hm", "yes"]));
    check(Optional, Xml, " say <think>", json!(["", " say <think>"]));
    check(Off, Xml, "<think>a</think>", json!(["", "<think>a</think>"]));
}

#[test]
fn xml_values_take_their_type_from_the_schema_in_any_order() {
    let call = xml(&[("o", "{\"k\": [1]}"), ("b", "True"), ("n", "42"), ("s", "42"), ("maybe", "7"), ("other", "7")]);
    let arguments = json!({ "o": { "k": [1] }, "b": true, "n": 42, "s": "42", "maybe": "7", "other": 7 });
    check(Off, Xml, &call, json!(["", "", ["f", arguments]]));
    let code = "\n  \"a\\\"</parameter> b\n";
    let call = xml(&[("s", code), ("n", "many"), ("maybe", "None")]);
    check(Off, Xml, &call, json!(["", "", ["f", { "s": code, "n": "many", "maybe": null }]]));
}

#[test]
fn calls_are_found_after_prose_and_inside_unclosed_reasoning() {
    let (call, parsed) = (xml(&[("n", "1")]), json!(["f", { "n": 1 }]));
    let two = format!("hm</think>Let me look.\n\n{call}\n{}\n", xml(&[]));
    check(Open, Xml, &two, json!(["hm", "Let me look.", parsed, ["f", {}]]));
    check(Open, Xml, &format!("hm\n{call}"), json!(["hm", "", parsed]));
    check(Open, Xml, &format!("hm\n{call}\n</think>\nDone"), json!([format!("hm\n{call}"), "Done"]));
    check(Open, Xml, &format!("hm\n{call}\n</think>\n"), json!(["hm", "", parsed]));
    check(Open, Xml, &call.replace("\n</tool_call>", "</think>"), json!(["", "", parsed]));
    check(Open, Xml, &format!("{call}</think>{call}"), json!([call, "", parsed]));
    check(Off, Xml, &call["<tool_call>".len()..], json!(["", "", parsed]));
}

#[test]
fn the_json_forms_are_parsed() {
    let call = r#"{"name": "f", "arguments": {"s": "}\"</tool_call>"}}"#;
    let parsed = json!(["f", { "s": "}\"</tool_call>" }]);
    check(Off, Tagged, &format!("Sure.\n<tool_call>\n{call}\n</tool_call>"), json!(["", "Sure.", parsed]));
    check(Off, GRANITE, &format!("<|tool_call|>[{call}, {call}]"), json!(["", "", parsed, parsed]));
    check(Off, Bare, &call.replace("arguments", "parameters"), json!(["", "", parsed]));
    check(Off, Tagged, r#"<tool_call>{"arguments": {"n": 1}, "name": "g"}"#, json!(["", "", ["g", { "n": 1 }]]));
    check(Off, Tagged, r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#, json!(["", "", ["f", { "n": 1 }]]));
}

#[test]
fn what_only_starts_like_a_call_stays_text() {
    for text in ["Use <tool_call> tags", "<tool_call>{oops}</tool_call>", "<function=g> a", "<tool_call><function=f"] {
        check(Off, Xml, text, json!(["", text]));
    }
    check(Off, Bare, r#"{"name": "Ada"}"#, json!(["", r#"{"name": "Ada"}"#]));
    check(Open, Xml, "<tool_call><function=example></think>a", json!(["<tool_call><function=example>", "a"]));
    let no_tools = ReplyParser::new(syntax(Off, Xml), &[]);
    assert_eq!(parse(no_tools, [xml(&[])]).text, xml(&[]));
}

/// A form, and text made of its parts.
fn fragments() -> impl Strategy<Value = (ToolFormat, String)> {
    let common = "<think>¦</think>¦<tool_call>¦</tool_call>¦{\"name\":\"f\",\"arguments\":{¦{\"name\":\"f\"}¦\
                  `¦```¦\n\n¦{¦}¦[¦]¦,¦\"¦\\¦<¦>¦\n¦ ¦é¦1¦f";
    (prop::sample::select(&FORMS[..]), prop::collection::vec(any::<prop::sample::Index>(), 0..16)).prop_map(move |(format, choices)| {
        let own = match format {
            Python => "<|tool_call_start|>¦<|tool_call_end|>¦<|tool_call_start|>[f(¦<|tool_call_start|>[f(s='¦g(¦n=¦'¦\
                       ')¦)¦\\u00e9¦\\ud83d",
            Gemma => "<|channel>¦thought¦<channel|>¦<|tool_call>¦<tool_call|>¦call:¦<|tool_call>call:f{¦\
                      <|tool_call>call:f{s:¦<|\"|>¦n:",
            Dsml => "<｜DSML｜tool_calls>¦</｜DSML｜tool_calls>¦<｜DSML｜invoke¦<｜DSML｜invoke name=\"f\">¦</｜DSML｜invoke>¦\
                     <｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"s\" string=\"true\">¦</｜DSML｜parameter>¦\
                     <｜DSML｜parameter name=\"n\" string=\"false\">¦<｜DSML｜parameter",
            MiniMax => "<minimax:tool_call>¦</minimax:tool_call>¦<invoke¦<invoke name=\"f\">¦</invoke>¦</parameter>¦\
                        <invoke name=\"f\"><parameter name=\"s\">¦<parameter name=\"n\">¦<parameter",
            Glm => "<tool_call>f<arg_key>s</arg_key><arg_value>¦<arg_key>n</arg_key>¦<arg_key>¦<arg_value>¦</arg_value>",
            Mistral => "[THINK]¦[/THINK]¦[TOOL_CALLS]¦[ARGS]¦[CALL_ID]¦[TOOL_CALLS]f[ARGS]{¦[TOOL_CALLS]f[ARGS]{}¦\"s\":",
            DeepSeek | DeepSeekFenced => "<｜tool▁calls▁begin｜>¦<｜tool▁calls▁end｜>¦<｜tool▁call▁begin｜>¦<｜tool▁call▁end｜>¦\
                     <｜tool▁sep｜>¦function¦```json¦<｜tool▁call▁begin｜>f<｜tool▁sep｜>{¦\
                     <｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}",
            Kimi => "<|tool_calls_section_begin|>¦<|tool_calls_section_end|>¦<|tool_call_begin|>¦<|tool_call_end|>¦:¦\
                     <|tool_call_argument_begin|>¦functions.¦<|tool_call_begin|>f:0<|tool_call_argument_begin|>{",
            Harmony => "<|start|>¦assistant¦<|channel|>¦<|channel|>analysis¦<|channel|>final<|message|>¦<|message|>¦<|end|>¦\
                        <|constrain|>¦ to=¦<|call|>¦<|channel|>commentary to=functions.f<|message|>{¦\
                        <|channel|>analysis<|message|>",
            _ => "<|tool_call|>¦<function=f>¦<function=¦</function>¦<parameter=s>¦<parameter=n>¦<parameter=¦\
                  </parameter>¦<tool_call><function=f><parameter=s>",
        };
        let parts: Vec<&str> = [common, own, own].into_iter().flat_map(|parts| parts.split('¦')).collect();
        (format, choices.iter().map(|choice| *choice.get(&parts)).collect())
    })
}

proptest! {
    #![proptest_config(seeded(40_000))]

    #[test]
    fn any_split_gives_the_same_reply(
        (format, text) in fragments(),
        lengths in prop::collection::vec(1..9usize, 1..8),
        reasoning in prop::sample::select(&[Off, Optional, Open][..]),
    ) {
        let split = parse(parser(reasoning, format), cut(&text, &lengths));
        prop_assert_eq!(split, parse(parser(reasoning, format), [&text]));
    }
}
