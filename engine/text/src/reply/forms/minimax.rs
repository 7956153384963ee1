//! MiniMax-M2's form:
//!
//! ```text
//! <minimax:tool_call>
//! <invoke name="NAME">
//! <parameter name="KEY">VALUE</parameter>
//! </invoke>
//! </minimax:tool_call>
//! ```

use super::dsml::name_attribute;
use crate::reply::form::{Arguments, Form, Tags};
use crate::reply::scan::{Found, Scan};
use crate::reply::value::Written;

const INVOKE: &str = "<invoke";
const INVOKE_END: &str = "</invoke>";
const CALLS_END: &str = "</minimax:tool_call>";

pub(super) const FORM: Form = Form {
    open: "<minimax:tool_call>",
    close: Some(CALLS_END),
    unmarked: Some(INVOKE),
    name,
    arguments: Arguments::Tags(&Tags {
        open: "<parameter",
        key,
        close: "</parameter>",
        ends: &[INVOKE_END, CALLS_END],
        own_lines: false,
    }),
    call_ends: &[INVOKE_END],
    tokens: &[],
};

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    Ok(key(scan.expect(INVOKE)?)?.0)
}

fn key<'a>(scan: &mut Scan<'a>) -> Found<(&'a str, Written)> {
    let key = name_attribute(scan)?;
    scan.expect(">")?;
    Ok((key, Written::Bare))
}
