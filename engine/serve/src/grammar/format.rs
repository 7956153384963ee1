//! The formats that a request can ask for.

use serde_json::Value;

/// What the answer must be.
#[derive(Clone, Debug)]
pub enum Format {
    Schema(Value),
    Choice(Vec<String>),
    Regex(String),
    /// GBNF or Lark.
    Grammar(String),
}
