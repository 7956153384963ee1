//! A Jinja environment that behaves like the one in which Hugging Face renders chat templates.

use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

const MAX_JSON_DEPTH: usize = 128;
const MAX_JSON_BYTES: usize = 64 << 20;

const NAME: &str = "chat";

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&printed(value))?));
    environment.set_debug(false);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    });
    // An editor's byte order mark and line endings must not reach the prompt.
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    environment.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(environment)
}

/// A template comes with the model file and is not trusted to end. Its budget grows with the conversation, as some
/// look back over all of it at each message.
pub(super) fn render(environment: &Environment<'static>, context: Value, messages: usize) -> Result<String, Error> {
    let mut environment = environment.clone();
    environment.set_fuel(Some((10_000_000 + 25_000 * messages as u64).min(100_000_000)));
    environment.get_template(NAME)?.render(context)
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

/// `{% generation %}` marks the assistant's text for training, and renders its body as it is.
fn without_generation_tags(mut source: String) -> String {
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    source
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

/// Python's `json.dumps` without `ensure_ascii`. Jinja's own filter escapes for HTML, which no model was trained on.
fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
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
        if depth > MAX_JSON_DEPTH || json.len() > MAX_JSON_BYTES {
            return Err(invalid("the value is too deep or too large for tojson"));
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

/// Formats a Unix time in UTC, with the directives that templates use.
fn strftime(format: &str, seconds: u64) -> String {
    const MONTHS: &str = "January February March April May June July August September October November December";
    const DAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
    let (mut year, mut month, mut day) = (1970u64, 0, seconds / 86_400);
    let weekday = DAYS[(day % 7) as usize];
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < length {
            break;
        }
        (year, month, day) = (year + u64::from(month == 11), (month + 1) % 12, day - length);
    }
    let name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let two = |number: u64| format!("{number:02}");
    [
        ("%Y", year.to_string()),
        ("%m", two(month as u64 + 1)),
        ("%d", two(day + 1)),
        ("%-d", (day + 1).to_string()),
        ("%B", name.to_owned()),
        ("%b", name[..3].to_owned()),
        ("%A", weekday.to_owned()),
        ("%H", two(seconds / 3600 % 24)),
        ("%M", two(seconds / 60 % 60)),
        ("%S", two(seconds % 60)),
    ]
    .iter()
    .fold(format.to_owned(), |text, (directive, value)| text.replace(directive, value))
}

#[test]
fn dates_follow_the_calendar() {
    assert_eq!(strftime("%A %d %b %Y %H:%M:%S", 1_709_210_096), "Thursday 29 Feb 2024 12:34:56");
    assert_eq!(strftime("%B %-d, %Y-%m", 1_735_689_600), "January 1, 2025-01");
}
