//! Whatever a grammar lets a model write, the parser reads as calls that fit their schemas.

use serde_json::{Value, json};
use strata_gguf::Metadata;
use strata_text::ToolFormat::{Bare, Dsml, Gemma, Glm, List, Python, Tagged, Xml};
use strata_text::{ReasoningFormat, Reply, ReplyParser, Tool, ToolFormat};

use super::*;
use crate::job::ToolChoice;

const FORMATS: [ToolFormat; 8] = [Xml, Tagged, List("[TOOL_CALLS]"), Bare, Python, Gemma, Dsml, Glm];

fn syntax(reasoning: Reasoning, tools: ToolFormat) -> Syntax {
    Syntax::new(reasoning, if tools == Gemma { ReasoningFormat::Channel } else { ReasoningFormat::Think }, tools)
}

/// ASCII, the markers as control tokens, and the endings of strings, which chance alone would not spell.
fn grammars(format: ToolFormat) -> Grammars {
    let syntax = syntax(Reasoning::Off, format);
    let mut markers = syntax.markers();
    markers.retain(|marker| !marker.starts_with("<｜") && !marker.starts_with("</｜"));
    markers.push("<eos>");
    let mut tokens = Vec::from_iter(('!'..='~').chain(['▁', '\n']).map(String::from));
    tokens.extend(["\n</parameter>\n", "</｜DSML｜parameter>"].map(String::from));
    let types = [vec![1; tokens.len()], vec![3; markers.len()]].concat();
    tokens.extend(markers.into_iter().map(String::from));
    let mut metadata = Metadata::new();
    metadata
        .set("tokenizer.ggml.model", "gemma4")
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", types)
        .set("tokenizer.ggml.merges", vec![String::from("a b")]);
    Grammars::new(&Arc::new(Tokenizer::from_gguf(&metadata).unwrap()), syntax).unwrap()
}

fn tool(name: &str, properties: Value, required: &[&str]) -> Tool {
    let parameters = json!({ "type": "object", "properties": properties, "required": required });
    Tool::new(name, "", parameters)
}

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

fn guide(grammars: &Grammars, tools: &[Tool], choice: &ToolChoice, syntax: Syntax) -> Box<dyn Constraint> {
    let demand = Demand::new(None, tools, choice, true).unwrap().unwrap();
    grammars.compile(&demand, syntax, &Refusal::default()).unwrap()
}

fn allowed(guide: &mut dyn Constraint) -> Vec<Token> {
    let mask = guide.mask().unwrap().unwrap();
    (0..mask.len() as Token * 32).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

#[test]
fn every_reply_that_a_grammar_allows_is_calls_that_fit() {
    let (tools, mut seed) = (tools(), 1u64);
    for format in FORMATS {
        let (grammars, mut called) = (grammars(format), Vec::new());
        let tokenizer = &grammars.tokenizer;
        for turn in 0..40 {
            let named = (turn % 2 == 0).then(|| &tools[turn / 2 % tools.len()].name);
            let choice = named.cloned().map_or(ToolChoice::Required, ToolChoice::Named);
            let mut guide = guide(&grammars, &tools, &choice, syntax(Reasoning::Off, format));
            let mut text = String::new();
            loop {
                let allowed = allowed(&mut *guide);
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
                let token = allowed[(seed >> 33) as usize % allowed.len()];
                if tokenizer.is_end(token) {
                    break;
                }
                guide.accept(token).unwrap();
                text += &tokenizer.decode(&[token]);
            }
            let (mut parser, mut reply) = (ReplyParser::new(syntax(Reasoning::Off, format), &tools), Reply::default());
            reply.extend([parser.push(&text), parser.finish()].concat());
            assert!(reply.text.is_empty() && !reply.calls.is_empty(), "{text}");
            assert!(named.is_none_or(|name| reply.calls.len() == 1 && reply.calls[0].name == *name), "{text}");
            called.push(reply.calls.len());
            for call in reply.calls {
                let tool = tools.iter().find(|tool| tool.name == call.name).expect(&text);
                assert!(fits(&serde_json::from_str(&call.arguments).expect(&text), &tool.parameters), "{text}");
            }
        }
        assert_eq!(called.iter().any(|&count| count > 1), format != Bare, "{format:?}");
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
        (Xml, "<tool_call>\n<function=f2>\n<parameter=a>\ntrue\n</parameter>\n</function>\n</tool_call>"),
    ] {
        let (grammars, syntax) = (grammars(format), syntax(Reasoning::Optional, format));
        let mut guide = guide(&grammars, &tools(), &ToolChoice::Required, syntax);
        let tokenizer = &grammars.tokenizer;
        let tokens = tokenizer.encode(&(text.replace('§', "｜DSML｜") + "<eos>"));
        for (at, &token) in tokens.iter().enumerate() {
            let (allowed, before) = (allowed(&mut *guide), tokenizer.decode(&tokens[..at]));
            assert!(allowed.contains(&token), "{format:?} after {before:?}");
            if before.ends_with("hm") {
                let controls = Vec::from_iter(allowed.into_iter().filter(|&token| tokenizer.is_control(token)));
                assert_eq!(tokenizer.decode(&controls), syntax.thoughts.tags().concat());
            }
            guide.accept(token).unwrap();
        }
    }
}
