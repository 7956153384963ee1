//! Text on its way into and out of a model.
//!
//! A [`ChatTemplate`] and a [`Tokenizer`] turn a [`Chat`] into a [`Prompt`]. A [`TextStream`] turns generated tokens
//! back into valid UTF-8 that ends at a stop string, and a [`ReplyParser`] splits that into reasoning, answer and
//! tool calls while it arrives.

mod chat;
mod reply;
mod stream;
mod tokenizer;
mod tool;

pub use chat::{Chat, ChatTemplate, Effort, Message, Picture, Prompt, Role};
pub use reply::{Delta, OpenCall, Reasoning, ReasoningFormat, Reply, ReplyParser, ReplyStream, Syntax, ToolFormat};
pub use stream::TextStream;
pub use tokenizer::{Encode, Tokenizer};
pub use tool::{Tool, ToolCall, json_type};

/// An index into a model's vocabulary.
pub type Token = u32;

/// Why a chat cannot be rendered. It counts as bad input.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// The template does not compile, or fails on this chat.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// A file that should hold a template does not.
    #[error("this is no chat template: {0}")]
    NoTemplate(String),
    /// The chat asks for what cannot be done.
    #[error("{0}")]
    Chat(String),
}
