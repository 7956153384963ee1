//! Gemma 4's form: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,{KEY:true}]}<tool_call|>`.

use super::{Arguments, Form};
use crate::reply::literal::Literals;
use crate::reply::scan::{Found, Scan};

const QUOTE: &str = "<|\"|>";

pub(super) const FORM: Form = Form {
    open: "<|tool_call>",
    close: "<tool_call|>",
    unmarked: None,
    name,
    arguments: Arguments::Literals(&Literals { close: "}", raw_quotes: &[QUOTE], ends_string: |_, _| Ok(()) }),
    call_end: None,
    tokens: &[QUOTE],
};

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.expect("call:")?.spaces().identifier()?;
    scan.spaces().expect("{")?;
    Ok(name)
}
