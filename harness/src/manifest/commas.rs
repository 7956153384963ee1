//! Values on the command line. A comma in one may make a list, set off thousands, or be a decimal mark.

use super::source::Source;
use serde_json::Value;

/// One way to take a typed value.
struct Reading {
    value: Value,
    /// How to type it so that it can mean nothing else, and what it then means.
    plainly: String,
    meaning: &'static str,
}

/// The value of `typed`. Of its readings, `is_possible` must leave at most one; if it leaves more, the error shows how
/// to write each after `option`, which is as in `--set repeats`.
pub fn value(option: &str, typed: &str, is_possible: impl Fn(&Value) -> bool) -> Result<Value, String> {
    let text = typed.trim();
    if let Some(value) = toml(text) {
        return Ok(value);
    }
    let inner = text.trim_start_matches('[').trim_end_matches(']');
    if !inner.contains(',') {
        return Ok(inner.into());
    }
    let items = inner.split(',').map(str::trim).filter(|item| !item.is_empty());
    let list = Value::from_iter(items.map(word));
    let (flag, key) = option.split_once(' ').unwrap_or_default();
    let mut possible = readings(text, &list);
    possible.retain(|reading| is_possible(&reading.value));
    if possible.len() > 1 {
        let ways = possible.iter().map(|way| format!("\n  {flag} \"{key}={}\" for {}", way.plainly, way.meaning));
        return Err(format!("{option}={text} can be read in more than one way. Write{}", ways.collect::<String>()));
    }
    // If none is possible, the list's error says what the key takes.
    Ok(possible.pop().map_or(list, |reading| reading.value))
}

fn toml(text: &str) -> Option<Value> {
    Source::parse("", &format!("value = {text}")).ok()?.1.remove("value")
}

fn word(text: &str) -> Value {
    toml(text).unwrap_or_else(|| text.into())
}

fn readings(text: &str, list: &Value) -> Vec<Reading> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let number = text.trim_end_matches(['k', 'K', 'm', 'M', '%']);
    let groups: Vec<_> = number.split(',').collect();
    let is_numeric = groups.iter().all(|group| is_digits(group));
    let is_grouped = groups[0].len() <= 3 && !text.starts_with('0') && groups[1..].iter().all(|group| group.len() == 3);
    // Nobody writes 1,000 for 1, or 048 in a list.
    let is_decimal = matches!(groups[..], [_, fraction] if !fraction.trim_matches('0').is_empty());
    let is_padded = is_numeric && groups.iter().any(|group| group.len() > 1 && group.starts_with('0'));
    let one = |plainly: String, meaning| Reading { value: word(&plainly), plainly, meaning };
    [
        (is_numeric && is_grouped && number == text).then(|| one(text.replace(',', ""), "one whole number")),
        (is_numeric && is_decimal).then(|| one(text.replace(',', "."), "one number with a fraction")),
        (!is_padded).then(|| Reading { value: list.clone(), plainly: format!("[{text}]"), meaning: "a list" }),
    ]
    .into_iter()
    .flatten()
    .collect()
}
