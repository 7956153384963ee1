//! A reply parses to the same reasoning, answer and calls however it is cut, and the arguments of its calls parse.
//!
//! An input is a byte for the form, one for the rest of the syntax, and the text, which the byte 0xff cuts into pieces.

#![no_main]

use libfuzzer_sys::fuzz_target;
use serde_json::{Map, Value, json};
use std::sync::LazyLock;
use strata_text::ToolFormat::{
    Bare, DeepSeek, Dsml, Gemma, Glm, Harmony, Kimi, List, MiniMax, Mistral, Python, Tagged, Xml,
};
use strata_text::{Delta, Reasoning, ReasoningFormat, Reply, ReplyParser, Syntax, Tool, ToolFormat};

const FORMS: [(ToolFormat, &str); 14] = [
    (
        Xml,
        "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n\
         <parameter=o>\n{\"k\": [1]}\n</parameter>\n</function>\n</tool_call>",
    ),
    (Tagged, r#"<tool_call>{"name": "f", "arguments": {"s": "}\""}}</tool_call>"#),
    (List("<|tool_call|>"), r#"<|tool_call|>[{"arguments": "{\"n\": 1}", "name": "f"}, {"name": "g"}]"#),
    (List("[TOOL_CALLS]"), r#"[TOOL_CALLS][{"name": "f", "arguments": {}}]"#),
    (Mistral, r#"[TOOL_CALLS]f[ARGS]{"s": "a"}[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}"#),
    (MiniMax, r#"<minimax:tool_call><invoke name="f"><parameter name="s">a</parameter></invoke></minimax:tool_call>"#),
    (Bare, r#"{"name": "f", "parameters": {"n": 1}}"#),
    (
        Python,
        concat!(
            r#"<|tool_call_start|>[f(s='it's\ud83d\ude00\x41', o={"k": (-2.5e3, None)}, b=True), "#,
            "g(m='''a''')]<|tool_call_end|>"
        ),
    ),
    (Gemma, r#"<|tool_call>call:f{s:<|"|>a<|"|>,o:{k:[1.5,null]},b:true}<tool_call|>"#),
    (
        Dsml,
        concat!(
            r#"<｜DSML｜tool_calls><｜DSML｜invoke name="f">"#,
            r#"<｜DSML｜parameter name="s" string="true">a</｜DSML｜parameter>"#,
            r#"<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>"#,
            "</｜DSML｜invoke></｜DSML｜tool_calls>"
        ),
    ),
    (
        Glm,
        "<tool_call>f<arg_key>m</arg_key><arg_value>None</arg_value>\
         <arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
    ),
    (
        DeepSeek,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"n\": 1}<｜tool▁call▁end｜>\
         <｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        Kimi,
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{\"n\": 1}\
         <|tool_call_end|><|tool_calls_section_end|>",
    ),
    (Harmony, r#"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}<|call|>"#),
];

const THOUGHTS: [ReasoningFormat; 4] =
    [ReasoningFormat::Think, ReasoningFormat::Channel, ReasoningFormat::Brackets, ReasoningFormat::Harmony];

static TOOLS: LazyLock<[Tool; 1]> = LazyLock::new(|| {
    let properties = json!({
        "s": { "type": "string" },
        "n": { "type": "integer" },
        "b": { "type": "boolean" },
        "o": { "$ref": "#/$defs/o" },
        "m": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
    });
    let parameters = json!({ "properties": properties, "$defs": { "o": { "type": "object" } } });
    [Tool::new("f", "", parameters)]
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let starts = [
        (0, ""),
        (1, "<think>hm</think> So"),
        (2, "hm"),
        (4, "<|channel>thought\nhm<channel|>"),
        (7, "[THINK]hm[/THINK]"),
        (10, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>So<|end|>"),
        (0, "`a`\n```\n"),
    ];
    (0..).zip(FORMS).flat_map(move |(form, (_, call))| {
        starts.map(|(syntax, start)| [&[form, syntax], start.as_bytes(), &[0xff], call.as_bytes()].concat())
    })
}

fn parse<'a>(mut parser: ReplyParser, pieces: impl Iterator<Item = &'a str>) -> Reply {
    let mut deltas: Vec<_> = pieces.flat_map(|piece| parser.push(piece)).collect();
    deltas.extend(parser.finish());
    for delta in &deltas {
        let (Delta::Reasoning(text) | Delta::Text(text) | Delta::Call(text) | Delta::Arguments(text)) = delta else {
            panic!("{delta:?} is not known here");
        };
        assert!(!text.is_empty(), "{deltas:?}");
    }
    let mut reply = Reply::default();
    reply.extend(deltas);
    reply
}

fuzz_target!(init: strata_fuzz::seed("reply", seeds()), |input: &[u8]| {
    let [form, rest, text @ ..] = input else { return };
    let syntax = Syntax::new(
        [Reasoning::Off, Reasoning::Optional, Reasoning::Open][usize::from(rest % 3)],
        THOUGHTS[usize::from(rest / 3) % THOUGHTS.len()],
        FORMS[usize::from(*form) % FORMS.len()].0,
    );
    let parser = || ReplyParser::new(syntax, if *rest < 240 { &*TOOLS } else { &[] });
    let pieces: Vec<_> = text.split(|&byte| byte == 0xff).map(String::from_utf8_lossy).collect();
    let text = pieces.concat();
    let whole = parse(parser(), [text.as_str()].into_iter());
    assert_eq!(whole, parse(parser(), pieces.iter().map(|piece| &**piece)), "{syntax:?} {pieces:?}");
    assert_eq!(whole, parse(parser(), text.split_inclusive(|_| true)), "{syntax:?} {text:?}");

    for call in whole.calls {
        let error = serde_json::from_str::<Map<String, Value>>(&call.arguments).err();
        assert!(call.name == "f" && error.is_none(), "{error:?} in {call:?} from {syntax:?} {text:?}");
    }
});
