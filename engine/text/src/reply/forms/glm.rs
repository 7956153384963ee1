//! GLM's form: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. Before GLM-4.7, line
//! breaks stand between the tags.

use crate::reply::form::{Arguments, CALL, CALL_END, Form, Tags};
use crate::reply::scan::{Found, Miss, Scan};
use crate::reply::value::Written;

pub(super) const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const VALUE_END: &str = "</arg_value>";

pub(super) const FORM: Form = Form {
    open: CALL,
    close: Some(CALL_END),
    unmarked: None,
    name,
    arguments: Arguments::Tags(&Tags { open: KEY, key, close: VALUE_END, ends: &[CALL_END], own_lines: false }),
    call_ends: &[],
    tokens: &[KEY, KEY_END, VALUE, VALUE_END],
};

/// Only the tag after it tells a name from a word of prose.
fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    let name = scan.identifier()?;
    scan.clone().spaces().one_of(&[KEY, CALL_END, "{"])?;
    Ok(name)
}

fn key<'a>(scan: &mut Scan<'a>) -> Found<(&'a str, Written)> {
    let key = scan.name("<")?;
    // Either tag is enough to part the key from the value.
    if scan.one_of(&[KEY_END, VALUE])? == KEY_END {
        let mut ahead = *scan;
        if ahead.spaces().optional(&[VALUE])?.is_some() {
            *scan = ahead;
        } else if ahead.sees(&["<"])? {
            return Err(Miss::No);
        }
    }
    Ok((key, Written::Bare))
}
