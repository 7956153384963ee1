//! Calls as each form's template writes them.

use serde_json::{Map, Value, json};
use strata_text::ToolFormat::{
    self, Bare, DeepSeek, DeepSeekFenced, Dsml, Gemma, Glm, Harmony, Kimi, List, MiniMax, Mistral, Python, Tagged, Xml,
};

pub const GRANITE: ToolFormat = List("<|tool_call|>");
pub const NEMO: ToolFormat = List("[TOOL_CALLS]");
pub const FORMS: [ToolFormat; 15] = [
    Xml,
    Tagged,
    GRANITE,
    NEMO,
    Bare,
    Python,
    Gemma,
    Dsml,
    Glm,
    Mistral,
    MiniMax,
    DeepSeek,
    DeepSeekFenced,
    Kimi,
    Harmony,
];

pub type Arguments = Map<String, Value>;

pub fn python(calls: &str) -> String {
    format!("<|tool_call_start|>[{calls}]<|tool_call_end|>")
}

/// `«` stands for Gemma's quote.
pub fn gemma(call: &str) -> String {
    format!("<|tool_call>call:{call}<tool_call|>").replace('«', "<|\"|>")
}

/// `§` stands for DeepSeek's token.
pub fn dsml(invokes: &str) -> String {
    format!("<§tool_calls>\n{invokes}</§tool_calls>").replace('§', "｜DSML｜")
}

/// A call of the tool `name` with each of these arguments.
pub fn written(format: ToolFormat, name: &str, calls: &[Arguments]) -> String {
    let each = |between: &str| Vec::from_iter(calls.iter().map(|it| one(format, name, it))).join(between);
    match format {
        Xml | Tagged => each("\n"),
        Bare => each("; "),
        List(marker) => format!("{marker}[{}]", each(", ")),
        Python => python(&each(", ")),
        Dsml => dsml(&each("")),
        MiniMax => format!("<minimax:tool_call>\n{}</minimax:tool_call>", each("")),
        DeepSeek => format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", each("")),
        DeepSeekFenced => format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", each("\n")),
        Kimi => format!("<|tool_calls_section_begin|>{}<|tool_calls_section_end|>", each("")),
        _ => each(""),
    }
}

fn one(format: ToolFormat, name: &str, arguments: &Arguments) -> String {
    let each = |between: &str, write: fn(&str, &Value, String) -> String| {
        let bare = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        Vec::from_iter(arguments.iter().map(|(key, value)| write(key, value, bare(value)))).join(between)
    };
    let json = json!(arguments);
    let object = |key: &str| format!("{{\"name\": \"{name}\", \"{key}\": {json}}}");
    match format {
        Xml => {
            let values = each("", |key, _, text| format!("<parameter={key}>\n{text}\n</parameter>\n"));
            format!("<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>")
        }
        Tagged => format!("<tool_call>\n{}\n</tool_call>", object("arguments")),
        Bare => object("parameters"),
        Python => format!("{name}({})", each(", ", |key, value, _| format!("{key}={value}"))),
        Gemma => gemma(&format!("{name}{}", gemma_value(&json))),
        Dsml => {
            let values = each("", |key, value, text| {
                format!("<§parameter name=\"{key}\" string=\"{}\">{text}</§parameter>\n", value.is_string())
            });
            format!("<§invoke name=\"{name}\">\n{values}</§invoke>\n")
        }
        MiniMax => {
            let values = each("", |key, _, text| format!("<parameter name=\"{key}\">{text}</parameter>\n"));
            format!("<invoke name=\"{name}\">\n{values}</invoke>\n")
        }
        Glm => {
            let values = each("", |key, _, text| format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"));
            format!("<tool_call>{name}{values}</tool_call>")
        }
        Mistral => format!("[TOOL_CALLS]{name}[ARGS]{json}"),
        DeepSeek => format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{json}<｜tool▁call▁end｜>"),
        DeepSeekFenced => {
            format!("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{json}\n```<｜tool▁call▁end｜>")
        }
        Kimi => format!("<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{json}<|tool_call_end|>"),
        Harmony => {
            format!("<|start|>assistant<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json}")
        }
        _ => object("arguments"),
    }
}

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
