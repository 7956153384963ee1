//! Splits a model's reply into reasoning, answer and tool calls. The result does not depend on how the text is cut
//! into pieces.

mod call;
mod draft;
mod form;
mod forms;
mod literal;
mod output;
mod parser;
mod quoting;
mod scan;
mod schema;
mod stream;
mod tags;
mod value;

pub use self::forms::ToolFormat;
pub use self::parser::{OpenCall, ReplyParser};
pub use self::stream::ReplyStream;
use crate::ToolCall;

/// How the reply to a prompt is written: how it marks reasoning and calls of tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Syntax {
    /// Whether it starts with reasoning.
    #[doc(hidden)]
    pub reasoning: Reasoning,
    /// How it marks reasoning.
    #[doc(hidden)]
    pub thoughts: ReasoningFormat,
    /// How it calls tools.
    #[doc(hidden)]
    pub tools: ToolFormat,
}

impl Syntax {
    /// A syntax that no template was asked for.
    #[doc(hidden)]
    pub fn new(reasoning: Reasoning, thoughts: ReasoningFormat, tools: ToolFormat) -> Self {
        Self { reasoning, thoughts, tools }
    }

    /// The markers that the parser must see, even where they are control tokens.
    pub fn markers(self) -> Vec<&'static str> {
        let form = self.tools.form();
        let headers = if self.thoughts == ReasoningFormat::Harmony { &forms::harmony::TOKENS[..] } else { &[] };
        let calls = [form::CALL, form::CALL_END, form.open];
        [&self.thoughts.tags(), headers, &calls, form.close.as_slice(), form.tokens].concat()
    }
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// It starts with the answer.
    Off,
    /// The model may open reasoning.
    Optional,
    /// The prompt has opened it.
    Open,
}

/// How a model marks its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasoningFormat {
    /// From `<think>` to `</think>`, at the start of the reply.
    Think,
    /// Gemma 4: from `<|channel>thought` to `<channel|>`, anywhere in the reply.
    Channel,
    /// Mistral: from `[THINK]` to `[/THINK]`, at the start of the reply.
    Brackets,
    /// gpt-oss: the messages in the channel `analysis`.
    Harmony,
}

impl ReasoningFormat {
    /// The tokens that open and close reasoning.
    pub fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Think => ["<think>", "</think>"],
            Self::Channel => ["<|channel>", "<channel|>"],
            Self::Brackets => ["[THINK]", "[/THINK]"],
            Self::Harmony => ["<|channel|>analysis<|message|>", "<|end|>"],
        }
    }

    /// What may follow the opening token, and is no part of the reasoning.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Think | Self::Brackets | Self::Harmony => "",
            Self::Channel => "thought",
        }
    }

    /// What a model writes before its reasoning.
    pub(crate) fn opening(self) -> String {
        [self.tags()[0], self.label(), if matches!(self, Self::Think | Self::Channel) { "\n" } else { "" }].concat()
    }

    /// What a model writes before its answer, once any reasoning is closed.
    pub(crate) fn before_answer(self, reasoned: bool) -> &'static str {
        match self {
            Self::Harmony if reasoned => "<|start|>assistant<|channel|>final<|message|>",
            Self::Harmony => "<|channel|>final<|message|>",
            _ => "",
        }
    }

    pub(crate) fn of_template(source: &str) -> Option<Self> {
        // Harmony's closing tag ends every message, in other templates too.
        let named = |format: &Self| format.tags().iter().any(|tag| source.contains(tag));
        let harmony = source.contains(Self::Harmony.tags()[0]).then_some(Self::Harmony);
        harmony.or_else(|| [Self::Channel, Self::Brackets, Self::Think].into_iter().find(named))
    }

    /// How the reply to this prompt starts.
    pub(crate) fn after(self, prompt: &str) -> Reasoning {
        let [open, close] = self.tags();
        match prompt.trim_end() {
            text if text.strip_suffix(self.label()).is_some_and(|text| text.ends_with(open)) => Reasoning::Open,
            text if text.ends_with(close) => Reasoning::Off,
            _ => Reasoning::Optional,
        }
    }
}

/// The next piece of a reply. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
#[non_exhaustive]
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
