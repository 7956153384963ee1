//! Qwen's form: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with each tag
//! and each value on a line of its own.

use super::{Arguments, CALL, CALL_END, Form};
use crate::reply::scan::{Found, Scan};
use crate::reply::tags::Tags;
use crate::reply::value::Written;

pub(super) const FUNCTION: &str = "<function=";
pub(super) const PARAMETER: &str = "<parameter=";
const FUNCTION_END: &str = "</function>";

pub(super) const FORM: Form = Form {
    open: CALL,
    close: CALL_END,
    unmarked: Some(FUNCTION),
    name: |scan| rest_of_tag(scan.expect(FUNCTION)?),
    arguments: Arguments::Tags(&Tags {
        open: PARAMETER,
        key: |scan| Ok((rest_of_tag(scan)?, Written::Bare)),
        close: "</parameter>",
        ends: &[FUNCTION_END, CALL_END],
        own_lines: true,
    }),
    call_end: Some(FUNCTION_END),
    tokens: &[],
};

fn rest_of_tag<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.name("<>")?;
    scan.expect(">")?;
    Ok(name)
}
