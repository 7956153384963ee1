//! Raw prompts: text, token ids, or a list that mixes them. Their text may spell control tokens.

use serde_json::Value;
use strata_text::{Encode, Token};

use super::fields::{self, MAX_CHOICES};
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::service::Service;

/// The field of each prompt. A list with no token id of its own holds several.
pub fn listed<'a>(body: &Field<'a>) -> Result<Vec<Field<'a>>> {
    let field = body.get("prompt");
    match field.value.as_array().filter(|items| !items.is_empty() && !items.iter().any(Value::is_number)) {
        Some(all) if all.len() > MAX_CHOICES => {
            Err(field.error(format!("holds {} prompts; the limit is {MAX_CHOICES}", all.len())))
        }
        Some(_) => Ok(field.items()?.collect()),
        None => Ok(vec![field]),
    }
}

/// A job of the body's prompts, and their tokens.
pub fn job(body: &Field, service: &Service) -> Result<(Job, Vec<Vec<Token>>)> {
    body.get("tools").unsupported(())?;
    let add_bos = body.get("add_special_tokens").flag()?.unwrap_or(true);
    let prompts: Vec<_> = listed(body)?.iter().map(|field| tokens(field, add_bos, service)).collect::<Result<_>>()?;
    Ok((fields::job(body, service, Input::Prompts(prompts.clone()))?, prompts))
}

fn tokens(field: &Field, add_bos: bool, service: &Service) -> Result<Vec<Token>> {
    let encode = |text, first: bool| service.tokenizer().encode_with(text, Encode::PROMPT.add_bos(add_bos && first));
    let mut tokens = Vec::new();
    match field.value {
        Value::String(text) => tokens = encode(text, true),
        Value::Array(_) => {
            for item in field.items()? {
                match item.value {
                    Value::String(text) => tokens.extend(encode(text, tokens.is_empty())),
                    _ => tokens.push(item.token(service.engine.vocabulary())?),
                }
            }
        }
        _ => return Err(field.must_be("a string or a list of token ids")),
    }
    if tokens.is_empty() { Err(field.error("is empty; give at least one token")) } else { Ok(tokens) }
}
