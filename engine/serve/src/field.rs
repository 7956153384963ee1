//! Reads a request's JSON so that every complaint names its field. `null` counts as absent.

use serde_json::{Map, Value};
use strata_text::Token;

use crate::error::{ApiError, Cause, Result};

const SHOWN_CHARS: usize = 60;

/// A place in the body, which may be empty.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    /// This field, or `other` if it is absent.
    pub fn or(self, other: Self) -> Self {
        if self.is_absent() && !other.is_absent() { other } else { self }
    }

    /// The first of these synonyms that is given, or else the first.
    pub fn any(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    /// An error whose `problem` continues a sentence about the field.
    pub fn error(&self, problem: impl std::fmt::Display) -> ApiError {
        ApiError { cause: Cause::Field(self.path.clone()), ..ApiError::invalid(format!("`{}` {problem}", self.path)) }
    }

    pub fn must_be(&self, kind: &str) -> ApiError {
        if self.is_absent() {
            return self.error(format!("is missing; it must be {kind}"));
        }
        let shown = self.value.to_string();
        let end = shown.floor_char_boundary(SHOWN_CHARS);
        self.error(format!("is {}{}, but must be {kind}", &shown[..end], if end < shown.len() { "..." } else { "" }))
    }

    /// Refuses a feature that is not implemented, unless it is absent, empty or has the value that does nothing.
    pub fn unsupported(&self, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        let does_nothing = match self.value {
            Value::Null => true,
            Value::Number(number) => number.as_f64() == neutral.as_f64(),
            Value::String(text) if text.is_empty() => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            other => *other == neutral,
        };
        if does_nothing { Ok(()) } else { Err(self.error("is not supported; leave it out")) }
    }

    fn optional<T>(&self, kind: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        if self.is_absent() { Ok(None) } else { convert(self.value).map(Some).ok_or_else(|| self.must_be(kind)) }
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.optional("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.items()?.map(|item| item.required_text().map(str::to_owned)).collect()
    }

    /// JSON that a client may give as text or as itself.
    pub fn json_text(&self) -> String {
        match self.value {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        }
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.optional("true or false", Value::as_bool)
    }

    pub fn is_true(&self) -> Result<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub fn number(&self) -> Result<Option<f32>> {
        self.optional("a number", |value| Some(value.as_f64()? as f32))
    }

    /// Some clients write every number with a point.
    pub fn integer(&self) -> Result<Option<i128>> {
        let rounded = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|it| it as i128);
        self.optional("a whole number", |value| value.as_number()?.as_i128().or(rounded(value)))
    }

    pub fn count(&self, most: usize) -> Result<Option<usize>> {
        let count = self.integer()?.map(|count| usize::try_from(count).ok().filter(|&count| count <= most));
        count.map(|count| count.ok_or_else(|| self.must_be(&format!("from 0 to {most}")))).transpose()
    }

    /// A count for which -1 means no limit.
    pub fn limit(&self) -> Result<Option<usize>> {
        match self.integer()? {
            Some(-1) => Ok(Some(usize::MAX)),
            Some(..0) => Err(self.must_be("from 0 up, or -1 for no limit")),
            count => Ok(count.map(|count| count.try_into().unwrap_or(usize::MAX))),
        }
    }

    pub fn token(&self, vocabulary: usize) -> Result<Token> {
        let token = self.value.as_u64().filter(|&token| token < vocabulary as u64);
        token.map(|token| token as Token).ok_or_else(|| self.must_be(&format!("a token id below {vocabulary}")))
    }

    pub fn tokens(&self, vocabulary: usize) -> Result<Vec<Token>> {
        self.items()?.map(|item| item.token(vocabulary)).collect()
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.optional("an object", Value::as_object)
    }

    /// The items of a list, and none of an absent one.
    pub fn items(&self) -> Result<impl Iterator<Item = Field<'a>> + use<'a>> {
        let (items, path) = (self.optional("a list", Value::as_array)?, self.path.clone());
        Ok(items
            .into_iter()
            .flatten()
            .enumerate()
            .map(move |(at, value)| Field { value, path: format!("{path}[{at}]") }))
    }
}
