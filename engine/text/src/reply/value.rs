//! An argument's value as JSON, with the type that the tool's schema asks for.

use std::collections::{BTreeSet, HashSet};
use std::ptr;

use serde_json::Value;

/// The JSON types that a schema allows. There are none if it does not say.
#[derive(Debug, Default)]
pub(super) struct Types(BTreeSet<String>);

impl Types {
    /// Those of one of a tool's parameters.
    pub fn of(parameters: &Value, key: &str) -> Self {
        const MAX_DEPTH: usize = 3;
        // References may lead to one part by very many ways, so each is read once.
        let (mut types, mut seen) = (BTreeSet::new(), HashSet::new());
        let mut level = vec![&parameters["properties"][key]];
        for _ in 0..=MAX_DEPTH {
            for schema in std::mem::take(&mut level).into_iter().filter(|&schema| seen.insert(ptr::from_ref(schema))) {
                let list = |key: &str| schema[key].as_array().into_iter().flatten();
                let declared = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
                let implied = list("enum").chain(schema.get("const")).map(type_name);
                types.extend(declared.map(|name| name.replace("integer", "number")).chain(implied.map(str::to_owned)));
                let target = schema["$ref"].as_str().and_then(|path| parameters.pointer(path.strip_prefix('#')?));
                level.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")).chain(target));
            }
        }
        Self(types)
    }

    fn allow(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(name)
    }

    fn only_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| name == "string")
    }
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

/// What the model said of a value's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Written {
    /// Nothing: only the schema tells the string `42` from the number.
    Bare,
    String,
    Literal,
}

/// A value whose text arrives in pieces. Strings stream; other values are held until they are whole.
#[derive(Debug)]
pub(super) struct Pending {
    types: Types,
    written: Written,
    held: Option<String>,
}

impl Pending {
    pub fn open(types: Types, written: Written, json: &mut String) -> Self {
        let streams = match written {
            Written::Bare => types.only_string(),
            Written::String => types.allow("string"),
            Written::Literal => false,
        };
        json.extend(streams.then_some('"'));
        Self { types, written, held: (!streams).then(String::new) }
    }

    pub fn push(&mut self, piece: &str, json: &mut String) {
        match &mut self.held {
            Some(held) => held.push_str(piece),
            None => {
                let quoted = Value::from(piece).to_string();
                json.push_str(&quoted[1..quoted.len() - 1]);
            }
        }
    }

    pub fn close(&self, json: &mut String) {
        match &self.held {
            Some(held) => json.push_str(&self.typed(held).to_string()),
            None => json.push('"'),
        }
    }

    /// Text that is not a value of an allowed type stays a string, for the tool to judge.
    fn typed(&self, text: &str) -> Value {
        // Templates show earlier calls with Python's spellings, and models follow them.
        let spelled = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let fits = |value: &Value| match (value, self.written) {
            (Value::String(_) | Value::Null, Written::Literal) => true,
            (Value::String(_), _) => false,
            _ => self.types.allow(type_name(value)),
        };
        serde_json::from_str(spelled).ok().filter(fits).unwrap_or(text.into())
    }
}

/// Writes a key of an object, up to its value.
pub(super) fn write_key(key: &str, json: &mut String) {
    json.extend([&Value::from(key).to_string(), ":"]);
}

/// Following every way would read 400 million parts.
#[test]
fn a_schema_that_refers_to_itself_is_read_once() {
    let parts = vec![serde_json::json!({ "type": "string", "$ref": "#/properties/a" }); 20_000];
    assert!(Types::of(&serde_json::json!({ "properties": { "a": { "anyOf": parts } } }), "a").only_string());
}
