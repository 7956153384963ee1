//! OpenAI's `/v1/completions`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use strata_runtime::Generated;
use strata_text::Token;

use super::envelope::Envelope;
use super::fields::MAX_LOGPROBS;
use super::prompts;
use super::shapes::{Logprobs, added, finite};
use crate::answer::{Answer, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::job::Job;
use crate::protocol::{Events, Writer};
use crate::service::Service;

/// Bounds the tokens that a reply echoes, each with its alternatives. They cost far less time than generated ones.
const MAX_ECHOED: usize = 1 << 20;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let (mut job, tokens) = prompts::job(body, service)?;
    job.logprobs = body.get("logprobs").count(MAX_LOGPROBS)?;
    let mut echoes = Vec::new();
    if body.get("echo").is_true()? {
        let size = tokens.iter().map(Vec::len).sum::<usize>() * job.samples * (1 + job.logprobs.unwrap_or(0));
        if size > MAX_ECHOED {
            let problem = format!("asks for {size} tokens and alternatives; the limit is {MAX_ECHOED}, so send fewer");
            return Err(body.get("echo").error(problem));
        }
        job.prompt_logprobs = job.logprobs;
        echoes.extend(
            prompts::listed(body)?.iter().zip(&tokens).map(|(field, tokens)| Echo::new(field, tokens, service)),
        );
    }
    let envelope = Envelope::new(body, &job, service, "cmpl-", "text_completion")?;
    let (logprobs, samples) = (Logprobs::new(service, job.logprobs), job.samples);
    Ok((job, Box::new(CompletionWriter { envelope, logprobs, echoes, samples, offsets: HashMap::new() })))
}

/// A prompt that its answers repeat.
struct Echo {
    text: String,
    first: Token,
    /// The characters that the tokenizer has put before the text, as a BOS token.
    added: usize,
}

impl Echo {
    fn new(field: &Field, tokens: &[Token], service: &Service) -> Self {
        let spelled = service.tokenizer().decode(tokens);
        let text = field.value.as_str().unwrap_or(&spelled).to_owned();
        Self { added: spelled.strip_suffix(&text).map_or(0, |start| start.chars().count()), text, first: tokens[0] }
    }
}

struct CompletionWriter {
    envelope: Envelope,
    logprobs: Option<Logprobs>,
    /// One for each prompt, or none.
    echoes: Vec<Echo>,
    samples: usize,
    /// For each choice, the characters of the tokens that were described so far.
    offsets: HashMap<usize, usize>,
}

impl CompletionWriter {
    /// The next part of a choice, after the echo if it is the `first`.
    fn part(&mut self, answer: &Answer, first: bool, text: &str, tokens: &[Generated]) -> Value {
        let echo = self.echoes.get(answer.index / self.samples);
        let (added, echo_now) = (echo.map_or(0, |echo| echo.added), echo.filter(|_| first));
        let text = [echo_now.map_or("", |echo| &echo.text), text].concat();
        let Some(logprobs) = &self.logprobs else { return json!({ "text": text }) };
        // A client that scores a prompt drops the last token, so there even an end token is listed.
        let generated = if echo.is_some() { tokens.iter().collect() } else { Vec::from_iter(logprobs.shown(tokens)) };
        let scored = echo_now.iter().flat_map(|_| &answer.scores).chain(generated).map(|it| (it.id, Some(it)));
        let (mut texts, mut chosen, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
        let offset = self.offsets.entry(answer.index).or_default();
        for (id, token) in echo_now.map(|echo| (echo.first, None)).into_iter().chain(scored) {
            texts.push(logprobs.text(id));
            chosen.push(token.and_then(|token| token.logprob).map(finite));
            tops.push(token.map(|token| alternatives(token, logprobs)));
            offsets.push(offset.saturating_sub(added));
            *offset += logprobs.characters(id);
        }
        let logprobs =
            json!({ "tokens": texts, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets });
        json!({ "text": text, "logprobs": logprobs })
    }
}

/// The likeliest tokens, and the one that came.
fn alternatives(token: &Generated, logprobs: &Logprobs) -> Map<String, Value> {
    let mut top = Map::new();
    for (id, logprob) in token.top.iter().copied().chain(token.logprob.map(|logprob| (token.id, logprob))) {
        top.entry(logprobs.text(id)).or_insert(finite(logprob).into());
    }
    top
}

impl Writer for CompletionWriter {
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let fields = self.part(answer, true, &answer.joined(&Kind::Text), &answer.tokens);
        self.envelope.close(fields, answer, outcome)
    }

    fn whole(&mut self, choices: Vec<Value>) -> Value {
        self.envelope.whole(choices)
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        let first = (step.token || step.outcome.is_some()) && answer.tokens.len() == usize::from(step.token);
        let text = step.text();
        if !text.is_empty() || (step.token && self.logprobs.is_some()) || (first && !self.echoes.is_empty()) {
            let fields = self.part(answer, first, &text, added(answer, step));
            events.data(self.envelope.chunk(answer.index, fields));
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        self.envelope.finish(json!({ "text": "" }), answer, outcome, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Dialect::OpenAi));
    }
}
