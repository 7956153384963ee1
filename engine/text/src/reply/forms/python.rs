//! LFM2's form: `<|tool_call_start|>[NAME(KEY="TEXT", KEY=[1, True]), NAME()]<|tool_call_end|>`.

use serde_json::Value;

use crate::reply::form::{Arguments, Form, Literals};
use crate::reply::scan::{Found, Scan};

const CLOSE: &str = "<|tool_call_end|>";

pub(super) const FORM: Form = Form {
    open: "<|tool_call_start|>",
    close: Some(CLOSE),
    unmarked: None,
    name,
    arguments: Arguments::Literals(&Literals { brackets: ["(", ")"], raw_quotes: &[], ends_string, is_json: false }),
    call_ends: &[],
    tokens: &[],
};

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.identifier()?;
    scan.clone().expect("(")?;
    Ok(name)
}

/// LFM2.5's template puts text between single quotes without escaping those in it, and the model may follow that. So
/// such a quote counts only before the next argument, the next call or the end of the calls.
fn ends_string(quote: &str, mut after: Scan) -> Found<()> {
    if quote != "'" {
        return Ok(());
    }
    let comma = after.spaces().optional(&[","])?.is_some();
    if comma && after.spaces().optional(&[")"])?.is_none() {
        after.identifier()?;
        return after.spaces().expect("=").map(drop);
    }
    if !comma && after.one_of(&[")", "]"])? == "]" {
        return after.spaces().expect(CLOSE).map(drop);
    }
    let comma = after.spaces().optional(&[","])?.is_some();
    match after.spaces().optional(&["]", "{\"name\""])? {
        Some("]") | None if after.spaces().is_over() => Ok(()),
        Some("]") => after.expect(CLOSE).map(drop),
        Some(_) => Ok(()),
        None if comma => name(&mut after).map(drop),
        None => after.expect(CLOSE).map(drop),
    }
}

pub(super) fn write(name: &str, arguments: &Value) -> String {
    let pairs = arguments.as_object().into_iter().flatten().map(|(key, value)| format!("{key}={}", literal(value)));
    format!("{name}({})", joined(pairs))
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        Value::Number(_) | Value::String(_) => value.to_string(),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(literal))),
        Value::Object(map) => {
            let pairs = map.iter().map(|(key, item)| format!("{}: {}", Value::from(key.as_str()), literal(item)));
            format!("{{{}}}", joined(pairs))
        }
    }
}

fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
