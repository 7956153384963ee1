//! Arguments that are written as in a programming language, turned into a JSON object.
//!
//! It reads JSON, Python's literals, keys without quotes and a form's own quotes. It forgives a comma too many or too
//! few, a line break in a string, and a missing last bracket.

use serde_json::Value;

use super::draft::{Draft, Reading};
use super::form::Literals;
use super::scan::{Found, Miss, Scan};
use super::schema::Types;
use super::value::{self, Written};

const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];
/// Clients' JSON parsers stop near 128.
const MAX_DEPTH: usize = 100;

pub(super) const JSON: Literals =
    Literals { brackets: ["{", "}"], raw_quotes: &[], ends_string: |_, _| Ok(()), is_json: true };

impl Literals {
    pub fn arguments(&self, scan: &mut Scan, draft: &mut Draft) -> Found<()> {
        let [open, close] = self.brackets;
        if scan.expect(open)?.spaces().sees(&["{"])? && open == "(" {
            JSON.arguments(scan, draft)?;
            return scan.spaces().expect(close).map(drop);
        }
        while scan.spaces().optional(&[close])?.is_none() {
            let mut ahead = *scan;
            ahead.optional(&["]"])?;
            if draft.sees_end(*ahead.spaces())? || (ahead.is_over() && draft.has_all(&[])) {
                draft.repaired = true;
                break;
            }
            let key = self.key(scan)?;
            self.argument(&key, scan, draft)?;
            draft.repaired |= !separator(scan, close)?;
        }
        Ok(())
    }

    pub fn argument(&self, key: &str, scan: &mut Scan, draft: &mut Draft) -> Found<()> {
        let types = draft.key(key)?;
        self.value(scan, draft, if self.is_json { Types::default() } else { types }, 0)
    }

    /// Writes a value to the draft, or as much of it as is certain.
    pub fn value(&self, scan: &mut Scan, draft: &mut Draft, types: Types, depth: usize) -> Found<()> {
        match scan.spaces().optional(&[self.raw_quotes, &QUOTES, &["{", "[", "("]].concat())? {
            Some("{") => self.nested(scan, draft, "}", depth + 1),
            Some("[") => self.nested(scan, draft, "]", depth + 1),
            Some("(") => self.nested(scan, draft, ")", depth + 1),
            Some(quote) => {
                let (mut text, mut stray) = (String::new(), false);
                let read = self.string(scan, quote, depth == 0, &mut text, &mut stray);
                if read.is_err() {
                    value::write_start(&text, &types, Written::String, &mut draft.json);
                    return read;
                }
                // A quote was not escaped, or the one that should have ended the value is missing.
                if stray {
                    draft.form.close.filter(|close| text.contains(close)).map_or(Ok(()), |_| Err(Miss::No))?;
                    let keys =
                        text.split_inclusive('=').filter_map(|part| part.strip_suffix('=')?.rsplit([' ', ',']).next());
                    draft.suspects.extend(keys.map(str::to_owned));
                    draft.repaired = true;
                }
                value::write(&text, &types, Written::String, &mut draft.json);
                Ok(())
            }
            None => {
                let word = scan.name("\"'()<[]{},")?;
                // Anything else is a placeholder such as `...`, or has run into the next argument.
                if !word.contains(char::is_alphanumeric) || word.contains([':', '=']) {
                    return Err(Miss::No);
                }
                value::write(word, &types, Written::Literal, &mut draft.json);
                Ok(())
            }
        }
    }

    fn nested(&self, scan: &mut Scan, draft: &mut Draft, close: &'static str, depth: usize) -> Found<()> {
        if depth > MAX_DEPTH {
            return Err(Miss::No);
        }
        let keyed = close == "}";
        draft.json.push(if keyed { '{' } else { '[' });
        let mut comma = "";
        while scan.spaces().optional(&[close])?.is_none() {
            draft.json.push_str(std::mem::replace(&mut comma, ","));
            if keyed {
                let key = self.key(scan)?;
                draft.json.extend([&Value::from(key.as_str()).to_string(), ":"]);
                draft.suspects.push(key);
            }
            self.value(scan, draft, Types::default(), depth)?;
            // Python joins two strings that have no comma between them.
            if !separator(scan, close)? && (!keyed || draft.reading == Reading::Exact) {
                return Err(Miss::No);
            }
        }
        draft.json.push(if keyed { '}' } else { ']' });
        Ok(())
    }

    /// Reads a key and the sign after it.
    pub fn key(&self, scan: &mut Scan) -> Found<String> {
        let key = match self.quoted(scan)? {
            Some(key) => key,
            None => scan.name("\"'()<[]{},:=")?.to_owned(),
        };
        scan.spaces().one_of(&[":", "="])?;
        Ok(key)
    }

    /// Reads a string, if one comes next.
    pub fn quoted(&self, scan: &mut Scan) -> Found<Option<String>> {
        let Some(quote) = scan.spaces().optional(&[self.raw_quotes, &["\"", "'"]].concat())? else { return Ok(None) };
        let mut text = String::new();
        self.string(scan, quote, false, &mut text, &mut false)?;
        Ok(Some(text))
    }

    /// Reads on from the opening quote. `stray` is set if such a quote stands in the text without an escape.
    fn string(
        &self,
        scan: &mut Scan,
        quote: &'static str,
        outermost: bool,
        text: &mut String,
        stray: &mut bool,
    ) -> Found<()> {
        loop {
            let (plain, rest) = scan.rest.split_at(scan.rest.find(['"', '\'', '<', '\\']).unwrap_or(scan.rest.len()));
            text.push_str(plain);
            scan.rest = rest;
            let mut after = *scan;
            if after.optional(&[quote])?.is_some() {
                if !outermost || Scan::succeeds((self.ends_string)(quote, after))? {
                    *scan = after;
                    return Ok(());
                }
                *stray = true;
            }
            text.push(if self.raw_quotes.contains(&quote) { scan.char()? } else { self.unescape(scan)? });
        }
    }

    /// Reads a character of a string. As in Python, a backslash that starts no escape stands for itself.
    fn unescape(&self, scan: &mut Scan) -> Found<char> {
        let c = scan.char()?;
        let mut after = *scan;
        match if c == '\\' { self.escape(&mut after) } else { Err(Miss::No) } {
            Err(Miss::No) => Ok(c),
            escaped => escaped.inspect(|_| *scan = after),
        }
    }

    fn escape(&self, scan: &mut Scan) -> Found<char> {
        let hex = |scan: &mut Scan, digits| {
            (0..digits).try_fold(0u32, |code, _| Ok(code << 4 | scan.char()?.to_digit(16).ok_or(Miss::No)?))
        };
        let code = match scan.char()? {
            c @ ('\\' | '"' | '\'') => c.into(),
            '/' if self.is_json => '/'.into(),
            'b' => 8,
            't' => 9,
            'n' => 10,
            'f' => 12,
            'r' => 13,
            'x' if !self.is_json => hex(scan, 2)?,
            'U' if !self.is_json => hex(scan, 8)?,
            'u' => match hex(scan, 4)? {
                high @ 0xd800..0xdc00 => match hex(scan.expect("\\u")?, 4)? {
                    low @ 0xdc00..0xe000 => 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00),
                    _ => return Err(Miss::No),
                },
                code => code,
            },
            _ => return Err(Miss::No),
        };
        char::from_u32(code).ok_or(Miss::No)
    }
}

/// Passes the comma after a member, and returns whether it or the closing bracket is there.
fn separator(scan: &mut Scan, close: &'static str) -> Found<bool> {
    Ok(scan.spaces().optional(&[","])?.is_some() || scan.sees(&[close])?)
}

/// A list or an object in Python's spelling, as JSON.
pub(super) fn respelled(text: &str, draft: &Draft) -> Option<String> {
    let (mut scan, mut own) = (Scan { rest: text.trim(), ended: true }, Draft::new(draft.form, &[], draft.reading));
    own.json.clear();
    scan.sees(&["[", "{"]).ok().filter(|&opens| opens)?;
    JSON.value(&mut scan, &mut own, Types::default(), 0).ok()?;
    scan.rest.is_empty().then_some(own.json)
}
