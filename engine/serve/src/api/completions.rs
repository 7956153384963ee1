//! OpenAI's `/v1/completions`.

use serde_json::{Map, Value, json};
use strata_runtime::Generated;

use super::fields::{self, MAX_LOGPROBS};
use super::shapes::{Envelope, Logprobs, added, finite};
use crate::answer::{Answer, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::http::{Events, Writer};
use crate::job::{Input, Job};
use crate::service::Service;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    for key in ["echo", "suffix"] {
        body.get(key).unsupported(false)?;
    }
    let mut job = fields::job(body, service, Input::Tokens(fields::prompt(&body.get("prompt"), service)?))?;
    fields::format(&mut job, &body.get("response_format"))?;
    job.logprobs = body.get("logprobs").count(MAX_LOGPROBS)?;
    let envelope = Envelope::new(body, service, "cmpl-", "text_completion")?;
    let writer = CompletionWriter { envelope, logprobs: Logprobs::new(service, job.logprobs), offset: 0 };
    Ok((job, Box::new(writer)))
}

struct CompletionWriter {
    envelope: Envelope,
    logprobs: Option<Logprobs>,
    /// The characters of the tokens that were described so far.
    offset: usize,
}

impl CompletionWriter {
    fn choice(&mut self, text: &str, tokens: &[Generated]) -> Value {
        let Some(logprobs) = &self.logprobs else { return json!({ "text": text }) };
        let (mut texts, mut chosen, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
        for token in logprobs.shown(tokens) {
            let text = logprobs.text(token.id);
            offsets.push(self.offset);
            self.offset += text.chars().count();
            texts.push(text);
            chosen.push(token.logprob.map(finite));
            let mut top = Map::new();
            for &(id, logprob) in &token.top {
                top.entry(logprobs.text(id)).or_insert(finite(logprob).into());
            }
            tops.push(top);
        }
        let logprobs =
            json!({ "tokens": texts, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets });
        json!({ "text": text, "logprobs": logprobs })
    }
}

impl Writer for CompletionWriter {
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let choice = self.choice(&answer.joined(&Kind::Text), &answer.tokens);
        self.envelope.whole(choice, answer, outcome)
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        let text = step.text();
        if !text.is_empty() || (step.token && self.logprobs.is_some()) {
            let choice = self.choice(&text, added(answer, step));
            events.data(self.envelope.chunk(choice));
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        self.envelope.finish(json!({ "text": "" }), answer, outcome, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Dialect::OpenAi));
    }
}
