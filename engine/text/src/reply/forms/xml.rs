//! Qwen's form: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with each tag
//! and each value on a line of its own.

use crate::reply::form::{Arguments, CALL, CALL_END, Form, Tags};
use crate::reply::scan::{Found, Scan};
use crate::reply::value::Written;

pub(super) const FUNCTION: &str = "<function=";
pub(super) const PARAMETER: &str = "<parameter=";
const FUNCTION_END: &str = "</function>";

pub(super) const FORM: Form = Form {
    open: CALL,
    close: Some(CALL_END),
    unmarked: Some(FUNCTION),
    name: |scan| rest_of_tag(scan.expect("<function")?),
    arguments: Arguments::Tags(&Tags {
        open: "<parameter",
        key: |scan| Ok((rest_of_tag(scan)?, Written::Bare)),
        close: "</parameter>",
        ends: &[FUNCTION_END, CALL_END],
        own_lines: true,
    }),
    call_ends: &[FUNCTION_END],
    tokens: &[],
};

/// `=NAME>`. Models also write ` name="NAME">`, and end the line without the bracket.
fn rest_of_tag<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    scan.one_of(&["=", " name="])?;
    let name = scan.name("<>")?;
    if !scan.sees(&["\n"])? {
        scan.expect(">")?;
    }
    Ok(name.trim_matches('"'))
}
