//! Reads one call, with the markers around it, from the text that has come so far.
//!
//! Reading starts afresh each time. What it finds, or is sure not to find, holds however the text goes on.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::forms::{Arguments, CALL, CALL_END, Form, json};
use super::literal::JSON;
use super::scan::{Found, Miss, Scan};
use super::schema::{Types, fits};
use crate::Tool;

const JSON_FENCE: &str = "```json";
const FENCE: &str = "```";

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

/// What stands between a call and the text after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The form's closing marker.
    Marker,
    Nothing,
    /// Another call follows, with no marker of its own.
    Listed,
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

    /// On `Miss::No`, `scan` has passed the text that is known to be no call.
    pub fn read(&mut self, scan: &mut Scan) -> Found<Ending> {
        let mut fenced = false;
        while let Some(part) = scan.spaces().optional(&[self.form.open, CALL, JSON_FENCE])? {
            fenced |= part == JSON_FENCE;
        }
        scan.optional(&["["])?;
        if scan.spaces().sees(&["{"])? {
            json::read(scan, self)?;
        } else {
            self.own_form(scan)?;
        }
        self.check()?;
        self.whole = true;
        self.ending(scan, fenced)
    }

    fn own_form(&mut self, scan: &mut Scan) -> Found<()> {
        let mut ahead = *scan;
        let name = (self.form.name)(&mut ahead)?;
        *scan = ahead;
        self.name(name)?;
        self.arguments_at = Some((scan.rest.len(), false));
        match self.form.arguments {
            Arguments::Tags(_) if scan.spaces().sees(&["{"])? => JSON.arguments(scan, self),
            Arguments::Tags(tags) => tags.arguments(scan, self),
            Arguments::Literals(literals) => literals.arguments(scan.spaces(), self),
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
        scan.sees(&[&[CALL_END], self.form.close.as_slice(), self.form.call_end.as_slice()].concat())
    }

    /// A repair must leave no argument behind, and a strict tool's schema must hold.
    fn check(&self) -> Found<()> {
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

    /// Passes the markers after the arguments. What looks like more arguments means that they were closed too early.
    fn ending(&self, scan: &mut Scan, fenced: bool) -> Found<Ending> {
        let closing = [&[CALL_END], self.form.close.as_slice()].concat();
        let passed = [&["]", "}"], self.form.call_end.as_slice(), fenced.then_some(FENCE).as_slice()].concat();
        loop {
            let mut ahead = *scan;
            if ahead.spaces().optional(&closing)?.is_some() {
                *scan = ahead;
                return Ok(Ending::Marker);
            }
            if ahead.optional(&passed)?.is_some() {
                *scan = ahead;
                continue;
            }
            let new_line = scan.rest[..scan.rest.len() - ahead.rest.len()].contains('\n');
            let separated = ahead.optional(&[",", ";"])?.is_some();
            if ahead.spaces().is_over() || ahead.sees(&[self.form.open, CALL])? {
                *scan = if separated { ahead } else { *scan };
                return Ok(Ending::Nothing);
            }
            if json::starts(ahead)? || Scan::succeeds((self.form.name)(&mut ahead.clone()))? {
                *scan = ahead;
                return Ok(Ending::Listed);
            }
            if separated && ahead.sees(&["]"])? {
                *scan = ahead;
                continue;
            }
            let argument = if let Arguments::Tags(tags) = self.form.arguments { tags.open } else { "{" };
            let more = separated || ahead.sees(&["\"", "'", ":", "{", argument])?;
            return if more || (self.form.close.is_some() && !new_line) { Err(Miss::No) } else { Ok(Ending::Nothing) };
        }
    }
}
