//! The forms of LFM2, Gemma 4, DeepSeek-V4 and GLM.

use proptest::prelude::*;
use serde_json::{Map, Value, json};
use strata_text::Reasoning::{Off, Open, Optional};
use strata_text::ToolFormat::{Dsml, Gemma, Glm, Python, Xml};
use strata_text::{Delta, Reasoning, Reply, ReplyParser, Tool, ToolFormat};

use crate::reply::{check, cut, parse, parser, seeded, syntax};

const FORMS: [ToolFormat; 5] = [Xml, Python, Gemma, Dsml, Glm];

fn python(calls: &str) -> String {
    format!("<|tool_call_start|>[{calls}]<|tool_call_end|>")
}

/// `«` stands for Gemma's quote.
fn gemma(call: &str) -> String {
    format!("<|tool_call>call:{call}<tool_call|>").replace('«', "<|\"|>")
}

/// `§` stands for DeepSeek's token.
fn dsml(invokes: &str) -> String {
    format!("<§tool_calls>\n{invokes}</§tool_calls>").replace('§', "｜DSML｜")
}

#[test]
fn python_literals_become_json() {
    let calls = r#"f(s="a\n\"\u00e9\ud83d\ude00\x41\d", o={'k': (1, -2.5e3, None,), "b": [True, {}]}, b=false), g.h()"#;
    let arguments = json!({ "s": "a\n\"é😀A\\d", "o": { "k": [1, -2500.0, null], "b": [true, {}] }, "b": false });
    let text = format!("<think>hm</think>Look:{}\nWait.", python(calls));
    check(Optional, Python, &text, json!(["hm", "Look:Wait.", ["f", arguments], ["g.h", {}]]));
    check(Off, Python, &python("f(s='''a\n'b''', n=1,)"), json!(["", "", ["f", { "s": "a\n'b", "n": 1 }]]));
    check(Off, Python, &python(r#"{"name": "f", "arguments": {"n": 1}}"#), json!(["", "", ["f", { "n": 1 }]]));
}

#[test]
fn a_single_quote_that_was_not_escaped_stays_in_its_string() {
    let code = "it's\nx = [g('a')]\nprint('a', 'b')";
    let calls = python(&format!("f(s='{code}', maybe=''), f(s='{code}')"));
    check(Off, Python, &calls, json!(["", "", ["f", { "s": code, "maybe": "" }], ["f", { "s": code }]]));
}

#[test]
fn the_schema_overrules_how_a_value_was_quoted() {
    let expected = json!(["", "", ["f", { "s": "42", "n": 42, "maybe": null, "other": "7" }]]);
    check(Off, Python, &python("f(s=42, n='42', maybe=None, other='7')"), expected.clone());
    check(Off, Gemma, &gemma("f{s:42,n:«42«,maybe:null,other:«7«}"), expected.clone());
    let values = [("s", false, "42"), ("n", true, "42"), ("maybe", false, "null"), ("other", false, "\"7\"")];
    let values =
        values.map(|(key, string, text)| format!("<§parameter name=\"{key}\" string=\"{string}\">{text}</§parameter>"));
    check(Off, Dsml, &dsml(&format!("<§invoke name=\"f\">{}</§invoke>", values.concat())), expected);
}

#[test]
fn gemma_thinks_in_a_channel_wherever_it_likes() {
    check(Optional, Gemma, "<|channel>thought\nhm\n<channel|>yes", json!(["hm", "yes"]));
    check(Open, Gemma, "hm<channel|>yes<channel|>", json!(["hm", "yes"]));
    check(Off, Gemma, "yes <think><|channel>thought\n<channel|>", json!(["", "yes <think>"]));
    let text = format!("<|channel>though{}{}", gemma("f{«s«:«\\n\"},«, o:{a b:[]}}"), gemma("f{}"));
    check(Optional, Gemma, &text, json!(["though", "", ["f", { "s": "\\n\"},", "o": { "a b": [] } }], ["f", {}]]));
}

#[test]
fn tags_may_be_spaced_or_left_out() {
    let call = "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n</arg_value>.\n</arg_value>\n</tool_call>";
    let expected = json!(["hm", "", ["f", { "s": "\n</arg_value>.\n" }], ["g", {}]]);
    check(Open, Glm, &format!("hm</think>{call}\n<tool_call>g</tool_call>"), expected);
    check(Open, Dsml, "hm<｜DSML｜invoke name=\"f\">\n\n</｜DSML｜invoke>", json!(["hm", "", ["f", {}]]));
}

#[test]
fn what_only_starts_like_a_call_stays_text() {
    for (format, text) in [
        (Glm, "Use <tool_call> tags like this".to_owned()),
        (Python, python("1, 2")),
        (Python, "[f(n=1)]".to_owned()),
        (Gemma, gemma("f")),
        (Dsml, dsml("<§invoke>")),
        (Dsml, "<｜DSML｜invoke name=\"g\">".to_owned()),
    ] {
        check(Off, format, &text, json!(["", text]));
    }
}

#[test]
fn a_malformed_call_is_left_open_and_the_next_is_read() {
    for (format, bad, good) in [
        (Python, python("f(n=1, g(2))"), python("f()")),
        (Gemma, gemma("f{n:1"), gemma("f{}")),
        (Gemma, gemma("f{o:[1}"), gemma("f{}")),
        (Glm, "<tool_call>f<arg_key>n</arg_key>1</tool_call>".to_owned(), "<tool_call>f</tool_call>".to_owned()),
    ] {
        let [first, second] = &parse(parser(Off, format), [&bad, &good]).calls[..] else { panic!("{bad}") };
        assert!(serde_json::from_str::<Value>(&first.arguments).is_err_and(|error| error.is_eof()), "{bad}");
        assert_eq!(second.arguments, "{}");
    }
}

#[test]
fn strings_stream_and_half_a_value_is_never_closed() {
    for format in FORMS {
        let text = written(format, json!({ "s": "/home/ada" }).as_object().unwrap());
        let mut parser = parser(Off, format);
        let deltas = parser.push(&text[..text.find("/ada").unwrap()]);
        assert_eq!(deltas, [Delta::Call("f".into()), Delta::Arguments("{\"s\":\"/home".into())], "{format:?}");
        assert_eq!(parser.finish(), []);
    }
}

/// A call of `f`, as the form's template writes it.
fn written(format: ToolFormat, arguments: &Map<String, Value>) -> String {
    fn gemma_value(value: &Value) -> String {
        let joined = |items: Vec<String>| items.join(",");
        match value {
            Value::String(text) => format!("«{text}«"),
            Value::Array(items) => format!("[{}]", joined(items.iter().map(gemma_value).collect())),
            Value::Object(map) => {
                format!("{{{}}}", joined(map.iter().map(|(key, it)| format!("{key}:{}", gemma_value(it))).collect()))
            }
            other => other.to_string(),
        }
    }
    let each = |write: fn(&str, &Value, String) -> String| -> Vec<String> {
        let bare = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        arguments.iter().map(|(key, value)| write(key, value, bare(value))).collect()
    };
    match format {
        Python => python(&format!("f({})", each(|key, value, _| format!("{key}={value}")).join(", "))),
        Gemma => gemma(&format!("f{}", gemma_value(&arguments.clone().into()))),
        Dsml => {
            let values = each(|key, value, text| {
                format!("<§parameter name=\"{key}\" string=\"{}\">{text}</§parameter>\n", value.is_string())
            });
            dsml(&format!("<§invoke name=\"f\">\n{}</§invoke>\n", values.concat()))
        }
        Glm => {
            let values = each(|key, _, text| format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"));
            format!("<tool_call>f{}</tool_call>", values.concat())
        }
        _ => {
            let values = each(|key, _, text| format!("<parameter={key}>\n{text}\n</parameter>\n"));
            format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", values.concat())
        }
    }
}

fn arguments() -> impl Strategy<Value = Map<String, Value>> {
    let text = "(true|None|<think>|[\"'\\\\,:=(){}\\[\\]<>|/ \n\t\u{1}1né😀]){0,8}";
    let leaf = prop_oneof![
        text.prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e9..1e9).prop_map(Value::from),
    ];
    let members = |value| prop::collection::vec(("[a-z_][a-z1-]{0,2}", value), 0..4).prop_map(Map::from_iter);
    let value = leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            members(inner).prop_map(Value::from)
        ]
    });
    members(value.boxed())
}

/// The reply to a prompt that offers an `f` whose strings are those among `arguments`.
fn reply(format: ToolFormat, reasoning: Reasoning, arguments: &Map<String, Value>, pieces: Vec<String>) -> Reply {
    let strings = arguments.iter().filter(|(_, value)| value.is_string());
    let properties: Value = strings.map(|(key, _)| (key.clone(), json!({ "type": "string" }))).collect();
    let tool = Tool::new("f", "", json!({ "properties": properties }));
    parse(ReplyParser::new(syntax(reasoning, format), &[tool]), pieces)
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_arguments_come_back_from_any_split(
        format in prop::sample::select(&FORMS[..]),
        arguments in arguments(),
        lengths in prop::collection::vec(1..9usize, 1..8),
    ) {
        let text = written(format, &arguments).repeat(2);
        let reply = reply(format, Off, &arguments, cut(&text, &lengths));
        prop_assert_eq!((reply.text.as_str(), reply.calls.len()), ("", 2));
        for call in reply.calls {
            prop_assert_eq!(&serde_json::from_str::<Map<_, _>>(&call.arguments).unwrap(), &arguments);
        }
    }

    #[test]
    fn a_damaged_call_gives_json_or_the_start_of_it_from_any_split(
        format in prop::sample::select(&FORMS[..]),
        reasoning in prop::sample::select(&[Off, Optional, Open][..]),
        arguments in arguments(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..12usize, "[\"'\\\\,=(){}\\[\\]< \nu]{0,2}"), 1..4),
        lengths in prop::collection::vec(1..9usize, 1..8),
    ) {
        let mut chars: Vec<char> = written(format, &arguments).repeat(2).chars().collect();
        for (at, removed, added) in edits {
            let at = at.index(chars.len() + 1);
            chars.splice(at..chars.len().min(at + removed), added.chars());
        }
        let text = String::from_iter(chars);
        let split = reply(format, reasoning, &arguments, cut(&text, &lengths));
        prop_assert_eq!(&split, &reply(format, reasoning, &arguments, vec![text]));
        for call in split.calls {
            let parsed = serde_json::from_str::<Map<_, _>>(&call.arguments);
            prop_assert!(parsed.err().is_none_or(|error| error.is_eof()), "{}", call.arguments);
        }
    }
}
