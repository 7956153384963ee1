//! DeepSeek-V4's form:
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="NAME">
//! <｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```

use crate::reply::form::{Arguments, Form, Tags};
use crate::reply::scan::{Found, Scan};
use crate::reply::value::Written;

pub(super) const TOKEN: &str = "｜DSML｜";
const INVOKE: &str = "<｜DSML｜invoke";
const INVOKE_END: &str = "</｜DSML｜invoke>";
const CALLS_END: &str = "</｜DSML｜tool_calls>";

pub(super) const FORM: Form = Form {
    open: "<｜DSML｜tool_calls>",
    close: Some(CALLS_END),
    unmarked: Some(INVOKE),
    name,
    arguments: Arguments::Tags(&Tags {
        open: "<｜DSML｜parameter",
        key,
        close: "</｜DSML｜parameter>",
        ends: &[INVOKE_END, CALLS_END],
        own_lines: false,
    }),
    call_ends: &[INVOKE_END],
    tokens: &[TOKEN],
};

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = name_attribute(scan.expect(INVOKE)?)?;
    scan.expect(">")?;
    Ok(name)
}

fn key<'a>(scan: &mut Scan<'a>) -> Found<(&'a str, Written)> {
    const STRING: &str = "string=\"true\">";
    let key = name_attribute(scan)?;
    let written = match scan.one_of(&[STRING, "string=\"false\">", ">"])? {
        STRING => Written::String,
        ">" => Written::Bare,
        _ => Written::Literal,
    };
    Ok((key, written))
}

pub(super) fn name_attribute<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.spaces().expect("name=\"")?.name("\"")?;
    scan.expect("\"")?.spaces();
    Ok(name)
}
