//! Reads one call, with the markers around it, from the text that has come so far.
//!
//! Reading starts afresh each time. What it finds, or is sure not to find, holds however the text goes on.

use super::draft::Draft;
use super::form::{Arguments, CALL, CALL_END, FENCE, JSON_FENCE};
use super::forms::json;
use super::literal::JSON;
use super::scan::{Found, Miss, Scan};

/// What stands between a call and the text after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The form's closing marker.
    Marker,
    Nothing,
    /// Another call follows, with no marker of its own.
    Listed,
}

impl Draft<'_> {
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

    /// Passes the markers after the arguments. What looks like more arguments means that they were closed too early.
    fn ending(&self, scan: &mut Scan, fenced: bool) -> Found<Ending> {
        let closing = [&[CALL_END], self.form.close.as_slice()].concat();
        let passed = [&["]", "}"], self.form.call_ends, fenced.then_some(FENCE).as_slice()].concat();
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
