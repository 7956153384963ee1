//! Arguments that each stand between tags with nothing escaped, turned into a JSON object.

use serde_json::Value;

use super::Progress;
use super::scan::{Found, Miss, Scan};
use super::value::{Pending, Types, Written, write_key};
use crate::stream::before_partial;

/// The tags of a form.
#[derive(Debug)]
pub(super) struct Tags {
    /// Starts an argument.
    pub open: &'static str,
    /// Reads on from there to the value, and returns the key.
    pub key: for<'a> fn(&mut Scan<'a>) -> Found<(&'a str, Written)>,
    /// Ends the value.
    pub close: &'static str,
    /// Each of these ends the arguments.
    pub ends: &'static [&'static str],
    /// A line break on either side of a value belongs to the tags.
    pub own_lines: bool,
}

impl Tags {
    /// How much of `text` is surely the value, and whether the closing tag follows. A value may itself contain that
    /// tag, so one counts only before another tag of the call.
    fn value_end(&self, text: &str, ended: bool) -> (usize, bool) {
        for (at, _) in text.match_indices(self.close) {
            let mut after = Scan { rest: text[at + self.close.len()..].trim_start(), ended: false };
            match after.one_of(&[&[self.open], self.ends].concat()) {
                Ok(_) => return (at, true),
                Err(Miss::Unsure) => return (at, ended),
                Err(Miss::No) => {}
            }
        }
        (before_partial(text, self.close), false)
    }
}

#[derive(Debug)]
pub(super) struct TagReader {
    tags: &'static Tags,
    schema: Value,
    empty: bool,
    value: Option<Pending>,
}

impl TagReader {
    pub fn new(tags: &'static Tags, schema: Value) -> Self {
        Self { tags, schema, empty: true, value: None }
    }

    /// Reads on, and writes what follows the object's opening brace.
    pub fn read(&mut self, scan: &mut Scan, json: &mut String) -> Progress {
        loop {
            if !self.value(scan, json) {
                return if scan.ended { Progress::Broken } else { Progress::Waiting };
            }
            let mut ahead = *scan.spaces();
            match self.key(&mut ahead, json) {
                Ok(true) => *scan = ahead,
                Ok(false) => break,
                Err(Miss::Unsure) => return Progress::Waiting,
                Err(Miss::No) => return Progress::Broken,
            }
        }
        json.push('}');
        Progress::Done
    }

    /// Returns whether another argument starts.
    fn key(&mut self, scan: &mut Scan, json: &mut String) -> Found<bool> {
        if scan.optional(&[self.tags.open])?.is_none() {
            return Ok(false);
        }
        let (key, written) = (self.tags.key)(scan)?;
        if self.tags.own_lines {
            scan.optional(&["\n"])?;
        }
        json.extend((!std::mem::take(&mut self.empty)).then_some(','));
        write_key(key, json);
        self.value = Some(Pending::open(Types::of(&self.schema, key), written, json));
        Ok(true)
    }

    /// Returns whether no value is left open.
    fn value(&mut self, scan: &mut Scan, json: &mut String) -> bool {
        let Some(value) = &mut self.value else { return true };
        let (length, closed) = self.tags.value_end(scan.rest, scan.ended);
        let whole = &scan.rest[..length];
        let piece = whole.strip_suffix('\n').filter(|_| self.tags.own_lines).unwrap_or(whole);
        value.push(piece, json);
        scan.rest = match (closed, scan.ended) {
            (true, _) => &scan.rest[length + self.tags.close.len()..],
            (false, true) => "",
            (false, false) => &scan.rest[piece.len()..],
        };
        if closed {
            value.close(json);
            self.value = None;
        }
        closed
    }
}
