//! Makes a JSON schema fit for llguidance, whose own limits do not bound all of its work.

use std::collections::HashSet;
use std::ptr;

use serde_json::{Map, Value};

use super::keywords::{list, target};
use super::overlap;
use super::work::{MAX_WORK, Work};

/// Bounds are narrowed to this, as llguidance cannot write out those of 64-bit numbers.
const MAX_BOUND: f64 = 9e18;
/// llguidance visits every remainder of a `multipleOf`. This bounds its digits, read as a whole number.
const MAX_DIVISOR: u64 = 10_000;
const MAX_DEPTH: usize = 200;

/// Keywords that say nothing about which values fit.
pub(super) const ANNOTATIONS: [&str; 6] = ["description", "title", "default", "examples", "$schema", "$comment"];
pub(super) const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Keywords that hold schemas by name, and those that hold one or a list.
const NAMED: [&str; 2] = ["properties", "patternProperties"];
const NESTED: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
const COMBINED: [&str; 3] = ["anyOf", "oneOf", "allOf"];
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

/// How much of a schema is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    /// All, or the request is refused.
    Exact,
    /// Each keyword that can be. Tools come from many authors, and a call is better than none.
    Lenient,
    /// Types, keys and choices.
    Shape,
    /// Any object.
    Nothing,
}

pub(super) fn prepared(schema: &Value, hold: Hold) -> Value {
    let mut schema = if hold == Hold::Nothing { Value::Object(Map::new()) } else { schema.clone() };
    prepare(&mut schema, hold);
    schema
}

fn prepare(schema: &mut Value, hold: Hold) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|key, value| match (key.as_str(), hold) {
        (_, Hold::Exact) => true,
        (key, _) if ANNOTATIONS.contains(&key) => false,
        ("pattern", Hold::Lenient) => value.as_str().and_then(regex).is_some(),
        ("multipleOf", Hold::Lenient) => divisor(value).is_some(),
        (_, Hold::Lenient) => true,
        (key, _) => {
            [&["type", "required", "enum", "const", "$ref", "properties"][..], &DEFINITIONS, &NESTED, &COMBINED]
                .concat()
                .contains(&key)
        }
    });
    for (key, value) in schema {
        let key = key.as_str();
        match value {
            Value::Number(bound) if BOUNDS.contains(&key) => {
                let widest = if key.ends_with("aximum") { MAX_BOUND } else { -MAX_BOUND };
                if bound.as_f64().is_some_and(|bound| bound / widest > 1.0) {
                    *value = widest.into();
                }
            }
            Value::Object(named) if NAMED.contains(&key) || DEFINITIONS.contains(&key) => {
                named.values_mut().for_each(|part| prepare(part, hold));
            }
            _ if !NESTED.contains(&key) && !COMBINED.contains(&key) => {}
            Value::Array(parts) => parts.iter_mut().for_each(|part| prepare(part, hold)),
            part => prepare(part, hold),
        }
    }
}

/// A `pattern` as a regular expression for the whole string, unless it looks around or refers back.
pub(super) fn regex(pattern: &str) -> Option<String> {
    use regex_syntax::hir::{Hir, HirKind, Look};
    fn whole(hir: &Hir) -> Option<String> {
        let parts = match hir.kind() {
            HirKind::Alternation(branches) => {
                return Some(branches.iter().map(whole).collect::<Option<Vec<_>>>()?.join("|"));
            }
            HirKind::Capture(group) => return whole(&group.sub),
            HirKind::Concat(parts) => parts.as_slice(),
            _ => std::slice::from_ref(hir),
        };
        let (before, parts) =
            parts.strip_prefix(&[Hir::look(Look::Start)]).map_or(("(?s:.*)", parts), |rest| ("", rest));
        let (after, parts) = parts.strip_suffix(&[Hir::look(Look::End)]).map_or(("(?s:.*)", parts), |rest| ("", rest));
        let middle = Hir::concat(parts.to_vec());
        middle.properties().look_set().is_empty().then(|| format!("{before}(?:{middle}){after}"))
    }
    whole(&regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw")).ok().filter(|_| pattern.len() <= 4096)?)
}

/// The digits of a `multipleOf`, if it can be enforced.
fn divisor(step: &Value) -> Option<u64> {
    let step = step.as_f64()?;
    let digits =
        std::iter::successors(Some(step), |scaled| Some(scaled * 10.0)).take(9).find(|it| it.fract() == 0.0)?;
    Some(digits as u64).filter(|digits| (1..=MAX_DIVISOR).contains(digits))
}

impl Work {
    /// Pays for a schema, or says why it is refused. With `exclusive`, no value may fit two branches of a `oneOf`.
    pub fn admit(&mut self, root: &Value, exclusive: bool) -> Result<(), String> {
        let mut walk = Walk {
            work: self,
            root,
            exclusive,
            targets: vec![root],
            seen: HashSet::from([ptr::from_ref(root)]),
            inside: Vec::new(),
        };
        while let Some(schema) = walk.targets.pop() {
            walk.cost(schema, false)?;
        }
        Ok(())
    }
}

struct Walk<'a> {
    work: &'a mut Work,
    root: &'a Value,
    exclusive: bool,
    /// What references lead to, and has yet to be read.
    targets: Vec<&'a Value>,
    seen: HashSet<*const Value>,
    /// The schemas around the one at hand.
    inside: Vec<*const Value>,
}

#[derive(Clone, Copy)]
struct Cost {
    size: u64,
    /// The most alternatives at any place in it. Each gets a copy of a schema that is combined with this one.
    width: u64,
    /// A multiple of every divisor in it that may be combined with another.
    divisor: u64,
}

impl Cost {
    const LEAST: Self = Self { size: 1, width: 1, divisor: 1 };

    fn beside(self, other: Self) -> Self {
        Self {
            size: self.size + other.size,
            width: self.width.max(other.width),
            divisor: lcm(self.divisor, other.divisor),
        }
    }
}

fn lcm(a: u64, b: u64) -> u64 {
    let (mut common, mut rest) = (a, b);
    while rest > 0 {
        (common, rest) = (rest, common % rest);
    }
    (a / common).saturating_mul(b)
}

impl<'a> Walk<'a> {
    /// llguidance copies what a reference leads to where it is `combined` with another schema.
    fn cost(&mut self, schema: &'a Value, combined: bool) -> Result<Cost, String> {
        self.work.spend(1 + self.inside.len() as u64 / 8)?;
        let Some(keywords) = schema.as_object().filter(|_| !self.inside.contains(&ptr::from_ref(schema))) else {
            return Ok(Cost::LEAST);
        };
        if self.inside.len() > MAX_DEPTH {
            return Err(format!("its references are combined more than {MAX_DEPTH} deep"));
        }
        if self.exclusive && overlap::may_overlap(schema, self.root, self.work)? {
            return Err("a value may fit several branches of its `oneOf`; use `anyOf`, or tell them apart by a required `const`".into());
        }
        let applied = ["enum", "const", "$ref", "anyOf", "oneOf"].map(|key| keywords.contains_key(key));
        let neutral = [&ANNOTATIONS[..], &DEFINITIONS, &COMBINED, &["enum", "const", "$ref"]].concat();
        let plain = keywords.keys().any(|key| !neutral.contains(&key.as_str()));
        let count = applied.iter().chain([&plain]).filter(|&&has| has).count() + list(schema, "allOf").len();
        let combined = combined || count > 1;

        self.inside.push(schema);
        let mut parts = vec![self.own(schema, combined)?];
        for key in ["anyOf", "oneOf"] {
            let branches =
                list(schema, key).iter().map(|branch| self.cost(branch, combined)).collect::<Result<Vec<_>, _>>()?;
            let width = branches.iter().map(|branch| branch.width).sum();
            parts.extend(branches.into_iter().reduce(Cost::beside).map(|all| Cost { width, ..all }));
        }
        for part in list(schema, "allOf") {
            parts.push(self.cost(part, combined)?);
        }
        let choices = list(schema, "enum");
        parts.extend((!choices.is_empty()).then(|| Cost {
            size: size(&schema["enum"]),
            width: choices.len() as u64,
            divisor: 1,
        }));
        match target(schema, self.root) {
            Some(target) if combined => parts.push(self.cost(target, true)?),
            Some(target) => self.targets.extend(self.seen.insert(target).then_some(target)),
            None if applied[2] => return Err(format!("its `$ref` {} leads to nothing in it", schema["$ref"])),
            None => {}
        }
        self.inside.pop();

        let divisors = parts.iter().filter(|part| part.divisor > 1).count();
        let whole = parts.into_iter().try_fold(Cost { size: 0, ..Cost::LEAST }, |a, b| {
            let size = a.size.saturating_mul(b.width).saturating_add(b.size.saturating_mul(a.width));
            self.work.spend(size - a.size - b.size)?;
            Ok::<_, String>(Cost { size, width: a.width.saturating_mul(b.width).min(MAX_WORK), ..a.beside(b) })
        })?;
        if divisors > 1 && whole.divisor > MAX_DIVISOR {
            return Err(format!("its `multipleOf` keywords combine to more than {MAX_DIVISOR}"));
        }
        Ok(whole)
    }

    /// The keywords that combine nothing.
    fn own(&mut self, schema: &'a Value, combined: bool) -> Result<Cost, String> {
        let mut cost = Cost {
            size: ["const", "pattern", "required"].iter().filter_map(|&key| schema.get(key)).map(size).sum::<u64>() + 1,
            ..Cost::LEAST
        };
        if let Some(step) = schema.get("multipleOf") {
            let large = || format!("its `multipleOf` is {step}, and its digits may come to {MAX_DIVISOR} at most");
            cost.divisor = divisor(step).ok_or_else(large)?;
            self.work.spend(cost.divisor * 10)?;
        }
        self.work.spend(cost.size)?;
        let named = NAMED.iter().filter_map(|&key| schema[key].as_object()).flat_map(Map::values);
        let nested = NESTED.iter().filter_map(|&key| schema.get(key));
        for part in named.chain(nested.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice))) {
            cost = cost.beside(self.cost(part, combined)?);
        }
        Ok(cost)
    }
}

fn size(value: &Value) -> u64 {
    1 + match value {
        Value::String(text) => text.len() as u64 / 64,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(map) => map.values().map(size).sum(),
        _ => 0,
    }
}
