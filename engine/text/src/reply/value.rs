//! An argument's value as JSON, with the type that the tool's schema asks for.

use serde_json::Value;

use super::schema::Types;

/// What the model said of a value's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Written {
    /// Nothing: only the schema tells the string `42` from the number.
    Bare,
    String,
    Literal,
}

impl Written {
    fn is_string(self, types: &Types) -> bool {
        match self {
            Self::Bare => types.only_string(),
            Self::String => types.allow("string"),
            Self::Literal => false,
        }
    }
}

/// Text that is not a value of an allowed type stays a string, for the tool to judge. A number keeps its digits.
pub(super) fn write(text: &str, types: &Types, written: Written, json: &mut String) {
    // Templates show earlier calls with Python's spellings, and models follow them.
    let spelled = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let fits = |value: Value| match (&value, written) {
        (Value::String(_) | Value::Null, Written::Literal) => true,
        (Value::String(_), _) => false,
        _ => types.allow_value(&value),
    };
    if !written.is_string(types) && serde_json::from_str(spelled).is_ok_and(fits) {
        json.push_str(spelled);
    } else {
        json.push_str(&Value::from(text).to_string());
    }
}

/// Writes what is certain of a value that has not ended: the start of a string, and nothing of any other.
pub(super) fn write_start(text: &str, types: &Types, written: Written, json: &mut String) {
    if written.is_string(types) {
        json.push_str(&Value::from(text).to_string());
        json.pop();
    }
}
