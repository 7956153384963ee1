//! What one rendering may take. A template comes with the model's file, and is not trusted to end.
//!
//! MiniJinja charges fuel for each instruction and for each 64 bytes that a template makes. It does not look inside
//! lists and maps, which can double at each step by holding themselves twice, so those are weighed here.

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::invalid;

/// The filter for a value that is about to be read through.
pub(super) const USED: &str = "_used";
/// The filter for what stands after `in`.
pub(super) const SEARCHED: &str = "_searched";
/// The filter for a value that is indexed or sliced.
pub(super) const INDEXED: &str = "_indexed";
/// The filter for a result that may be a lazy list.
pub(super) const MADE: &str = "_made";
/// The filter for a value that is stored in a namespace, and so outlives a turn of a loop.
pub(super) const KEPT: &str = "_kept";

const BYTES_FOR_A_FUEL: u64 = 64;
const LEAST_FUEL: u64 = 1_000_000;
const MOST_FUEL: u64 = 100_000_000;
const LEAST_OUTPUT: u64 = 1 << 20;

/// Above the 128 levels that JSON is read with, and far below what overflows a stack.
const MAX_DEPTH: usize = 160;

/// The most digits of a width in `str.format`, which pads before it is charged.
const MAX_WIDTH_DIGITS: usize = 4;

/// The limits for one conversation.
pub(super) struct Budget {
    pub fuel: u64,
    pub output_bytes: usize,
}

impl Budget {
    /// It grows faster than the conversation, as some templates look back over all of it at each message or tool.
    pub fn of(context: &Value) -> Result<Self, Error> {
        let size = weigh(context, u64::MAX)?;
        let length = |name| context.get_attr(name).ok().and_then(|list| list.len()).unwrap_or(0) as u64;
        let passes = 4 + (length("messages") + length("tools")) / 8;
        let fuel = size.saturating_mul(passes).saturating_add(LEAST_FUEL).min(MOST_FUEL);
        Ok(Self { fuel, output_bytes: (LEAST_OUTPUT + 16 * size) as usize })
    }
}

/// Adds the filters that a metered template calls. Each gives back an equal value. It also replaces the built-in
/// filters and tests whose work is the product of two sizes.
pub(super) fn install(environment: &mut Environment) {
    environment.add_filter(USED, |state: &State, value: &Value| charge(state, value).map(|()| value.clone()));
    environment.add_filter(SEARCHED, |state: &State, value: &Value| match value.kind() {
        ValueKind::Map => Ok(value.clone()),
        _ => charge(state, value).map(|()| value.clone()),
    });
    environment.add_filter("trim", |state: &State, text: &Value, set: Option<&Value>| {
        state.consume_fuel(length(text).saturating_mul(set.map_or(0, length) / 16) / BYTES_FOR_A_FUEL)?;
        Ok(match set.and_then(Value::as_str) {
            Some(set) => text.to_string().trim_matches(|c| set.contains(c)).to_owned(),
            None => text.to_string().trim().to_owned(),
        })
    });
    // MiniJinja charges for the bytes of a string that goes into any filter.
    environment.add_filter(INDEXED, |value: &Value| value.clone());
    environment.add_filter(MADE, made);
    environment.add_filter(KEPT, |state: &State, value: &Value| charge(state, value).map(|()| copied(value)));
    environment.add_test("in", |state: &State, item: &Value, list: &Value| {
        charge(state, list)?;
        minijinja::tests::is_in(state, item, list)
    });
    // It prints every variable.
    environment.remove_global("debug");
}

/// A lazy list hides the lists that it is made of, and a chain of them can be of any length.
fn made(state: &State, value: &Value) -> Result<Value, Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
        || value.downcast_object_ref::<Vec<Value>>().is_some()
    {
        return Ok(value.clone());
    }
    state.consume_fuel(value.len().unwrap_or(0) as u64)?;
    let items = value.try_iter()?.map(|item| state.consume_fuel(u64::from(value.len().is_none())).map(|()| item));
    items.collect::<Result<Vec<_>, _>>().map(Value::from)
}

/// Plain lists and maps alone. Namespaces and loops could be linked into a chain that nothing weighs.
fn copied(value: &Value) -> Value {
    let Some(object) = value.as_object() else { return value.clone() };
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            object.try_iter().into_iter().flatten().map(|item| copied(&item)).collect()
        }
        _ => Value::from_pairs(
            object.try_iter_pairs().into_iter().flatten().map(|(key, item)| (copied(&key), copied(&item))),
        ),
    }
}

/// Charges for all that a list or a map holds.
pub(super) fn charge(state: &State, value: &Value) -> Result<(), Error> {
    match (value.as_object(), state.fuel_levels()) {
        (Some(_), Some((_, left))) => state.consume_fuel(weigh(value, left * BYTES_FOR_A_FUEL)? / BYTES_FOR_A_FUEL),
        _ => Ok(()),
    }
}

/// Charges for the work of one of Python's methods, before it is done.
pub(super) fn charge_method(state: &State, value: &Value, method: &str, arguments: &[Value]) -> Result<(), Error> {
    let Some(text) = value.as_str() else {
        return if method == "count" { charge(state, value) } else { Ok(()) };
    };
    // These write one text many times.
    let repeated =
        |times: usize, bytes: u64| state.consume_fuel((times as u64).saturating_mul(bytes) / BYTES_FOR_A_FUEL);
    match (method, arguments) {
        ("join", [items]) => repeated(items.len().unwrap_or(0), text.len() as u64)?,
        ("replace", [old, new, ..]) => repeated(text.matches(old.as_str().unwrap_or_default()).count(), length(new))?,
        ("format", _) => {
            repeated(text.matches('{').count(), weigh(&arguments.iter().cloned().collect(), u64::MAX)? + 10_000)?
        }
        ("strip" | "lstrip" | "rstrip", [set]) => repeated(text.len(), length(set) / 16)?,
        _ => {}
    }
    match method {
        "startswith" | "endswith" => Ok(()),
        // Each piece takes far more room than its text.
        "split" | "splitlines" => state.consume_fuel(text.len() as u64 / 8),
        "format" if has_wide_field(text) => Err(invalid("a field of `format` is too wide")),
        _ => state.consume_fuel(text.len() as u64 / BYTES_FOR_A_FUEL),
    }
}

fn length(value: &Value) -> u64 {
    value.as_str().map_or(0, str::len) as u64
}

fn has_wide_field(format: &str) -> bool {
    let mut fields = format.split('{').skip(1).filter_map(|rest| rest.split('}').next());
    fields.any(|field| field.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.len() > MAX_WIDTH_DIGITS))
}

/// The bytes of all strings in a value, and a fuel's worth more for each item. It fails beyond `most`.
fn weigh(value: &Value, most: u64) -> Result<u64, Error> {
    fn take(value: &Value, depth: usize, left: &mut u64) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        let own = BYTES_FOR_A_FUEL + length(value);
        *left = left.checked_sub(own).ok_or(ErrorKind::OutOfFuel)?;
        let Some(object) = value.as_object() else { return Ok(()) };
        let inner = |item: Value| take(&item, depth + 1, left);
        match value.kind() {
            ValueKind::Map => {
                object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from).try_for_each(inner)
            }
            _ => object.try_iter().into_iter().flatten().try_for_each(inner),
        }
    }
    let mut left = most;
    take(value, 0, &mut left)?;
    Ok(most - left)
}
