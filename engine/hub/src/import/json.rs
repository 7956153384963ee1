//! A checkpoint's JSON files, read with errors that name the file and the key.

use crate::{Error, Result};
use serde_json::Value;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The largest tokenizers take half of this.
const MAX_BYTES: u64 = 80 << 20;

pub(super) struct Json {
    path: PathBuf,
    pub(super) root: Value,
}

/// The text of a file that need not exist.
pub(super) fn optional_text(path: &Path) -> Result<Option<String>> {
    // Asked before opening, since opening a pipe would wait for its writer.
    if path.metadata().is_ok_and(|found| !found.is_file() || found.len() > MAX_BYTES) {
        return Err(Error::input(path.display(), format!("this must be a file of at most {} MiB", MAX_BYTES >> 20)));
    }
    match strata_system::read_text(path) {
        Ok(text) if text.starts_with("version https://git-lfs") => {
            Err(Error::input(path.display(), "this is a Git LFS pointer; run `git lfs pull`"))
        }
        Ok(text) => Ok(Some(text)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) if cause.kind() == ErrorKind::InvalidData => Err(Error::input(path.display(), cause)),
        Err(cause) => Err(Error::io("read", path)(cause)),
    }
}

/// The start of a value, for a message.
pub(super) fn shown(value: &Value) -> String {
    format!("{:.80}", value.to_string())
}

impl Json {
    pub(super) fn read(folder: &Path, name: &str) -> Result<Self> {
        let json = Self::read_optional(folder, name)?;
        if json.root.is_null() { Err(json.error("this file is missing, and an import needs it")) } else { Ok(json) }
    }

    /// A missing file has no keys.
    pub(super) fn read_optional(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        let Some(text) = optional_text(&path)? else { return Ok(Self { path, root: Value::Null }) };
        match serde_json::from_str(&text) {
            Ok(root @ Value::Object(_)) => Ok(Self { path, root }),
            Ok(other) => Err(Error::input(path.display(), format!("this is {}, and no JSON object", shown(&other)))),
            Err(cause) => Err(Error::input(path.display(), format!("this is not valid JSON: {cause}"))),
        }
    }

    /// A configuration's language model, which one with a vision encoder nests.
    pub(super) fn text_config(mut self) -> Self {
        if let Value::Object(root) = &mut self.root
            && let Some(Value::Object(nested)) = root.remove("text_config")
        {
            root.extend(nested);
        }
        self
    }

    pub(super) fn error(&self, problem: impl ToString) -> Error {
        Error::input(self.path.display(), problem)
    }

    /// The refusal of the value of `key`.
    pub(super) fn must_be(&self, key: &str, rule: impl Display) -> Error {
        self.error(format!("`{key}` is {}, but must be {rule}", self.get(key).map_or("missing".into(), shown)))
    }

    /// The value at a path of keys joined by dots, unless it is absent or null.
    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        Some(key.split('.').fold(&self.root, |value, key| &value[key])).filter(|value| !value.is_null())
    }

    /// A whole number from 1 to `max`.
    pub(super) fn count_up_to(&self, key: &str, default: Option<usize>, max: usize) -> Result<usize> {
        let Some(value) = self.get(key) else {
            return default.ok_or_else(|| self.error(format!("`{key}` is missing")));
        };
        let count = value.as_u64().filter(|count| (1..=max as u64).contains(count)).map(|count| count as usize);
        count.ok_or_else(|| self.must_be(key, format_args!("a whole number from 1 to {max}")))
    }

    /// A dimension, small enough that the product of two cannot overflow.
    pub(super) fn count(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.count_up_to(key, default, 1 << 20)
    }

    /// A positive number.
    pub(super) fn number(&self, key: &str, default: f64) -> Result<f64> {
        let Some(value) = self.get(key) else { return Ok(default) };
        let number = value.as_f64().filter(|number| (f32::MIN_POSITIVE..=f32::MAX).contains(&(*number as f32)));
        number.ok_or_else(|| self.must_be(key, "a positive number"))
    }

    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        self.get(key).map_or(Some(default), Value::as_bool).ok_or_else(|| self.must_be(key, "true or false"))
    }
}
