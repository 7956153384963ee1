//! What sets one form of tool call apart from another.

use super::scan::{Found, Scan};
use super::value::Written;

/// A JSON call between these is read whatever the form.
pub(super) const CALL: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
pub(super) const JSON_FENCE: &str = "```json";
pub(super) const FENCE: &str = "```";

/// What the parser knows of a form.
#[derive(Debug)]
pub(super) struct Form {
    /// One call or more stand between `open` and `close`, if the form has such a marker.
    pub open: &'static str,
    pub close: Option<&'static str>,
    /// The start of a call, if that is plain enough to be found where the model left out `open`.
    pub unmarked: Option<&'static str>,
    /// Reads from the start of a call to its arguments, and returns the tool's name.
    pub name: for<'a> fn(&mut Scan<'a>) -> Found<&'a str>,
    pub arguments: Arguments,
    /// What may follow the arguments.
    pub call_ends: &'static [&'static str],
    /// The other parts that a vocabulary may have as control tokens.
    pub tokens: &'static [&'static str],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Arguments {
    Tags(&'static Tags),
    Literals(&'static Literals),
}

/// The tags of a form. All start with `<`.
#[derive(Debug)]
pub(super) struct Tags {
    /// Starts an argument.
    pub open: &'static str,
    /// Reads on from there to the value, and returns the key.
    pub key: for<'a> fn(&mut Scan<'a>) -> Found<(&'a str, Written)>,
    /// Ends the value.
    pub close: &'static str,
    /// Each of these ends the arguments. The first is the proper one.
    pub ends: &'static [&'static str],
    /// A line break on either side of a value belongs to the tags.
    pub own_lines: bool,
}

/// What sets a form's literals apart.
#[derive(Debug)]
pub(super) struct Literals {
    /// They stand around the arguments.
    pub brackets: [&'static str; 2],
    /// Quotes between which nothing is escaped. They start with `<`.
    pub raw_quotes: &'static [&'static str],
    /// Succeeds if an argument's string ends at this quote, given what follows it.
    pub ends_string: fn(&str, Scan) -> Found<()>,
    /// Values have the type that they are written with, and JSON's escapes.
    pub is_json: bool,
}
