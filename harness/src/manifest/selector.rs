//! Picks arms by their settings.

use super::source::readings;
use crate::table::{Table, shown};
use serde::Deserialize;
use serde_json::Value;

/// Keys, each with the value or values that an arm must have. A name, or a list of names, stands for `{ arm = ... }`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Selector(pub Table);

impl TryFrom<Value> for Selector {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Object(table) => Ok(Self(table)),
            Value::String(_) | Value::Array(_) => Ok(Self(Table::from_iter([("arm".to_owned(), value)]))),
            _ => Err("expected an arm's name, or a table such as { kv = \"f16\" }"),
        }
    }
}

impl Selector {
    /// Whether an arm with these settings is picked.
    pub fn matches(&self, settings: &Table) -> bool {
        self.0.iter().all(|(key, wanted)| {
            settings.get(key).is_some_and(|value| listed(wanted).iter().any(|wanted| same(wanted, value)))
        })
    }

    /// Its value of `model`, if that asks for the largest.
    pub fn largest(&mut self) -> Option<&mut Value> {
        self.0.get_mut("model").filter(|model| model.as_str().is_some_and(|name| name.eq_ignore_ascii_case("largest")))
    }

    /// Whether it is this one word, which has a meaning of its own as the value of `against`.
    pub fn is_word(&self, word: &str) -> bool {
        self.0.len() == 1 && self.0.get("arm").and_then(Value::as_str).is_some_and(|arm| arm.eq_ignore_ascii_case(word))
    }
}

/// A list's items, or a lone value as a list of one.
pub fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn same(a: &Value, b: &Value) -> bool {
    let plain = |value: &Value| readings(value).first().map_or_else(|| shown(value), shown).replace("fp", "f");
    plain(a) == plain(b)
}
