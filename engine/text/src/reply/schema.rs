//! What the parser asks of a tool's JSON schema.

use std::collections::{BTreeSet, HashSet};
use std::ptr;

use serde_json::Value;

use crate::json_type;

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
                let implied = list(schema, "enum").chain(schema.get("const")).map(json_type);
                types.extend(
                    declared(schema).map(|name| name.replace("integer", "number")).chain(implied.map(str::to_owned)),
                );
                level.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| list(schema, key)));
                level.extend(target(schema, parameters));
            }
        }
        Self(types)
    }

    pub fn allow(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(name)
    }

    pub fn allow_value(&self, value: &Value) -> bool {
        self.allow(json_type(value))
    }

    pub fn only_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| name == "string")
    }
}

/// Whether a value fits a schema, by the keywords for types, choices, keys, bounds and sizes.
pub(super) fn fits(value: &Value, schema: &Value) -> bool {
    Check { root: schema, steps_left: 1 << 20 }.fits(value, schema, 0)
}

struct Check<'a> {
    root: &'a Value,
    /// References may go round, or double at each step. What lies beyond the limits is taken to fit.
    steps_left: usize,
}

impl Check<'_> {
    fn fits(&mut self, value: &Value, schema: &Value, depth: usize) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1 + list(schema, "enum").len());
        if !schema.is_object() || depth > 200 || self.steps_left == 0 {
            return *schema != false;
        }
        let whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let same = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
        let within = |least: &str, most: &str, size: f64| {
            schema[least].as_f64().is_none_or(|least| size >= least)
                && schema[most].as_f64().is_none_or(|most| size <= most)
        };
        let root = self.root;
        let mut fits = |value: &Value, schema: &Value| self.fits(value, schema, depth + 1);
        let own = match value {
            Value::Number(number) => number.as_f64().is_some_and(|number| {
                within("minimum", "maximum", number)
                    && schema["exclusiveMinimum"].as_f64().is_none_or(|bound| number > bound)
                    && schema["exclusiveMaximum"].as_f64().is_none_or(|bound| number < bound)
            }),
            Value::String(text) => within("minLength", "maxLength", text.chars().count() as f64),
            Value::Array(items) => {
                let of = |at: usize| schema["prefixItems"].get(at).unwrap_or(&schema["items"]);
                within("minItems", "maxItems", items.len() as f64)
                    && (0..items.len()).all(|at| fits(&items[at], of(at)))
            }
            Value::Object(map) => {
                let further = schema.get("patternProperties").map_or(&schema["additionalProperties"], |_| &Value::Null);
                list(schema, "required").filter_map(Value::as_str).all(|key| map.contains_key(key))
                    && map.iter().all(|(key, item)| fits(item, schema["properties"].get(key).unwrap_or(further)))
            }
            _ => true,
        };
        own && (schema.get("type").is_none()
            || declared(schema).any(|name| name == json_type(value) || (name == "integer" && whole)))
            && schema.get("const").is_none_or(same)
            && (schema.get("enum").is_none() || list(schema, "enum").any(same))
            && list(schema, "allOf").chain(target(schema, root)).all(|part| fits(value, part))
            && ["anyOf", "oneOf"]
                .iter()
                .all(|key| schema.get(key).is_none() || list(schema, key).any(|part| fits(value, part)))
    }
}

fn list<'a>(schema: &'a Value, key: &str) -> std::slice::Iter<'a, Value> {
    schema[key].as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn declared(schema: &Value) -> impl Iterator<Item = &str> {
    list(schema, "type").chain([&schema["type"]]).filter_map(Value::as_str)
}

fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// Following every way would read 400 million parts, and never end.
#[test]
fn a_schema_that_refers_to_itself_takes_bounded_work() {
    let parts = vec![serde_json::json!({ "type": "string", "$ref": "#/properties/a" }); 20_000];
    let schema = serde_json::json!({ "properties": { "a": { "allOf": parts } } });
    assert!(Types::of(&schema, "a").only_string());
    assert!(fits(&serde_json::json!({ "a": "" }), &schema) && !fits(&serde_json::json!({ "a": 1 }), &schema));
}
