//! A file's keys and values.

use crate::{Array, Error, Result, Value};
use std::path::{Path, PathBuf};

/// Keys and values, in the file's order.
///
/// Each typed getter fails, naming the file and the key, when the value is absent or of another kind. Its `optional_`
/// form gives `None` for an absent key, and still fails on the wrong kind.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    origin: Option<PathBuf>,
}

macro_rules! getters {
    ($($name:ident, $optional:ident -> $ty:ty, $kind:literal, $convert:expr;)*) => {$(
        #[doc = concat!("The value of `key` as ", $kind, ".")]
        pub fn $name(&self, key: &str) -> Result<$ty> {
            self.$optional(key)?.ok_or_else(|| self.error(key, "is missing"))
        }

        #[doc = concat!("The value of `key` as ", $kind, ", if the key is there.")]
        pub fn $optional(&self, key: &str) -> Result<Option<$ty>> {
            self.convert(key, $kind, $convert)
        }
    )*};
}

impl Metadata {
    /// No keys.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn read_from(path: &Path, entries: Vec<(String, Value)>) -> Self {
        Self { entries, origin: Some(path.into()) }
    }

    /// The value of `key`, whatever its kind.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// Every key with its value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Adds a key, or replaces its value.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) -> &mut Self {
        let (key, value) = (key.into(), value.into());
        match self.entries.iter_mut().find(|(name, _)| *name == key) {
            Some(entry) => entry.1 = value,
            None => self.entries.push((key, value)),
        }
        self
    }

    /// Takes a key out.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let index = self.entries.iter().position(|(name, _)| name == key)?;
        Some(self.entries.remove(index).1)
    }

    /// An error about `key` that names the file. `problem` continues the sentence, as in "is 0, but must be positive".
    pub fn error(&self, key: &str, problem: impl Into<String>) -> Error {
        let origin = self.origin.as_ref().map_or("the model".into(), |path| path.display().to_string());
        Error::Key { origin, key: key.into(), problem: problem.into() }
    }

    getters! {
        string, optional_string -> &str, "a string", Value::as_str;
        usize, optional_usize -> usize, "a whole number from 0 up", |value| value.as_int()?.try_into().ok();
        f32, optional_f32 -> f32, "a finite number", |value| value.as_f32().filter(|number| number.is_finite());
        bool, optional_bool -> bool, "a boolean", Value::as_bool;
        strings, optional_strings -> Vec<&str>, "a list of strings", |value| match value.as_array()? {
            Array::String(strings) => Some(strings.iter().collect()),
            _ => None,
        };
        ints, optional_ints -> Vec<i64>, "a list of whole numbers", |value| items(value, Value::as_int);
        f32s, optional_f32s -> Vec<f32>, "a list of numbers", |value| items(value, Value::as_f32);
    }

    fn convert<'a, T>(&'a self, key: &str, kind: &str, convert: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| self.error(key, format!("is {value}, but must be {kind}"));
        self.get(key).map(|value| convert(value).ok_or_else(|| wrong(value))).transpose()
    }
}

fn items<T>(value: &Value, convert: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(|item| convert(&item)).collect()
}

impl PartialEq for Metadata {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}
