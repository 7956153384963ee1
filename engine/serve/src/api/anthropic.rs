//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use serde_json::{Value, json};
use strata_text::{Message, Role, ToolCall};

use super::fields;
use super::shapes::merged;
use super::transcript::{Transcript, role};
use crate::answer::{Answer, Block, Change, Ending, Kind, Outcome, Step, new_id};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::job::Job;
use crate::protocol::{Events, Writer};
use crate::service::Service;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    Ok((job(body, service)?, Box::new(MessageWriter { id: new_id("msg_"), model: service.name.clone() })))
}

pub fn count_tokens(body: &Field, service: &Service) -> Result<String> {
    let prompt = job(body, service)?.prompts(service)?.remove(0);
    Ok(json!({ "input_tokens": service.engine.count_tokens(&prompt.tokens, &prompt.pictures)? }).to_string())
}

fn job(body: &Field, service: &Service) -> Result<Job> {
    fields::one_choice(body)?;
    body.get("thread").unsupported(())?;
    let mut transcript = Transcript::new(body, service)?;
    // Any tool's result can load a deferred tool.
    (transcript.searches, transcript.reasoning.needs_switch) = (true, true);
    transcript.instruct(&body.get("system"))?;
    body.get("messages").items()?.try_for_each(|turn| push_turn(&turn, &mut transcript))?;
    Ok(transcript.job(body, &body.get("messages"))?.0)
}

/// Adds a turn: its tool results as messages of their own, then the rest.
fn push_turn(turn: &Field, transcript: &mut Transcript) -> Result<()> {
    let (role, content) = (role(&turn.get("role"))?, turn.get("content"));
    if !content.value.is_array() {
        content.value.as_str().ok_or_else(|| content.must_be("a string or a list of blocks"))?;
        return transcript.message(role, &content).map(|message| transcript.messages.push(message));
    }
    let (mut parts, mut calls, before) = (Vec::new(), Vec::new(), transcript.messages.len());
    for block in content.items()? {
        match block.get("type").required_text()? {
            "tool_use" => calls.push(ToolCall::new(
                Some(block.get("id").required_text()?.to_owned()),
                block.get("name").required_text()?,
                block.get("input").json_text(),
            )),
            "tool_result" => tool_result(&block, transcript).map(|result| transcript.messages.push(result))?,
            _ => parts.push(block),
        }
    }
    if !parts.is_empty() || !calls.is_empty() || transcript.messages.len() == before {
        let mut message = transcript.message_of_parts(role, &parts)?;
        message.tool_calls = calls;
        transcript.messages.push(message);
    }
    Ok(())
}

fn tool_result(block: &Field, transcript: &mut Transcript) -> Result<Message> {
    let failed = if block.get("is_error").is_true()? { "Error: " } else { "" };
    let mut result = transcript.message(Role::Tool, &block.get("content"))?;
    result.content.insert_str(0, failed);
    result.pictures.iter_mut().for_each(|picture| picture.at += failed.len());
    result.tool_call_id = Some(block.get("tool_use_id").required_text()?.to_owned());
    Ok(result)
}

struct MessageWriter {
    id: String,
    model: String,
}

impl MessageWriter {
    fn message(&self, answer: &Answer, content: Value) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": null, "stop_sequence": null, "usage": usage(answer),
        })
    }
}

fn content(block: &Block, whole: bool) -> Value {
    let text = if whole { &block.text } else { "" };
    match &block.kind {
        Kind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { id, name, .. } => {
            let input = block.arguments().filter(|_| whole).unwrap_or_default();
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
    }
}

fn event(block: &Block, change: &Change) -> Value {
    match change {
        Change::Open(index) => {
            json!({ "type": "content_block_start", "index": index, "content_block": content(block, false) })
        }
        Change::Append(index, text) => {
            let delta = match block.kind {
                Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                Kind::Text => json!({ "type": "text_delta", "text": text }),
                Kind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
            };
            json!({ "type": "content_block_delta", "index": index, "delta": delta })
        }
        Change::Close(index) => json!({ "type": "content_block_stop", "index": index }),
    }
}

/// Here the input tokens leave out the cached ones.
fn usage(answer: &Answer) -> Value {
    json!({
        "input_tokens": answer.prompt_tokens - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": answer.tokens.len(),
    })
}

fn ending(outcome: &Outcome) -> Value {
    let (reason, sequence) = match &outcome.ending {
        Ending::Turn => ("end_turn", None),
        Ending::Calls => ("tool_use", None),
        Ending::Stop(stop) => ("stop_sequence", Some(stop)),
        Ending::Length => ("max_tokens", None),
        Ending::Context => ("model_context_window_exceeded", None),
    };
    json!({ "stop_reason": reason, "stop_sequence": sequence })
}

/// This protocol cannot mark a call as cut short, and agents run every `tool_use` whatever `stop_reason` says. So a call
/// is sent only once it is whole.
impl Writer for MessageWriter {
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let blocks = answer.blocks.iter().filter(|block| !block.is_broken());
        merged(self.message(answer, blocks.map(|block| content(block, true)).collect()), ending(outcome))
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.typed(json!({ "type": "ping" }));
    }

    fn start(&mut self, answer: &Answer, events: &mut Events) {
        events.typed(json!({ "type": "message_start", "message": self.message(answer, json!([])) }));
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        for change in &step.changes {
            let block = &answer.blocks[change.index()];
            match (&block.kind, change) {
                (Kind::Call { .. }, &Change::Close(index)) if !block.is_broken() => {
                    let whole = [Change::Open(index), Change::Append(index, block.text.clone()), Change::Close(index)];
                    whole.iter().for_each(|change| events.typed(event(block, change)));
                }
                (Kind::Call { .. }, _) => {}
                _ => events.typed(event(block, change)),
            }
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        events.typed(json!({ "type": "message_delta", "delta": ending(outcome), "usage": usage(answer) }));
        events.typed(json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(error.body(Dialect::Anthropic));
    }
}
