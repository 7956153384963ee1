//! OpenAI's `/v1/responses`. Nothing is stored, so each request carries its whole conversation.

mod input;
mod output;

use self::output::ResponseWriter;
use super::fields::{self, MAX_LOGPROBS};
use super::transcript::Transcript;
use crate::error::Result;
use crate::field::Field;
use crate::job::Job;
use crate::protocol::Writer;
use crate::service::Service;

const NOT_STORED: &str = "is not supported, as nothing is stored; send the whole conversation in `input`";

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let stored = body.any(&["previous_response_id", "conversation"]);
    if !stored.is_absent() {
        return Err(stored.error(NOT_STORED));
    }
    body.get("prompt").unsupported(())?;
    fields::one_choice(body)?;
    let mut transcript = Transcript::new(body, service)?;
    transcript.instruct(&body.get("instructions"))?;
    input::read(&body.get("input"), &mut transcript)?;
    let (mut job, tools) = transcript.job(body, &body.get("input"))?;
    let top = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    let included = body.get("include").items()?.any(|item| item.value == "message.output_text.logprobs");
    job.logprobs = (included || top > Some(0)).then_some(top.unwrap_or(0));
    let writer = ResponseWriter::new(body, &job, tools, service);
    Ok((job, Box::new(writer)))
}
