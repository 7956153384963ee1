//! What one rendering may take. A template comes with the model's file, and is not trusted to end.
//!
//! MiniJinja charges fuel for each instruction and for each 64 bytes that a template makes. It does not look inside
//! lists and maps, which can double at each step by holding themselves twice, so those are weighed here.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use super::invalid;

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

/// Charges for all that a list or a map holds.
pub(super) fn charge(state: &State, value: &Value) -> Result<(), Error> {
    match (value.as_object(), state.fuel_levels()) {
        (Some(_), Some((_, left))) => state.consume_fuel(weigh(value, left * BYTES_FOR_A_FUEL)? / BYTES_FOR_A_FUEL),
        _ => Ok(()),
    }
}

/// Charges for the work of one of Python's methods, before it is done.
pub(super) fn charge_method(state: &State, value: &Value, method: &str, arguments: &[Value]) -> Result<(), Error> {
    if matches!(method, "count" | "format" | "join") {
        arguments.iter().chain([value]).try_for_each(|value| charge(state, value))?;
    }
    let Some(text) = value.as_str() else { return Ok(()) };
    match method {
        "startswith" | "endswith" => Ok(()),
        // Each piece takes far more room than its text.
        "split" | "splitlines" => state.consume_fuel(text.len() as u64 / 8),
        "format" if has_wide_field(text) => Err(invalid("a field of `format` is too wide")),
        _ => state.consume_fuel(text.len() as u64 / BYTES_FOR_A_FUEL),
    }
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
        let own = BYTES_FOR_A_FUEL + value.as_str().map_or(0, str::len) as u64;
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
