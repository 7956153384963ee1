//! Gemma 4's form: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,{KEY:true}]}<tool_call|>`.

use crate::reply::form::{Arguments, Form, Literals};
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Scan};

const QUOTE: &str = "<|\"|>";

pub(super) const FORM: Form = Form {
    open: "<|tool_call>",
    close: Some("<tool_call|>"),
    unmarked: None,
    name,
    arguments: Arguments::Literals(&Literals { raw_quotes: &[QUOTE], is_json: false, ..JSON }),
    call_ends: &[],
    tokens: &[QUOTE],
};

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    scan.optional(&["call:"])?;
    let name = scan.spaces().identifier()?;
    scan.clone().spaces().expect("{")?;
    Ok(name)
}
