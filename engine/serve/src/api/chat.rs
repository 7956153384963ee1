//! OpenAI's `/v1/chat/completions`.

use serde_json::{Value, json};
use strata_runtime::Generated;
use strata_text::{Chat, Message, ToolCall};

use super::content;
use super::fields::{self, MAX_LOGPROBS};
use super::shapes::{Envelope, Logprobs, added};
use crate::answer::{Answer, Change, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::http::{Events, Writer};
use crate::job::{Input, Job};
use crate::service::Service;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    for key in ["functions", "audio"] {
        body.get(key).unsupported(())?;
    }
    let mut job = fields::job(body, service, Input::Chat(chat(body)?))?;
    fields::format(&mut job, &body.get("response_format"))?;
    job.tool_choice = fields::tool_choice(&body.get("tool_choice"))?;
    let top = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    job.logprobs = (body.get("logprobs").is_true()? || top > Some(0)).then_some(top.unwrap_or(0));
    let object = if job.stream { "chat.completion.chunk" } else { "chat.completion" };
    let envelope = Envelope::new(body, service, "chatcmpl-", object)?;
    let writer = ChatWriter { envelope, logprobs: Logprobs::new(service, job.logprobs) };
    Ok((job, Box::new(writer)))
}

fn chat(body: &Field) -> Result<Chat> {
    let messages = body.get("messages").items()?.map(|item| message(&item)).collect::<Result<_>>()?;
    fields::chat(body, "messages", messages, fields::effort(&body.get("reasoning_effort"))?)
}

fn message(field: &Field) -> Result<Message> {
    let call = |call: Field| {
        let function = call.get("function");
        let arguments = match function.get("arguments").value {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        Ok(ToolCall::new(call.get("id").text()?.map(str::to_owned), function.get("name").required_text()?, arguments))
    };
    let mut message = content::message(fields::role(&field.get("role"))?, &field.get("content"))?;
    message.reasoning = field.get("reasoning_content").or(field.get("reasoning")).text()?.map(str::to_owned);
    message.tool_calls = field.get("tool_calls").items()?.map(call).collect::<Result<_>>()?;
    message.tool_call_id = field.get("tool_call_id").text()?.map(str::to_owned);
    Ok(message)
}

struct ChatWriter {
    envelope: Envelope,
    logprobs: Option<Logprobs>,
}

impl ChatWriter {
    fn logprobs(&self, tokens: &[Generated]) -> Option<Value> {
        self.logprobs.as_ref().map(|logprobs| json!({ "content": logprobs.entries(tokens), "refusal": null }))
    }
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn delta(answer: &Answer, change: &Change) -> Option<Value> {
    match change {
        Change::Open(index) => {
            let Kind::Call { id, name, number } = &answer.blocks[*index].kind else { return None };
            let mut call = call(id, name, "");
            call["index"] = json!(number);
            Some(json!({ "tool_calls": [call] }))
        }
        Change::Append(index, text) => Some(match &answer.blocks[*index].kind {
            Kind::Reasoning => json!({ "reasoning_content": text }),
            Kind::Text => json!({ "content": text }),
            Kind::Call { number, .. } => {
                json!({ "tool_calls": [{ "index": number, "function": { "arguments": text } }] })
            }
        }),
        Change::Close(_) => None,
    }
}

impl Writer for ChatWriter {
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let calls = answer.blocks.iter().filter_map(|block| match &block.kind {
            Kind::Call { id, name, .. } => Some(call(id, name, &block.text)),
            _ => None,
        });
        let (calls, text, reasoning): (Vec<_>, _, _) =
            (calls.collect(), answer.joined(&Kind::Text), answer.joined(&Kind::Reasoning));
        let mut message =
            json!({ "role": "assistant", "content": (!text.is_empty() || calls.is_empty()).then_some(text) });
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.envelope.whole(json!({ "message": message, "logprobs": self.logprobs(&answer.tokens) }), answer, outcome)
    }

    fn start(&mut self, _: &Answer, events: &mut Events) {
        events.data(self.envelope.chunk(json!({ "delta": { "role": "assistant", "content": null } })));
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        let mut logprobs = self.logprobs(added(answer, step)).filter(|_| step.token);
        for delta in step.changes.iter().filter_map(|change| delta(answer, change)) {
            events.data(self.envelope.chunk(json!({ "delta": delta, "logprobs": logprobs.take() })));
        }
        if logprobs.is_some() {
            events.data(self.envelope.chunk(json!({ "delta": {}, "logprobs": logprobs })));
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        self.envelope.finish(json!({ "delta": {} }), answer, outcome, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Dialect::OpenAi));
    }
}
