//! The parameters of a call in Qwen's XML form, turned into a JSON object.
//!
//! Values are written bare, so only the tool's schema tells the string `42` from the number. Strings stream; other
//! values are held until they are whole.

use serde_json::Value;

use super::{Ahead, CALL_END, Delta, Progress, ahead};
use crate::stream::before_partial;

pub(super) const FUNCTION: &str = "<function=";
pub(super) const PARAMETER: &str = "<parameter=";
const FUNCTION_END: &str = "</function>";
const PARAMETER_END: &str = "</parameter>";
const AFTER_PARAMETER: [&str; 3] = [PARAMETER, FUNCTION_END, CALL_END];
const MAX_NAME_BYTES: usize = 256;

/// What follows `<function=` or `<parameter=`.
pub(super) enum Name<'a> {
    /// The name, and the length up to and including its `>`.
    Whole(&'a str, usize),
    Unsure,
    Invalid,
}

pub(super) fn name(text: &str, ended: bool) -> Name<'_> {
    match text.bytes().take(MAX_NAME_BYTES).position(|byte| b">\n<".contains(&byte)) {
        Some(end) if text[end..].starts_with('>') => Name::Whole(text[..end].trim(), end + 1),
        None if !ended && text.len() < MAX_NAME_BYTES => Name::Unsure,
        _ => Name::Invalid,
    }
}

#[derive(Debug)]
pub(super) struct XmlCall {
    schema: Value,
    opened: bool,
    parameter: Option<Parameter>,
}

#[derive(Debug)]
struct Parameter {
    types: Vec<String>,
    /// `None` for a string, which streams.
    held: Option<String>,
    /// The line break after the opening tag may still come.
    fresh: bool,
}

impl XmlCall {
    pub fn new(schema: Value) -> Self {
        Self { schema, opened: false, parameter: None }
    }

    /// Reads on from `text`, and removes what it has read.
    pub fn read(&mut self, text: &mut String, ended: bool, deltas: &mut Vec<Delta>) -> Progress {
        let mut json = String::new();
        let progress = self.convert(text, ended, &mut json);
        if !json.is_empty() {
            deltas.push(Delta::Arguments(json));
        }
        progress
    }

    fn convert(&mut self, text: &mut String, ended: bool, json: &mut String) -> Progress {
        loop {
            if let Some(parameter) = &mut self.parameter {
                if !parameter.read(text, ended, json) {
                    // The JSON stays open, so that nobody runs a call with half a value.
                    return if ended { Progress::Done } else { Progress::Waiting };
                }
                self.parameter = None;
            }
            text.drain(..text.len() - text.trim_start().len());
            match ahead(text, &AFTER_PARAMETER, ended) {
                Ahead::Unsure => return Progress::Waiting,
                Ahead::Marker(PARAMETER) => match name(&text[PARAMETER.len()..], ended) {
                    Name::Unsure => return Progress::Waiting,
                    Name::Invalid => return Progress::Done,
                    Name::Whole(key, length) => {
                        self.open(key, json);
                        text.drain(..PARAMETER.len() + length);
                        continue;
                    }
                },
                Ahead::Marker(end) => drop(text.drain(..end.len())),
                Ahead::Other => {}
            }
            json.push_str(if self.opened { "}" } else { "{}" });
            return Progress::Done;
        }
    }

    fn open(&mut self, key: &str, json: &mut String) {
        let mut types = Vec::new();
        collect_types(&self.schema["properties"][key], &self.schema, 0, &mut types);
        let streams = !types.is_empty() && types.iter().all(|name| name == "string");
        let (before, after) = (if self.opened { "," } else { "{" }, if streams { ":\"" } else { ":" });
        json.extend([before, &Value::from(key).to_string(), after]);
        self.opened = true;
        self.parameter = Some(Parameter { types, held: (!streams).then(String::new), fresh: true });
    }
}

impl Parameter {
    /// Returns whether the value is complete.
    fn read(&mut self, text: &mut String, ended: bool, json: &mut String) -> bool {
        if !text.is_empty() && std::mem::take(&mut self.fresh) && text.starts_with('\n') {
            text.remove(0);
        }
        let (length, closed) = value_end(text, ended);
        let piece = text[..length].strip_suffix('\n').unwrap_or(&text[..length]);
        match &mut self.held {
            Some(held) => held.push_str(piece),
            None => {
                let quoted = Value::from(piece).to_string();
                json.push_str(&quoted[1..quoted.len() - 1]);
            }
        }
        let read = match (closed, ended) {
            (true, _) => length + PARAMETER_END.len(),
            (false, true) => text.len(),
            (false, false) => piece.len(),
        };
        text.drain(..read);
        match &self.held {
            Some(held) if closed => json.push_str(&typed(held, &self.types).to_string()),
            None if closed => json.push('"'),
            _ => {}
        }
        closed
    }
}

/// How much of `text` is surely the value, and whether the closing tag follows. A value may itself contain that
/// tag, so one counts only before another tag of the call.
fn value_end(text: &str, ended: bool) -> (usize, bool) {
    for (at, _) in text.match_indices(PARAMETER_END) {
        match ahead(text[at + PARAMETER_END.len()..].trim_start(), &AFTER_PARAMETER, false) {
            Ahead::Marker(_) => return (at, true),
            Ahead::Unsure => return (at, ended),
            Ahead::Other => {}
        }
    }
    (before_partial(text, PARAMETER_END), false)
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The JSON types that `schema` allows. None are found if it does not say.
fn collect_types(schema: &Value, root: &Value, depth: usize, types: &mut Vec<String>) {
    const MAX_DEPTH: usize = 3;
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let declared = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
    let implied = list("enum").chain(schema.get("const")).map(type_name);
    types.extend(declared.map(|name| name.replace("integer", "number")).chain(implied.map(str::to_owned)));
    let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    if depth < MAX_DEPTH {
        for part in list("anyOf").chain(list("oneOf")).chain(list("allOf")).chain(target) {
            collect_types(part, root, depth + 1, types);
        }
    }
}

/// Text that is not a value of an allowed type stays a string, for the tool to judge.
fn typed(text: &str, types: &[String]) -> Value {
    // Templates show earlier calls with Python's spellings, and models follow them.
    let spelled = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let allowed = |value: &Value| types.is_empty() || types.iter().any(|name| name == type_name(value));
    serde_json::from_str(spelled)
        .ok()
        .filter(|value: &Value| !value.is_string() && allowed(value))
        .unwrap_or(text.into())
}
