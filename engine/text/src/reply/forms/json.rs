//! A call written as a JSON object, which every form may hold. Its arguments stream as they are written when the name precedes them.

use serde_json::{Map, Value};

use crate::reply::scan::Scan;
use crate::reply::{Delta, Progress};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Debug, Default)]
pub(in crate::reply) struct JsonCall {
    /// The object so far, until it is known to be a call.
    taken: String,
    phase: Phase,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Head,
    Arguments,
    Tail,
}

impl JsonCall {
    /// Reads on. The text first starts with `{`.
    pub fn read(&mut self, scan: &mut Scan, accepts: &dyn Fn(&str) -> bool, deltas: &mut Vec<Delta>) -> Progress {
        let mut arguments = String::new();
        let mut length = 0;
        for c in scan.rest.chars() {
            length += c.len_utf8();
            let outside = self.depth;
            self.track(c);
            if self.phase == Phase::Head
                && (c, outside, self.depth) == ('{', 1, 2)
                && let Some(name) = self.name_before_arguments().filter(|name| accepts(name))
            {
                deltas.push(Delta::Call(name));
                self.phase = Phase::Arguments;
            }
            match self.phase {
                Phase::Head => self.taken.push(c),
                Phase::Arguments => arguments.push(c),
                Phase::Tail => {}
            }
            if self.phase == Phase::Arguments && self.depth == 1 {
                self.phase = Phase::Tail;
            }
            if self.depth == 0 {
                break;
            }
        }
        scan.rest = &scan.rest[length..];
        if !arguments.is_empty() {
            deltas.push(Delta::Arguments(arguments));
        }
        if self.depth > 0 && !scan.ended {
            return Progress::Waiting;
        }
        if self.phase == Phase::Head {
            let Some((name, arguments)) = self.whole().filter(|(name, _)| accepts(name)) else {
                return Progress::NotACall(std::mem::take(&mut self.taken));
            };
            deltas.extend([Delta::Call(name), Delta::Arguments(arguments)]);
        }
        Progress::Done
    }

    fn track(&mut self, c: char) {
        match c {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            '\\' if self.in_string => self.escaped = true,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
    }

    fn name_before_arguments(&self) -> Option<String> {
        let head: Map<String, Value> = serde_json::from_str(&format!("{}null}}", self.taken)).ok()?;
        head.keys().next_back().filter(|key| ARGUMENT_KEYS.contains(&key.as_str()))?;
        Some(head.get("name")?.as_str()?.to_owned())
    }

    fn whole(&self) -> Option<(String, String)> {
        let call: Map<String, Value> = serde_json::from_str(&self.taken).ok()?;
        let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| call.get(key)) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(encoded)) => serde_json::from_str(encoded).ok()?,
            Some(other) => other.as_object()?.clone(),
        };
        Some((call.get("name")?.as_str()?.to_owned(), Value::Object(arguments).to_string()))
    }
}
