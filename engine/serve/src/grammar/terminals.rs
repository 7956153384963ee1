//! Text and patterns, as Lark writes them.

use serde_json::Value;

/// Lark's strings are JSON's.
pub(super) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", llguidance::regex_to_lark(pattern, ""))
}
