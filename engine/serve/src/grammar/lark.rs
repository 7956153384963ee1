//! Writes grammars in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::schema::{Hold, prepared};
use super::terminals::regex;
use super::work::Work;
use super::{Format, gbnf};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// llguidance follows a client's rules by recursion, also on the engine's thread.
const MAX_RULES: usize = 1000;

/// A grammar as it is written. The first fault is kept, and reported at the end.
#[derive(Default)]
pub(super) struct Rules {
    lines: Vec<String>,
    bytes: usize,
    work: Work,
    fault: Option<String>,
}

impl Rules {
    /// Adds a rule and returns its name.
    pub fn add(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule{}", self.lines.len());
        self.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// Adds a terminal, which is matched as one piece.
    pub fn terminal(&mut self, body: &str) -> String {
        let name = format!("TERMINAL{}", self.lines.len());
        self.push(format!("{name}: {body}"));
        name
    }

    fn push(&mut self, line: String) {
        self.bytes += line.len();
        if self.bytes > MAX_GRAMMAR_BYTES {
            self.fail(format!("it takes more than the limit of {MAX_GRAMMAR_BYTES} bytes"));
        }
        self.lines.push(if self.has_failed() { String::new() } else { line });
    }

    pub fn fail(&mut self, why: String) {
        self.fault.get_or_insert(why);
    }

    pub fn has_failed(&self) -> bool {
        self.fault.is_some()
    }

    /// White space is fixed, because a model that may write any amount sometimes never stops.
    pub fn json(&mut self, schema: &Value, hold: Hold) -> String {
        if let Err(why) = self.work.admit(schema, hold == Hold::Exact) {
            self.fail(why);
        }
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "coerce_one_of": true, "lenient": hold != Hold::Exact,
        });
        schema.insert("x-guidance".into(), options);
        self.add("", &format!("%json {}", Value::Object(schema)))
    }

    pub fn format(&mut self, format: &Format) -> String {
        let fault = match format {
            Format::Schema(schema) => return self.json(&prepared(schema, Hold::Exact), Hold::Exact),
            Format::Choice(choices) if choices.is_empty() => "it lists no choice".into(),
            Format::Choice(choices) => {
                return self.terminal(
                    &Vec::from_iter(choices.iter().map(|it| Value::from(it.as_str()).to_string())).join(" | "),
                );
            }
            Format::Regex(pattern) => return self.terminal(&regex(pattern)),
            Format::Grammar(text) if text.len() > MAX_GRAMMAR_BYTES => {
                format!("the limit is {MAX_GRAMMAR_BYTES} bytes")
            }
            Format::Grammar(text) if gbnf::is_gbnf(text) => match gbnf::translated(text) {
                Ok((_, lines)) if lines.len() > MAX_RULES => format!("it has more than {MAX_RULES} rules"),
                Ok((root, lines)) => {
                    self.lines.extend(lines);
                    return root;
                }
                Err(why) => why,
            },
            Format::Grammar(text) => return self.lark(text),
        };
        self.fail(fault);
        String::new()
    }

    /// Adds a client's grammar, whose names are its own.
    pub fn lark(&mut self, text: &str) -> String {
        // The work on such a schema would not be bounded.
        if text.contains("%json") {
            self.fail("it holds `%json`; send a JSON schema as such".into());
        }
        if text.lines().filter(|line| line.contains(':')).count() > MAX_RULES {
            self.fail(format!("it has more than {MAX_RULES} rules"));
        }
        self.add("", &format!("%lark {{\n{text}\n}}"))
    }

    /// The grammar whose reply is `start`.
    pub fn finish(self, start: &str) -> Result<String, String> {
        self.fault.map_or_else(|| Ok(format!("start: {start}\n{}", self.lines.join("\n"))), Err)
    }
}
