//! A Jinja environment that behaves like the one in which Hugging Face renders chat templates.

mod budget;
mod date;
mod json;
mod metered;
mod source;

use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use self::budget::Budget;
pub(super) use self::date::today;
use crate::TextError;

const NAME: &str = "chat";

/// A template's own message is cut to this many characters.
const MAX_MESSAGE: usize = 600;

/// Says whether a template goes on after `raise_exception` with this message.
pub(super) type Waives = dyn Fn(&str) -> bool + Send + Sync;

pub(super) fn compile(source: &str) -> Result<Environment<'static>, TextError> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        budget::charge_method(state, value, method, arguments)?;
        minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.set_formatter(|output, state, value| {
        budget::charge(state, value)?;
        Ok(output.write_str(&printed(value))?)
    });
    environment.set_debug(false);
    environment.add_filter("tojson", json::tojson);
    budget::install(&mut environment);
    environment.add_function("strftime_now", date::strftime_now);
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?;
    let source = source::prepare(source).map_err(failure)?;
    let metered = minijinja::machinery::parse(&source, NAME, syntax).and_then(|template| metered::metered(&template));
    metered.and_then(|source| environment.add_template_owned(NAME, source)).map_err(failure)?;
    Ok(environment)
}

pub(super) fn render(
    environment: &Environment<'static>,
    context: Value,
    waives: Arc<Waives>,
) -> Result<String, TextError> {
    let (mut environment, budget) = (environment.clone(), Budget::of(&context).map_err(failure)?);
    environment.add_function("raise_exception", move |message: &Value| match message.as_str() {
        Some(message) if waives(message) => Ok(""),
        _ => Err(invalid(message.to_string())),
    });
    environment.set_fuel(Some(budget.fuel));
    let text = environment.get_template(NAME).and_then(|template| template.render(context)).map_err(failure)?;
    if text.len() > budget.output_bytes {
        return Err(TextError::Template(format!("it writes {} bytes, far more than the chat holds", text.len())));
    }
    Ok(text)
}

/// The error as one line that is safe to print.
fn failure(error: Error) -> TextError {
    let text = error.to_string();
    let line: String = text.chars().take(MAX_MESSAGE).map(|c| if c.is_control() { ' ' } else { c }).collect();
    TextError::Template(match error.kind() {
        ErrorKind::OutOfFuel => format!("{line}: it loops or grows without end"),
        _ => line,
    })
}

/// Python writes very small and very large floats with an exponent.
fn printed(value: &Value) -> String {
    let float = (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()).ok());
    let scientific = float.flatten().map(|float| format!("{float:e}")).unwrap_or_default();
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power @ (..-4 | 16..))) => format!("{digits}e{power:+03}"),
        _ => value.to_string(),
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Converts JSON, with `text` applied to every string and key.
pub(super) fn value(json: &serde_json::Value, text: &dyn Fn(&str) -> String) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(string) => text(string).into(),
        Json::Array(items) => items.iter().map(|item| value(item, text)).collect(),
        Json::Object(map) => Value::from_pairs(map.iter().map(|(key, item)| (text(key), value(item, text)))),
    }
}
