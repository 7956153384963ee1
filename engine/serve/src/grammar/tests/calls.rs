//! Whatever a grammar lets a model write, the parser reads as calls that fit their schemas.

use serde_json::{Value, json};
use strata_text::ToolFormat::{
    Bare, DeepSeek, DeepSeekFenced, Dsml, Gemma, Glm, Harmony, Kimi, List, MiniMax, Mistral, Python, Tagged, Xml,
};
use strata_text::{Reasoning, Reply, Tool, ToolFormat};

use super::{Constraints, Model, grammars, syntax, tool};
use crate::grammar::Format;

/// Each form, and how a call of `f` starts in it.
const FORMATS: [(ToolFormat, &str); 15] = [
    (Xml, "<tool_call>\n<function=f>"),
    (Tagged, "<tool_call>\n{\"name\": \"f\", \"arguments\":"),
    (List("[TOOL_CALLS]"), "[TOOL_CALLS][{\"name\": \"f\", \"arguments\":"),
    (Bare, "{\"name\": \"f\", \"parameters\":"),
    (Python, "<|tool_call_start|>[f("),
    (Gemma, "<|tool_call>call:f{"),
    (Dsml, "<§tool_calls>\n<§invoke name=\"f\">"),
    (Glm, "<tool_call>f<arg_key>"),
    (Mistral, "[TOOL_CALLS]f[ARGS]"),
    (MiniMax, "<minimax:tool_call>\n<invoke name=\"f\">"),
    (DeepSeek, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>"),
    (DeepSeekFenced, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json"),
    (Kimi, "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"),
    (Harmony, "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"),
    (Harmony, "<|start|>assistant to=functions.f<|channel|>commentary<|message|>"),
];

fn tools() -> Vec<Tool> {
    let text = json!({ "type": "string" });
    let item =
        json!({ "type": "object", "properties": { "k": text }, "required": ["k"], "additionalProperties": false });
    let own = json!({
        "unit": { "type": "string", "enum": ["c", "it's", "7"] },
        "text": text,
        "flag": { "type": "boolean" },
        "days": { "type": "integer", "minimum": 1, "maximum": 20 },
        "maybe": { "anyOf": [text, { "type": "null" }] },
        "list": { "type": "array", "items": item },
    });
    let mut linked = tool("linked", json!({ "n": { "$ref": "#/$defs/n" } }), &["n"]);
    linked.parameters["$defs"] = json!({ "n": { "const": 3 } });
    vec![
        tool("f", own, &["text", "days"]),
        tool("f2", json!({ "a": { "type": ["boolean", "null"] }, "a-b": text }), &[]),
        tool("none", json!({}), &[]),
        tool("short", json!({ "id": { "type": "string", "maxLength": 1 } }), &["id"]),
        tool("odd (name)", json!({ "a b": { "type": "null" } }), &["a b"]),
        linked,
    ]
}

/// Knows the keywords that [`tools`] uses.
fn fits(value: &Value, schema: &Value) -> bool {
    let list = |key: &str| schema[key].as_array().cloned().unwrap_or(vec![schema[key].clone()]);
    let is = |name: &str| list("type").contains(&json!(name));
    match value {
        _ if schema["$ref"].is_string() => *value == 3,
        _ if schema["anyOf"].is_array() => list("anyOf").iter().any(|part| fits(value, part)),
        _ if schema["enum"].is_array() => list("enum").contains(value),
        Value::Null => is("null"),
        Value::Bool(_) => is("boolean"),
        Value::Number(number) => is("integer") && number.as_u64().is_some_and(|days| (1..=20).contains(&days)),
        Value::String(text) => {
            is("string") && schema["maxLength"].as_u64().is_none_or(|max| text.chars().count() as u64 <= max)
        }
        Value::Array(items) => is("array") && items.iter().all(|item| fits(item, &schema["items"])),
        Value::Object(map) => {
            let complete = is("object") && list("required").iter().all(|key| map.contains_key(key.as_str().unwrap()));
            complete && map.iter().all(|(key, item)| fits(item, &schema["properties"][key]))
        }
    }
}

#[track_caller]
fn assert_fits(reply: &Reply, tools: &[Tool], text: &str) {
    assert!(!reply.calls.is_empty(), "{text}");
    for call in &reply.calls {
        let tool = tools.iter().find(|tool| tool.name == call.name).expect(text);
        assert!(fits(&serde_json::from_str(&call.arguments).expect(text), &tool.parameters), "{text}");
    }
}

#[test]
fn every_reply_that_a_grammar_allows_is_calls_that_fit() {
    let (tools, mut seed) = (tools(), 1);
    for (format, _) in FORMATS {
        let (grammars, mut called) = (grammars(format), Vec::new());
        for turn in 0..40 {
            let named = (turn % 2 == 0).then(|| std::slice::from_ref(&tools[turn / 2 % tools.len()].name));
            let constraints = Constraints {
                tools: &tools,
                allowed: named,
                must_call: true,
                one_call: named.is_some(),
                ..Constraints::default()
            };
            let model = Model::new(&grammars, &constraints, syntax(Reasoning::Off, format)).unwrap();
            let (reply, text) = model.rambles(&mut seed, usize::MAX);
            assert!(reply.text.is_empty(), "{text}");
            assert!(named.is_none_or(|name| reply.calls.len() == 1 && reply.calls[0].name == name[0]), "{text}");
            assert_fits(&reply, &tools, &text);
            called.push(reply.calls.len());
        }
        assert_eq!(called.iter().any(|&count| count > 1), ![Bare, Harmony].contains(&format), "{format:?}");
    }
}

#[test]
fn once_a_strict_tools_call_has_opened_its_schema_holds() {
    let (mut tools, mut seed) = (tools(), 1);
    tools[0].strict = true;
    let constraints = Constraints { tools: &tools, ..Constraints::default() };
    for (format, start) in FORMATS {
        let grammars = grammars(format);
        let model = || Model::new(&grammars, &constraints, syntax(Reasoning::Off, format)).unwrap();
        for _ in 0..20 {
            let opened = || {
                let mut model = model();
                assert!(model.writes(if format == Bare { "" } else { "Sure.\n" }) && model.writes(start));
                model
            };
            let (reply, text) = opened().finishes_its_call(&mut seed);
            assert_fits(&reply, &tools, &text);
            // A model that writes the call's last marker inside a value may end there: no call is better than a wrong one.
            let (reply, text) = opened().rambles(&mut seed, 0);
            if !reply.calls.is_empty() || text != reply.text {
                assert_fits(&reply, &tools, &text);
            }
        }
        for free in [format!("```\n{start}?\n```"), start.replace('f', "f2").replace("f2unc", "func") + "?"] {
            assert!(model().writes(&(free + "<eos>")), "{format:?}");
        }
    }
}

#[test]
fn each_call_of_a_reply_is_held_and_a_slip_in_one_does_not_trap_the_model() {
    let mut tools = [tool("f", json!({ "city": { "type": "string" } }), &["city"])];
    tools[0].strict = true;
    let (grammars, constraints) = (grammars(Xml), Constraints { tools: &tools, ..Constraints::default() });
    let call = |key: &str, rest: &str| {
        format!("<tool_call>\n<function=f>\n<parameter={key}>\n{rest}</function>\n</tool_call>")
    };
    let model = || Model::new(&grammars, &constraints, syntax(Reasoning::Off, Xml)).unwrap();
    let mut long = model();
    assert!(long.writes(&call("city", &format!("{}\n</parameter>\n", "x".repeat(9000)))));
    assert!(!long.writes(&call("town", "Paris\n</parameter>\n")) && long.text.ends_with("<parameter="));
    for slip in ["Paris\n", "Paris</parameter>"] {
        let mut model = model();
        assert!(model.writes(&call("city", slip)));
        assert_eq!(model.rambles(&mut 1, 0).0.calls[0].arguments, r#"{"city":"Paris"}"#);
    }
}

#[test]
fn only_allowed_tools_are_called() {
    let (tools, allowed, mut seed) = (tools(), ["f2".to_owned(), "short".to_owned()], 1);
    let constraints = Constraints { tools: &tools, allowed: Some(&allowed), ..Constraints::default() };
    for (format, start) in FORMATS {
        let grammars = grammars(format);
        let model = || Model::new(&grammars, &constraints, syntax(Reasoning::Off, format)).unwrap();
        assert!(model().writes("No call.<eos>"));
        let mut model = model();
        // Nothing marks Llama's call until it has a name, so that one stays text.
        assert_eq!(model.writes(start), format == Bare, "{format:?}");
        let (reply, text) = model.rambles(&mut seed, 0);
        assert_eq!(reply.calls.first().map(|call| &*call.name), (format != Bare).then_some("f2"), "{text}");
    }
}

#[test]
fn a_custom_tools_text_follows_its_grammar() {
    let mut tools = [tool("f", json!({ "input": { "type": "string" } }), &["input"])];
    tools[0].grammar =
        Some("start: \"Begin\" LF line line \"End\" LF?\nline: /[+-][ab]{1,3}/ LF\n%import common.LF".into());
    let mut seed = 1;
    for (format, start) in FORMATS.into_iter().filter(|(format, _)| [Xml, Gemma, Dsml, Glm, MiniMax].contains(format)) {
        for must_call in [false, true] {
            let constraints = Constraints { tools: &tools, must_call, ..Constraints::default() };
            let mut model = Model::new(&grammars(format), &constraints, syntax(Reasoning::Off, format)).unwrap();
            assert!(model.writes(start));
            let (reply, text) = model.rambles(&mut seed, 0);
            let arguments: Value = serde_json::from_str(&reply.calls[0].arguments).unwrap();
            let lines = Vec::from_iter(arguments["input"].as_str().unwrap().lines());
            assert!(matches!(lines[..], ["Begin", line, _, "End"] if line.starts_with(['+', '-'])), "{text}");
        }
    }
    // The first takes the closing tags for more of its text, and the second does not compile.
    for grammar in [r"start: /[\s\S]+/", "start: missing"] {
        tools[0].grammar = Some(grammar.into());
        let constraints = Constraints { tools: &tools, must_call: true, ..Constraints::default() };
        let mut model = Model::new(&grammars(Glm), &constraints, syntax(Reasoning::Off, Glm)).unwrap();
        assert!(model.writes("<tool_call>f<arg_key>input</arg_key><arg_value>x</arg_value></tool_call><eos>"));
    }
}

#[test]
fn a_tools_schema_is_held_as_far_as_it_can_be() {
    let properties = json!({
        "id": { "type": "string", "pattern": "^(?!admin)[a-z]+$", "maxLength": 2 },
        "big": { "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX },
        "size": { "type": "integer", "minimum": 0, "maximum": u64::MAX, "multipleOf": 1 << 30 },
        "code": { "type": "string", "pattern": "^7$" },
    });
    let tools = [tool("f", properties, &["id", "big", "size", "code"])];
    let constraints = Constraints { tools: &tools, must_call: true, one_call: true, ..Constraints::default() };
    for (format, _) in FORMATS {
        let model = Model::new(&grammars(format), &constraints, syntax(Reasoning::Off, format)).unwrap();
        let (reply, text) = model.rambles(&mut 1, 0);
        let found: Value = serde_json::from_str(&reply.calls[0].arguments).unwrap();
        assert!(found["id"].as_str().unwrap().chars().count() <= 2 && found["code"] == "7", "{text}");
        assert!(found["big"].is_i64() && found["size"].is_u64(), "{text}");
    }
}

#[test]
fn a_model_may_think_and_then_write_calls_as_its_template_does() {
    for (format, text) in [
        (
            Python,
            "<think>hm</think><|tool_call_start|>[f(unit='c', text='a', flag=True, days=3, maybe=None), f2(a-b=\"b\"), \
             none()]<|tool_call_end|>",
        ),
        (
            Gemma,
            "<|channel>thought\nhm\n<channel|><|tool_call>call:f{days:3,list:[{k:<|\"|>a<|\"|>}],maybe:null,\
             text:<|\"|>\"<|\"|>,unit:<|\"|>c<|\"|>}<tool_call|><|tool_call>call:none{}<tool_call|>",
        ),
        (
            Dsml,
            "<think>hm</think>\n\n<§tool_calls>\n<§invoke name=\"f\">\n<§parameter name=\"text\" string=\"true\">a\
             </§parameter>\n<§parameter name=\"days\" string=\"false\">3</§parameter>\n</§invoke>\n\
             <§invoke name=\"f2\">\n</§invoke>\n</§tool_calls>",
        ),
        (
            Glm,
            "<think>hm</think><tool_call>f<arg_key>text</arg_key><arg_value>a</arg_value><arg_key>days</arg_key>\
             <arg_value>3</arg_value></tool_call><tool_call>f2</tool_call>",
        ),
        (
            MiniMax,
            "<think>hm</think>\n\n\n<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"text\">a</parameter>\n\
             <parameter name=\"days\">3</parameter>\n</invoke>\n<invoke name=\"f2\">\n</invoke>\n</minimax:tool_call>",
        ),
        (Mistral, "[THINK]hm[/THINK][TOOL_CALLS]f2[ARGS]{\"a\": true}[TOOL_CALLS]none[ARGS]{}"),
        (
            Kimi,
            "<think>hm</think><|tool_calls_section_begin|><|tool_call_begin|>functions.none:17\
             <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        (Xml, "<tool_call>\n<function=f2>\n<parameter=a>\ntrue\n</parameter>\n</function>\n</tool_call>"),
    ] {
        let (grammars, syntax, tools) = (grammars(format), syntax(Reasoning::Optional, format), tools());
        let constraints = Constraints { tools: &tools, must_call: true, ..Constraints::default() };
        let mut model = Model::new(&grammars, &constraints, syntax).unwrap();
        let (thought, rest) = text.split_at(text.find("hm").map_or(0, |at| at + 2));
        assert!(model.writes(thought), "{}", model.text);
        if !thought.is_empty() {
            let controls = Vec::from_iter(model.allowed().into_iter().filter(|&it| grammars.tokenizer.is_control(it)));
            assert_eq!(grammars.tokenizer.decode(&controls), syntax.thoughts.tags().concat());
        }
        assert!(model.writes(rest) && model.writes("<eos>"), "{}", model.text);
    }
}

#[test]
fn harmony_reasons_first_and_then_writes_the_header_of_a_call_or_an_answer() {
    let (grammars, tools, format) = (grammars(Harmony), tools(), Format::Choice(vec!["yes".into()]));
    let constraints = Constraints { tools: &tools, format: Some(&format), ..Constraints::default() };
    let model = || Model::new(&grammars, &constraints, syntax(Reasoning::Optional, Harmony)).unwrap();
    assert!(!model().writes("<|channel|>final"));
    for (rest, expected) in [
        ("<|channel|>final<|message|>yes", Some(("yes", 0))),
        ("<|channel|>commentary to=functions.none json<|message|>{}", Some(("", 1))),
        ("<|channel|>final<|message|>no", None),
        ("yes", None),
    ] {
        let mut model = model();
        assert!(model.writes("<|channel|>analysis<|message|>hm<|end|><|start|>assistant"), "{}", model.text);
        let reply = model.writes(rest).then(|| model.rambles(&mut 1, 0).0);
        assert_eq!(reply.as_ref().map(|reply| (&*reply.text, reply.calls.len())), expected, "{rest}");
        assert!(reply.is_none_or(|reply| reply.reasoning == "hm"));
    }
}
