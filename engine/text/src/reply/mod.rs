//! Splits a model's reply into reasoning, answer and tool calls. The result does not depend on how the text is cut
//! into pieces.

mod json;
mod parser;
mod xml;

pub use self::parser::ReplyParser;
use crate::ToolCall;

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

/// How the reply to a prompt is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syntax {
    /// Whether it starts with reasoning.
    pub reasoning: Reasoning,
    /// How it calls tools.
    pub tools: ToolFormat,
}

impl Syntax {
    /// The markers that the parser must see, even where they are control tokens.
    pub fn markers(self) -> Vec<&'static str> {
        let mut markers = vec![THINK, THINK_END, CALL, CALL_END];
        if let ToolFormat::List(marker) = self.tools {
            markers.push(marker);
        }
        markers
    }
}

/// Whether a reply starts with reasoning, which ends at `</think>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// It starts with the answer.
    Off,
    /// The model may open reasoning with `<think>`.
    Optional,
    /// The prompt has opened it.
    Open,
}

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// Qwen: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
    Xml,
    /// Hermes: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`.
    Tagged,
    /// Granite 3 and Mistral: this marker, then a JSON list of such objects.
    List(&'static str),
    /// Llama 3: the whole answer is `{"name": ..., "parameters": ...}`.
    Bare,
}

impl ToolFormat {
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if has(CALL) && has(xml::FUNCTION) && has(xml::PARAMETER) {
            Some(Self::Xml)
        } else if has(CALL) && !has("<arg_key>") {
            Some(Self::Tagged)
        } else if has("<|start_header_id|>") && has("\"parameters\": ") {
            Some(Self::Bare)
        } else {
            ["<|tool_call|>", "[TOOL_CALLS]"].into_iter().find(|marker| has(marker) && !has("[ARGS]")).map(Self::List)
        }
    }
}

/// The next piece of a reply. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    /// More reasoning.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A call of the tool with this name starts.
    Call(String),
    /// More of the JSON arguments of the latest call.
    Arguments(String),
}

/// A whole reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// What the model thought.
    pub reasoning: String,
    /// What it said.
    pub text: String,
    /// What it called.
    pub calls: Vec<ToolCall>,
}

impl Extend<Delta> for Reply {
    fn extend<I: IntoIterator<Item = Delta>>(&mut self, deltas: I) {
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) => self.reasoning += &text,
                Delta::Text(text) => self.text += &text,
                Delta::Call(name) => self.calls.push(ToolCall { id: None, name, arguments: String::new() }),
                Delta::Arguments(text) => self.calls.last_mut().into_iter().for_each(|call| call.arguments += &text),
            }
        }
    }
}

/// What unread text starts with.
enum Ahead {
    Marker(&'static str),
    /// Only more text can tell.
    Unsure,
    Other,
}

/// Looks for `markers` at the start of `text`. `ended` says that no more text will come.
fn ahead(text: &str, markers: &[&'static str], ended: bool) -> Ahead {
    match markers.iter().find(|marker| text.starts_with(**marker)) {
        Some(marker) => Ahead::Marker(marker),
        None if !ended && markers.iter().any(|marker| marker.starts_with(text)) => Ahead::Unsure,
        None => Ahead::Other,
    }
}

/// The outcome of reading on in a call.
enum Progress {
    /// The call goes on.
    Waiting,
    Done,
    /// What began like a call is not one. This is the text that was taken.
    NotACall(String),
}
