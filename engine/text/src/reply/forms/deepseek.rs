//! DeepSeek-V3.1's form: `<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>` for each call, inside
//! `<｜tool▁calls▁begin｜>`. V3 and R1 write `function` in the name's place, and after the separator the name and a code block.

use crate::reply::form::{Arguments, FENCE, Form, JSON_FENCE};
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Scan};

const BEGIN: &str = "<｜tool▁call▁begin｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const END: &str = "<｜tool▁call▁end｜>";
const KIND: &str = "function";

pub(super) const FORM: Form = Form {
    open: "<｜tool▁calls▁begin｜>",
    close: Some("<｜tool▁calls▁end｜>"),
    unmarked: Some(BEGIN),
    name,
    arguments: Arguments::Literals(&JSON),
    call_ends: &[END, FENCE],
    tokens: &[BEGIN, SEPARATOR, END],
};

pub(super) fn write(name: &str, arguments: &str, fenced: bool) -> String {
    match fenced {
        true => format!("{BEGIN}{KIND}{SEPARATOR}{name}\n{JSON_FENCE}\n{arguments}\n{FENCE}{END}"),
        false => [BEGIN, name, SEPARATOR, arguments, END].concat(),
    }
}

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let mut name = scan.expect(BEGIN)?.spaces().identifier()?;
    scan.spaces().expect(SEPARATOR)?;
    if name == KIND && !scan.spaces().sees(&["{"])? {
        name = scan.identifier()?;
        scan.spaces().optional(&[JSON_FENCE, FENCE])?;
    }
    Ok(name)
}
