//! Harmony, which gpt-oss writes. A reply is several messages, each with a header that says what it is:
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>final<|message|>ANSWER
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}
//! ```
//!
//! The recipient may also stand before the channel. The prompt has written the first `<|start|>assistant`.

use crate::reply::form::{Arguments, Form};
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Miss, Scan};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const RECIPIENT: &str = "to=";
const MAX_PARTS: usize = 16;

/// What a header starts with, but for the first.
pub(in crate::reply) const STARTS: [&str; 2] = [START, CHANNEL];
pub(in crate::reply) const TOKENS: [&str; 4] = [START, CHANNEL, CONSTRAIN, MESSAGE];

/// The `<|call|>` after a call ends the reply, so it is only seen where it is quoted.
pub(super) const FORM: Form = Form {
    open: START,
    close: None,
    unmarked: None,
    name,
    arguments: Arguments::Literals(&JSON),
    call_ends: &["<|call|>"],
    tokens: &[],
};

/// What a message is.
#[derive(PartialEq, Eq)]
pub(in crate::reply) enum Header {
    Reasoning,
    Answer,
    Call,
}

/// Passes a header, or a call's up to its recipient.
pub(in crate::reply) fn header(scan: &mut Scan) -> Found<Header> {
    let mut header = Header::Answer;
    for _ in 0..MAX_PARTS {
        // gpt-oss-20b at times starts with a channel that it addresses to itself, and then names another.
        let parts = [CHANNEL, CONSTRAIN, MESSAGE, "to=assistant", RECIPIENT, START, "assistant", " ", "json", "code"];
        match scan.one_of(&parts)? {
            CHANNEL => {
                let reasons = scan.one_of(&["analysis", "commentary", "final"])? == "analysis";
                header = if reasons { Header::Reasoning } else { Header::Answer };
            }
            CONSTRAIN => drop(scan.identifier()?),
            MESSAGE => return Ok(header),
            RECIPIENT => return Ok(Header::Call),
            _ => {}
        }
    }
    Err(Miss::No)
}

fn name<'a>(scan: &mut Scan<'a>) -> Found<&'a str> {
    if header(scan)? != Header::Call {
        return Err(Miss::No);
    }
    scan.optional(&["functions."])?;
    let name = scan.identifier()?;
    if header(scan)? == Header::Call { Err(Miss::No) } else { Ok(name) }
}
