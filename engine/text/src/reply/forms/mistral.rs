//! The form of Mistral Small 3.2, Devstral and Ministral 3: `[TOOL_CALLS]NAME[ARGS]{"KEY": VALUE}`. The first has
//! `[CALL_ID]ID` before `[ARGS]`.

use crate::reply::form::{Arguments, Form};
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Scan};

pub(super) const ARGS: &str = "[ARGS]";
const CALL_ID: &str = "[CALL_ID]";

pub(super) const FORM: Form = Form {
    open: "[TOOL_CALLS]",
    close: None,
    unmarked: None,
    name,
    arguments: Arguments::Literals(&JSON),
    call_ends: &[],
    tokens: &[ARGS, CALL_ID],
};

pub(super) fn write(name: &str, id: Option<&str>, arguments: &str) -> String {
    let id = id.map(|id| format!("{CALL_ID}{id}")).unwrap_or_default();
    format!("{}{name}{id}{ARGS}{arguments}", FORM.open)
}

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.identifier()?;
    if scan.spaces().optional(&[CALL_ID])?.is_some() {
        scan.identifier()?;
    }
    if scan.optional(&[ARGS])?.is_none() {
        scan.clone().expect("{")?;
    }
    Ok(name)
}
