//! The `tojson` filter.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::{budget, invalid, printed};

const MAX_BYTES: usize = 64 << 20;

/// Python's `json.dumps` without `ensure_ascii`. Jinja's own filter escapes for HTML, which no model was trained on.
pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    budget::charge(state, value)?;
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let mut json = String::new();
    Dump { indent: indent.map(|width| width.min(16)), comma, colon, sort_keys }.write(value, 0, &mut json)?;
    state.consume_fuel(json.len() as u64 / 16)?;
    Ok(json)
}

struct Dump<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
}

impl Dump<'_> {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        if json.len() > MAX_BYTES {
            return Err(invalid("the value is too large for tojson"));
        }
        let string = |value: &Value| serde_json::Value::String(value.to_string()).to_string();
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => json.push_str("null"),
            ValueKind::Bool => json.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => json.push_str(&printed(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                self.nested(['[', ']'], value.try_iter()?, depth, json, |item, json| {
                    self.write(item, depth + 1, json)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.nested(['{', '}'], keys.into_iter(), depth, json, |key, json| {
                    json.extend([&string(key), self.colon]);
                    self.write(&value.get_item(key)?, depth + 1, json)
                })?;
            }
            _ => json.push_str(&string(value)),
        }
        Ok(())
    }

    fn nested(
        &self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        json: &mut String,
        write: impl Fn(&Value, &mut String) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let line = |depth: usize| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        json.push(open);
        let mut empty = true;
        for item in items {
            json.extend([if empty { "" } else { self.comma }, &line(depth + 1)]);
            write(&item, json)?;
            empty = false;
        }
        if !empty {
            json.push_str(&line(depth));
        }
        json.push(close);
        Ok(())
    }
}
