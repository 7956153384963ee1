//! Kimi K2's form: `<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>` for each call,
//! inside `<|tool_calls_section_begin|>`. What stands before the arguments is the call's id, which counts the calls.

use crate::reply::form::{Arguments, Form};
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Scan};

const BEGIN: &str = "<|tool_call_begin|>";
const ARGUMENTS: &str = "<|tool_call_argument_begin|>";
const END: &str = "<|tool_call_end|>";

pub(super) const FORM: Form = Form {
    open: "<|tool_calls_section_begin|>",
    close: Some("<|tool_calls_section_end|>"),
    unmarked: Some(BEGIN),
    name,
    arguments: Arguments::Literals(&JSON),
    call_ends: &[END],
    tokens: &[BEGIN, ARGUMENTS, END],
};

pub(super) fn write(id: &str, arguments: &str) -> String {
    [BEGIN, id, ARGUMENTS, arguments, END].concat()
}

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    scan.expect(BEGIN)?.spaces().optional(&["functions."])?;
    let id = scan.identifier()?;
    if scan.spaces().optional(&[ARGUMENTS])?.is_none() {
        scan.clone().expect("{")?;
    }
    Ok(id.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(':').unwrap_or(id))
}
