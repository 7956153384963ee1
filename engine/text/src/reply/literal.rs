//! Arguments that are written as in a programming language, turned into a JSON object.
//!
//! It reads JSON, Python's literals, keys without quotes and a form's own quotes.

use serde_json::Value;

use super::Progress;
use super::scan::{Found, Miss, Scan};
use super::value::{Pending, Types, Written, write_key};

const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];
/// A key is read again with each piece of text, until it is whole.
const MAX_KEY_BYTES: usize = 4096;

/// What sets a form's literals apart.
#[derive(Debug)]
pub(super) struct Literals {
    /// Ends the arguments.
    pub close: &'static str,
    /// Quotes between which nothing is escaped. They start with `<`.
    pub raw_quotes: &'static [&'static str],
    /// Succeeds if an argument's string ends at this quote, given what follows it.
    pub ends_string: fn(&str, Scan) -> Found<()>,
}

#[derive(Debug)]
pub(super) struct LiteralReader {
    literals: &'static Literals,
    schema: Value,
    /// The lists and objects that are open, the arguments first.
    levels: Vec<Level>,
    next: Next,
}

#[derive(Debug)]
struct Level {
    close: &'static str,
    keyed: bool,
    empty: bool,
}

#[derive(Debug)]
enum Next {
    /// A member, or the closing bracket.
    Member,
    Value(Types),
    /// More of a string that this quote ends.
    String(&'static str, Pending),
    Separator,
}

impl LiteralReader {
    pub fn new(literals: &'static Literals, schema: Value) -> Self {
        let levels = vec![Level { close: literals.close, keyed: true, empty: true }];
        Self { literals, schema, levels, next: Next::Member }
    }

    /// Reads on, and writes what follows the object's opening brace.
    pub fn read(&mut self, scan: &mut Scan, json: &mut String) -> Progress {
        while !self.levels.is_empty() {
            let mut ahead = *scan;
            match self.step(&mut ahead, json) {
                Ok(()) => *scan = ahead,
                Err(Miss::Unsure) => return Progress::Waiting,
                Err(Miss::No) => return Progress::Broken,
            }
        }
        Progress::Done
    }

    /// Changes nothing unless it succeeds.
    fn step(&mut self, scan: &mut Scan, json: &mut String) -> Found<()> {
        let outermost = self.levels.len() == 1;
        let Literals { raw_quotes, ends_string, .. } = *self.literals;
        let level = self.levels.last_mut().ok_or(Miss::No)?;
        self.next = match &mut self.next {
            Next::Member | Next::Separator if scan.spaces().optional(&[level.close])?.is_some() => {
                json.push(if level.keyed { '}' } else { ']' });
                self.levels.pop();
                Next::Separator
            }
            Next::Separator => scan.expect(",").map(|_| Next::Member)?,
            Next::Member => {
                let key = level.keyed.then(|| key(scan, raw_quotes)).transpose()?;
                json.extend((!std::mem::take(&mut level.empty)).then_some(','));
                key.iter().for_each(|key| write_key(key, json));
                Next::Value(key.filter(|_| outermost).map(|key| Types::of(&self.schema, &key)).unwrap_or_default())
            }
            Next::Value(types) => match scan.spaces().optional(&[raw_quotes, &QUOTES, &["{", "[", "("]].concat())? {
                Some(bracket @ ("{" | "[" | "(")) => {
                    let (open, close) = match bracket {
                        "{" => ('{', "}"),
                        "[" => ('[', "]"),
                        _ => ('[', ")"),
                    };
                    json.push(open);
                    self.levels.push(Level { close, keyed: open == '{', empty: true });
                    Next::Member
                }
                Some(quote) => Next::String(quote, Pending::open(std::mem::take(types), Written::String, json)),
                None => {
                    let word = scan.name("\"'()<[]{},")?;
                    let mut value = Pending::open(std::mem::take(types), Written::Literal, json);
                    value.push(word, json);
                    value.close(json);
                    Next::Separator
                }
            },
            Next::String(quote, value) => {
                let mut after = *scan;
                let end =
                    after.expect(quote).and_then(|rest| if outermost { ends_string(quote, *rest) } else { Ok(()) });
                if end == Err(Miss::No) {
                    let c = if raw_quotes.contains(quote) { scan.char()? } else { unescape(scan)? };
                    let plain = scan.rest.find(['"', '\'', '<', '\\']).unwrap_or(scan.rest.len());
                    value.push(&format!("{c}{}", &scan.rest[..plain]), json);
                    scan.rest = &scan.rest[plain..];
                    return Ok(());
                }
                end?;
                value.close(json);
                *scan = after;
                Next::Separator
            }
        };
        Ok(())
    }
}

/// Reads a key and the sign after it.
fn key(scan: &mut Scan, raw_quotes: &[&'static str]) -> Found<String> {
    let mut key = String::new();
    match scan.optional(&[raw_quotes, &["\"", "'"]].concat())? {
        None => key.push_str(scan.name("\"'()<[]{},:=")?),
        Some(quote) => {
            while key.len() < MAX_KEY_BYTES && scan.optional(&[quote])?.is_none() {
                key.push(unescape(scan)?);
            }
        }
    }
    scan.spaces().one_of(&[":", "="])?;
    Ok(key)
}

/// Reads a character of a string. As in Python, a backslash that starts no escape stands for itself.
fn unescape(scan: &mut Scan) -> Found<char> {
    let c = scan.char()?;
    let mut after = *scan;
    match if c == '\\' { escape(&mut after) } else { Err(Miss::No) } {
        Err(Miss::No) => Ok(c),
        escaped => escaped.inspect(|_| *scan = after),
    }
}

fn escape(scan: &mut Scan) -> Found<char> {
    let hex = |scan: &mut Scan, digits| {
        (0..digits).try_fold(0u32, |code, _| Ok(code << 4 | scan.char()?.to_digit(16).ok_or(Miss::No)?))
    };
    let code = match scan.char()? {
        c @ ('\\' | '"' | '\'') => c.into(),
        'b' => 8,
        't' => 9,
        'n' => 10,
        'f' => 12,
        'r' => 13,
        'x' => hex(scan, 2)?,
        'U' => hex(scan, 8)?,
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
