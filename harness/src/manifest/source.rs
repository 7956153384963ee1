//! A manifest's text as a tree of values, read as people type them, with errors that name the line.

use crate::error::BadInput;
use crate::table::{Table, is_path};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::HashMap;
use toml::de::{DeTable, DeValue};

/// Knows where each key was written. A key's path is its tables and itself, joined by dots: `oracle.0.kind`.
pub struct Source {
    file: String,
    /// The offsets at which its lines end.
    line_ends: Vec<usize>,
    places: HashMap<String, String>,
}

impl Source {
    pub fn parse(file: &str, text: &str) -> Result<(Self, Table), BadInput> {
        // Text that was copied from a web page has no-break spaces, which TOML allows only inside strings.
        let text = &if DeTable::parse(text).is_ok() { text.to_owned() } else { text.replace('\u{a0}', " ") };
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut source = Self { file: file.to_owned(), line_ends, places: HashMap::new() };
        let root = DeTable::parse(text).map_err(|error| {
            let line = error.span().map_or(1, |span| source.line_of(span.start));
            let written = text.lines().nth(line - 1).unwrap_or_default().trim();
            let advice = if written.contains('\\') { "\nPut a path with backslashes in single quotes." } else { "" };
            BadInput(format!("{file}, line {line}: this is not TOML: {}\n    {written}{advice}", error.message()))
        })?;
        let table = source.table("", root.get_ref())?;
        Ok((source, table))
    }

    fn table(&mut self, parent: &str, table: &DeTable) -> Result<Table, BadInput> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut converted = Table::new();
        for (key, value) in entries {
            let is_variable = parent.rsplit('.').next() == Some("env");
            let name = if is_variable { key.get_ref().to_string() } else { key_name(key.get_ref()) };
            let path = join(parent, &name);
            self.places.insert(path.clone(), format!("{}, line {}", self.file, self.line_of(key.span().start)));
            if converted.insert(name.clone(), self.value(&path, value.get_ref())?).is_some() {
                return Err(self.error(&path, format!("`{name}` is given twice")));
            }
        }
        Ok(converted)
    }

    fn value(&mut self, path: &str, value: &DeValue) -> Result<Value, BadInput> {
        let scalar = match value {
            DeValue::String(text)
                if text.contains(char::is_control) && path.split('.').any(|key| is_path(key, text)) =>
            {
                let problem = format!("in {text:?} a backslash began an escape; put the path in single quotes");
                return Err(self.error(path, problem));
            }
            DeValue::String(string) => Some(string.as_ref().into()),
            DeValue::Boolean(boolean) => Some((*boolean).into()),
            DeValue::Datetime(date) => Some(date.to_string().into()),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok().map(Value::from),
            DeValue::Float(number) => number.as_str().parse().ok().filter(|x: &f64| x.is_finite()).map(Value::from),
            DeValue::Table(table) => Some(self.table(path, table)?.into()),
            DeValue::Array(items) => {
                let mut converted = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    let path = join(path, index);
                    let place = format!("{}, line {}", self.file, self.line_of(item.span().start));
                    self.places.insert(path.clone(), place);
                    converted.push(self.value(&path, item.get_ref())?);
                }
                Some(converted.into())
            }
        };
        scalar.ok_or_else(|| self.error(path, "the number is out of range"))
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|&end| end < offset)
    }

    /// Whether the value at `path` comes from this argument.
    pub fn is_from(&self, path: &str, argument: &str) -> bool {
        self.places.get(path).is_some_and(|place| place == argument)
    }

    /// Says that everything under `path` now comes from the command line.
    pub fn moved_to(&mut self, path: &str, argument: &str) {
        self.places.retain(|known, _| !known.starts_with(&format!("{path}.")));
        self.places.insert(path.to_owned(), argument.to_owned());
    }

    /// An error at `path`, or at the nearest table above it that was written down.
    pub fn error(&self, path: &str, message: impl std::fmt::Display) -> BadInput {
        let mut parents = std::iter::successors(Some(path), |path| Some(path.rsplit_once('.')?.0));
        BadInput(format!("{}: {message}", parents.find_map(|path| self.places.get(path)).unwrap_or(&self.file)))
    }

    /// The reading of `value` that `T` accepts for `key`. Every field of `T` has a default.
    pub fn accepted<T: DeserializeOwned>(&self, path: &str, key: &str, value: &Value) -> Result<Value, BadInput> {
        let attempt = |value: &Value| T::deserialize(Value::from_iter([(key, value.clone())])).map(drop);
        let Err(error) = attempt(value) else { return Ok(value.clone()) };
        // In a key with a unit of its own, "10m" or "512M" is not millions.
        if let Some((unit, text)) = unit_of(key).zip(value.as_str())
            && text.trim().parse::<f64>().is_err()
            && attempt(&1.into()).is_ok()
        {
            return Err(self.error(path, format!("{key} = {value}: give a plain number of {unit}")));
        }
        if value.is_object() && attempt(&Value::Array(vec![value.clone()])).is_ok() {
            return Err(self.error(path, format!("there may be several of `{key}`, so write [[{key}]]")));
        }
        readings(value).into_iter().find(|reading| attempt(reading).is_ok()).ok_or_else(|| {
            let error = error.to_string();
            match error.strip_prefix("unknown field ").and_then(|rest| rest.split_once(", expected")) {
                Some((name, known)) => self.unknown_key(path, name.trim_matches('`'), quoted(known)),
                None => {
                    let typed = value.as_str().unwrap_or_default();
                    let words = error.split(|c: char| !(c.is_alphanumeric() || c == '_'));
                    let hint = suggestion(typed, words.filter(|word| !word.eq_ignore_ascii_case(typed)));
                    self.error(path, format!("{key} = {value}: {}{hint}", error.replace("variant", "value")))
                }
            }
        })
    }

    pub fn unknown_key<'a>(&self, path: &str, key: &str, known: impl IntoIterator<Item = &'a str>) -> BadInput {
        let known: Vec<_> = known.into_iter().collect();
        let hint = suggestion(key, known.iter().copied());
        self.error(path, format!("unknown key `{key}`{hint}\nThe keys here are {}.", known.join(", ")))
    }

    /// Checks every key of a table against `T`.
    pub fn checked<T: DeserializeOwned>(&self, path: &str, table: &Table) -> Result<Table, BadInput> {
        table.iter().map(|(key, value)| Ok((key.clone(), self.accepted::<T>(&join(path, key), key, value)?))).collect()
    }

    pub fn typed<T: DeserializeOwned>(&self, path: &str, table: &Table) -> Result<T, BadInput> {
        T::deserialize(Value::from(self.checked::<T>(path, table)?)).map_err(|error| self.error(path, error))
    }
}

pub fn join(parent: &str, key: impl std::fmt::Display) -> String {
    if parent.is_empty() { key.to_string() } else { format!("{parent}.{key}") }
}

/// A key as it is known, given one that may be spelt like a flag.
pub fn key_name(typed: &str) -> String {
    typed.trim().trim_start_matches('-').to_lowercase().replace('-', "_")
}

fn unit_of(key: &str) -> Option<&'static str> {
    let units = [("time_limit", "seconds"), ("_ms", "milliseconds"), ("_mib", "MiB"), ("_gib", "GiB"), ("_gb", "GB")];
    units.into_iter().find_map(|(end, unit)| key.ends_with(end).then_some(unit))
}

fn quoted(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}

/// A question that names the nearest known word, if one is near.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&typed, word), word));
    let best = scored.filter(|(score, _)| *score > 0.75).min_by(|a, b| b.0.total_cmp(&a.0));
    best.map(|(_, word)| format!("; did you mean `{word}`?")).unwrap_or_default()
}

/// What else a value may mean: `"32K"` a count, `"5%"` a share, `"Text"` a keyword, `8` the text of an option.
pub fn readings(value: &Value) -> Vec<Value> {
    match value {
        Value::String(text) => {
            let text = text.trim().to_lowercase();
            let scaled = |suffix, per: f64| Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? / per);
            let number = [("", 1.0), ("k", 1.0 / 1024.0), ("m", 1.0 / 1048576.0), ("%", 100.0)];
            let number = number.into_iter().find_map(|(suffix, per)| scaled(suffix, per)).filter(|x| x.is_finite());
            let boolean = text.parse::<bool>().ok().map(Value::from);
            number.map(simplest).into_iter().chain(boolean).chain([text.into()]).collect()
        }
        Value::Number(number) => number.as_f64().map(simplest).into_iter().chain([number.to_string().into()]).collect(),
        _ => Vec::new(),
    }
}

fn simplest(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() }
}
