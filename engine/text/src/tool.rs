//! Tools, and calls of them.

use serde_json::Value;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Arguments that do not fit the schema make no call.
    pub strict: bool,
    /// It is described where a message [loads it](crate::Message::loaded_tools), so the prompt's start stays the same.
    pub deferred: bool,
    /// A Lark grammar for its only argument, a string. The server enforces it in forms that write strings unescaped.
    pub grammar: Option<String>,
}

impl Tool {
    /// A function whose arguments follow the JSON schema `parameters`.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        let (name, description) = (name.into(), description.into());
        Self { name, description, parameters, strict: false, deferred: false, grammar: None }
    }
}

/// A call of a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Pairs the call with its result. A parsed call has none yet.
    pub id: Option<String>,
    /// The tool's name.
    pub name: String,
    /// A JSON object as text. It is incomplete if the generation was cut short.
    pub arguments: String,
}

impl ToolCall {
    /// A call whose `arguments` are a JSON object as text.
    pub fn new(id: Option<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id, name: name.into(), arguments: arguments.into() }
    }
}

/// The name of a value's type in a JSON schema.
pub fn json_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
