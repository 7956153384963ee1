//! A conversation, in no protocol's shape.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::Effort;
use crate::{Tool, ToolCall};

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions. OpenAI also calls this role `developer`.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

impl Role {
    /// The role that clients call `name`.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "system" | "developer" => Some(Self::System),
            "user" => Some(Self::User),
            "assistant" => Some(Self::Assistant),
            "tool" | "function" => Some(Self::Tool),
            _ => None,
        }
    }

    /// The name that templates know.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// Its images, in order, each at an offset in the text's bytes.
    pub pictures: Vec<Picture>,
    /// What the assistant thought before it answered.
    pub reasoning: Option<String>,
    /// The calls that the assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// Tells apart several who speak in one role.
    pub name: Option<String>,
    /// The names of [deferred](Tool::deferred) tools that are described at its end.
    pub loaded_tools: Vec<String>,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            pictures: Vec::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
            loaded_tools: Vec::new(),
        }
    }

    /// Instructions.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A question.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// An answer.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }
}

/// An image, and its place among the bytes of a text or the tokens of a prompt.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Picture {
    /// How many bytes or tokens come before it.
    pub at: usize,
    /// The bytes of a PNG or JPEG file.
    pub file: Arc<[u8]>,
}

impl Picture {
    /// An image at a place.
    pub fn new(at: usize, file: impl Into<Arc<[u8]>>) -> Self {
        Self { at, file: file.into() }
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "an image of {} bytes at {}", self.file.len(), self.at)
    }
}

/// All that a template renders.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chat {
    /// The conversation. If the assistant's text comes last, the model continues that text.
    pub messages: Vec<Message>,
    /// The functions on offer.
    pub tools: Vec<Tool>,
    /// Switches reasoning on or off, in models that have it. `None` follows the effort, and is on without one.
    pub enable_thinking: Option<bool>,
    /// How hard to reason. `None` leaves the choice to the template.
    pub reasoning_effort: Option<Effort>,
    /// With `Some(false)`, the prompt does not open the assistant's turn.
    pub add_generation_prompt: Option<bool>,
    /// With `Some(false)`, a last message of the assistant is a finished turn.
    pub continue_final_message: Option<bool>,
    /// Further variables for the template, such as `preserve_thinking`.
    pub arguments: Map<String, Value>,
}

impl From<Vec<Message>> for Chat {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}
