//! A call that is being read.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::form::{CALL_END, Form};
use super::scan::{Found, Miss, Scan};
use super::schema::{Types, fits};
use crate::Tool;

/// How freely a call is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    /// A grammar holds the call, so nothing in it is a slip.
    Exact,
    /// Slips are repaired.
    Lenient,
    /// So they are, but the call may be a mention that is never closed, with a real call after it.
    Wary,
}

/// A call, as far as it has been read.
#[derive(Debug)]
pub(super) struct Draft<'a> {
    pub form: &'a Form,
    pub reading: Reading,
    tools: &'a [Tool],
    pub tool: Option<&'a Tool>,
    /// It has a name, whether or not a tool has that name.
    named: bool,
    /// How much text was left where the arguments start, and whether they are in a JSON call.
    pub arguments_at: Option<(usize, bool)>,
    /// The arguments, without their closing brace.
    pub json: String,
    keys: HashSet<String>,
    /// The arguments have ended.
    pub whole: bool,
    /// A slip was met, or what may be one.
    pub repaired: bool,
    /// Keys that the slip may have moved into another argument's value.
    pub suspects: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn new(form: &'a Form, tools: &'a [Tool], reading: Reading) -> Self {
        Self {
            form,
            reading,
            tools,
            tool: None,
            named: false,
            arguments_at: None,
            json: "{".into(),
            keys: HashSet::new(),
            whole: false,
            repaired: false,
            suspects: Vec::new(),
        }
    }

    pub fn name(&mut self, name: &str) -> Found<()> {
        let first = !std::mem::replace(&mut self.named, true);
        self.tool = self.tools.iter().find(|tool| first && tool.name == name);
        self.tool.map(drop).ok_or(Miss::No)
    }

    /// Writes the key of the next argument, and returns the types of its value.
    pub fn key(&mut self, key: &str) -> Found<Types> {
        let comma = if self.keys.is_empty() { "" } else { "," };
        // One of the two values would be lost.
        if !self.keys.insert(key.to_owned()) && self.reading != Reading::Exact {
            return Err(Miss::No);
        }
        self.json.extend([comma, &Value::from(key).to_string(), ":"]);
        Ok(self.tool.map(|tool| Types::of(&tool.parameters, key)).unwrap_or_default())
    }

    /// Whether the tool takes this argument. One that lists none takes any.
    pub fn takes(&self, key: &str) -> bool {
        let properties = self.tool.and_then(|tool| tool.parameters["properties"].as_object());
        properties.is_none_or(|properties| properties.contains_key(key))
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.tool
            .and_then(|tool| tool.parameters["required"].as_array())
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    }

    /// Whether these keys and those written so far are all that the tool takes, so that no more can have been meant.
    pub fn has_all(&self, more: &[&str]) -> bool {
        let properties = self.tool.and_then(|tool| tool.parameters["properties"].as_object());
        properties.is_some_and(|all| all.keys().all(|key| self.keys.contains(key) || more.contains(&key.as_str())))
    }

    /// Whether the model was well into a call, so that the text after a failure is likely the rest of it.
    pub fn had_begun(&self) -> bool {
        self.named && (self.tool.is_none() || !self.keys.is_empty())
    }

    /// Whether a marker that ends a call comes next.
    pub fn sees_end(&self, scan: Scan) -> Found<bool> {
        scan.sees(&[&[CALL_END], self.form.close.as_slice(), self.form.call_ends].concat())
    }

    /// A repair must leave no argument behind, and a strict tool's schema must hold.
    pub fn check(&self) -> Found<()> {
        let tool = self.tool.ok_or(Miss::No)?;
        if self.reading == Reading::Exact {
            return Ok(());
        }
        let arguments: Map<String, Value> = serde_json::from_str(&format!("{}}}", self.json)).or(Err(Miss::No))?;
        let suspects = self.suspects.iter().filter(|key| tool.parameters["properties"].get(key).is_some());
        let lost =
            self.repaired && suspects.map(String::as_str).chain(self.required()).any(|key| !self.keys.contains(key));
        if lost || (tool.strict && !fits(&arguments.into(), &tool.parameters)) { Err(Miss::No) } else { Ok(()) }
    }
}
