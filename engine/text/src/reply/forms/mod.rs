//! The forms that tool calls take, a file for each.

mod deepseek;
mod dsml;
mod gemma;
mod glm;
pub(super) mod harmony;
pub(super) mod json;
mod kimi;
mod minimax;
mod mistral;
mod python;
mod xml;

use serde_json::{Value, json};

use super::form::{CALL, CALL_END, Form, JSON_FENCE};

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// Qwen: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// Hermes: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`.
    Tagged,
    /// Granite 3 and Mistral Nemo: this marker, then a JSON list of such objects.
    List(&'static str),
    /// Llama 3: the whole answer is `{"name": ..., "parameters": ...}`.
    Bare,
    /// LFM2: `<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>`.
    Python,
    /// Gemma 4: `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`.
    Gemma,
    /// DeepSeek-V4: `invoke` and `parameter` tags inside `<｜DSML｜tool_calls>`.
    Dsml,
    /// GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`.
    Glm,
    /// Mistral Small 3.2 and later: `[TOOL_CALLS]NAME[ARGS]{...}`.
    Mistral,
    /// MiniMax-M2: `invoke` and `parameter` tags inside `<minimax:tool_call>`.
    MiniMax,
    /// DeepSeek-V3.1: `<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>`.
    DeepSeek,
    /// DeepSeek-V3 and R1: the same markers, around `function`, the name and a code block.
    DeepSeekFenced,
    /// Kimi K2: `<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`.
    Kimi,
    /// gpt-oss: `<|channel|>commentary to=functions.NAME<|message|>{...}`.
    Harmony,
}

impl ToolFormat {
    pub(super) fn form(self) -> Form {
        // Models that are asked for JSON fall into Qwen's XML at times.
        let json = |open, close| Form { open, close, unmarked: None, ..xml::FORM };
        match self {
            Self::Xml => xml::FORM,
            Self::Tagged => json(CALL, Some(CALL_END)),
            Self::Bare => json(CALL, None),
            Self::List(marker) => json(marker, None),
            Self::Python => python::FORM,
            Self::Gemma => gemma::FORM,
            Self::Dsml => dsml::FORM,
            Self::Glm => glm::FORM,
            Self::Mistral => mistral::FORM,
            Self::MiniMax => minimax::FORM,
            Self::DeepSeek | Self::DeepSeekFenced => deepseek::FORM,
            Self::Kimi => kimi::FORM,
            Self::Harmony => harmony::FORM,
        }
    }

    /// Whether the form's templates leave it to the system message to list the tools.
    pub(crate) fn is_unlisted(self) -> bool {
        matches!(self, Self::DeepSeek | Self::DeepSeekFenced)
    }

    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        let list = |marker| (Self::List(marker), has(marker));
        let signs = [
            (Self::MiniMax, has(minimax::FORM.open)),
            (Self::DeepSeekFenced, has(deepseek::FORM.open) && has(JSON_FENCE)),
            (Self::DeepSeek, has(deepseek::FORM.open)),
            (Self::Kimi, has(kimi::FORM.open)),
            (Self::Harmony, has("<|channel|>commentary") && has("functions.")),
            (Self::Xml, has(CALL) && has(xml::FUNCTION) && has(xml::PARAMETER)),
            (Self::Glm, has(CALL) && has(glm::KEY)),
            (Self::Tagged, has(CALL)),
            (Self::Gemma, has("<|tool_call>call:")),
            (Self::Dsml, has(dsml::TOKEN) && has("tool_calls>")),
            // Most LFM2 templates list the tools and never write a call.
            (Self::Python, has(python::FORM.open) || has("List of tools: ")),
            (Self::Bare, has("<|start_header_id|>") && has("\"parameters\": ")),
            list("<|tool_call|>"),
            (Self::Mistral, has(mistral::FORM.open) && has(mistral::ARGS)),
            list(mistral::FORM.open),
        ];
        signs.into_iter().find_map(|(format, found)| found.then_some(format))
    }

    /// Calls as the model would have written them, from their names, ids and arguments. `quote` is applied to all
    /// but the markers.
    pub(crate) fn write(self, calls: &[(&str, Option<&str>, Value)], quote: &dyn Fn(&str) -> String) -> String {
        // A call of Harmony's cannot stand inside a message.
        let Form { open, close, .. } = if self == Self::Harmony { Self::Tagged } else { self }.form();
        let close = close.unwrap_or_default();
        let call = |(name, id, arguments): &(&str, Option<&str>, Value)| match self {
            Self::Python => quote(&python::write(name, arguments)),
            Self::Mistral => mistral::write(&quote(name), *id, &quote(&arguments.to_string())),
            Self::DeepSeek | Self::DeepSeekFenced => {
                deepseek::write(&quote(name), &quote(&arguments.to_string()), self == Self::DeepSeekFenced)
            }
            Self::Kimi => kimi::write(&quote(id.unwrap_or(name)), &quote(&arguments.to_string())),
            _ => quote(&format!("{{\"name\": {}, \"arguments\": {arguments}}}", json!(name))),
        };
        let calls: Vec<String> = calls.iter().map(call).collect();
        match self {
            Self::Python => format!("{open}[{}]{close}", calls.join(", ")),
            Self::List(_) => format!("{open}[{}]", calls.join(", ")),
            Self::Mistral => calls.concat(),
            Self::DeepSeek | Self::Kimi => [open, &calls.concat(), close].concat(),
            Self::DeepSeekFenced => [open, &calls.join("\n"), close].concat(),
            Self::Bare => calls.join("\n"),
            _ => format!("{open}\n{}\n{close}", calls.join(&format!("\n{close}\n{open}\n"))),
        }
    }
}
