//! A grammar can only treat `oneOf` as `anyOf`. That is right where no value fits two of its branches.

use serde_json::Value;
use strata_text::json_type;

use super::keywords::{list, target};
use super::work::Work;

const MAX_DEPTH: usize = 16;

/// False if the schema has no `oneOf`, or its branches are sure to exclude each other.
pub(super) fn may_overlap(schema: &Value, root: &Value, work: &mut Work) -> Result<bool, String> {
    let (branches, mut proof) = (list(schema, "oneOf"), Proof { root, work });
    for (at, a) in branches.iter().enumerate() {
        for b in &branches[..at] {
            if !proof.apart(a, b, schema, 0)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

struct Proof<'a> {
    root: &'a Value,
    work: &'a mut Work,
}

impl Proof<'_> {
    /// Whether no value that fits `around` fits both.
    fn apart(&mut self, a: &Value, b: &Value, around: &Value, depth: usize) -> Result<bool, String> {
        self.work.spend(
            1 + (choices(a).len() * choices(b).len().max(1) + list(a, "required").len() + list(b, "required").len())
                as u64
                / 8,
        )?;
        if *a == false || *b == false {
            return Ok(true);
        }
        if depth > MAX_DEPTH || !a.is_object() || !b.is_object() {
            return Ok(false);
        }
        for (a, b) in [(a, b), (b, a)] {
            for part in list(a, "allOf").iter().chain(target(a, self.root)) {
                if self.apart(part, b, around, depth + 1)? {
                    return Ok(true);
                }
            }
            let branches = [list(a, "anyOf"), list(a, "oneOf")].into_iter().find(|branches| !branches.is_empty());
            if let Some(branches) = branches
                && branches
                    .iter()
                    .try_fold(true, |all, part| Ok::<_, String>(all && self.apart(part, b, around, depth + 1)?))?
            {
                return Ok(true);
            }
            if !choices(a).is_empty() && choices(a).iter().all(|choice| excludes(b, choice)) {
                return Ok(true);
            }
        }
        for name in ["null", "boolean", "number", "string", "array", "object"] {
            let apart = match name {
                _ if ![a, b, around].iter().all(|schema| allows(schema, name)) => true,
                "number" => below(a, b) || below(b, a),
                "string" => shorter(a, b, "maxLength", "minLength"),
                "array" => shorter(a, b, "maxItems", "minItems"),
                "object" => self.objects_apart(a, b, around, depth)?,
                _ => false,
            };
            if !apart {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn objects_apart(&mut self, a: &Value, b: &Value, around: &Value, depth: usize) -> Result<bool, String> {
        for key in [a, b, around].iter().flat_map(|schema| list(schema, "required")).filter_map(Value::as_str) {
            let [a, b] = [a, b].map(|schema| {
                let further = schema.get("patternProperties").map_or(&schema["additionalProperties"], |_| &Value::Null);
                schema["properties"].get(key).unwrap_or(further)
            });
            if self.apart(a, b, &Value::Null, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn choices(schema: &Value) -> &[Value] {
    schema.get("const").map_or(list(schema, "enum"), std::slice::from_ref)
}

/// Whether a value of this type may fit. Integers count as numbers.
fn allows(schema: &Value, name: &str) -> bool {
    let declared = |it: &Value| *it == name || (name == "number" && *it == "integer");
    schema.get("type").is_none_or(|types| declared(types) || list(schema, "type").iter().any(declared))
}

fn excludes(schema: &Value, value: &Value) -> bool {
    let same = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
    let only = serde_json::json!({ "minimum": value.as_f64(), "maximum": value.as_f64() });
    let unlisted = !choices(schema).is_empty() && !choices(schema).iter().any(same);
    !allows(schema, json_type(value)) || unlisted || below(schema, &only) || below(&only, schema)
}

/// Whether all numbers that fit `a` are less than all that fit `b`.
fn below(a: &Value, b: &Value) -> bool {
    let bounds =
        |schema: &Value, keys: [&str; 2]| [0, 1].map(|at| schema[keys[at]].as_f64().map(|bound| (bound, at == 1)));
    let (tops, bottoms) = (bounds(a, ["maximum", "exclusiveMaximum"]), bounds(b, ["minimum", "exclusiveMinimum"]));
    tops.into_iter().flatten().any(|(top, open)| {
        bottoms.into_iter().flatten().any(|(bottom, also_open)| top < bottom || (top == bottom && (open || also_open)))
    })
}

fn shorter(a: &Value, b: &Value, most: &str, least: &str) -> bool {
    [(a, b), (b, a)]
        .iter()
        .any(|(a, b)| a[most].as_u64().zip(b[least].as_u64()).is_some_and(|(most, least)| most < least))
}
