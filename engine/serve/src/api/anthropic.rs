//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use serde_json::{Value, json};
use strata_text::{Message, Role, ToolCall};

use super::shapes::merged;
use super::{content, fields};
use crate::ReasoningDefault;
use crate::answer::{Answer, Change, Ending, Kind, Outcome, Step, new_id};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::http::{Events, Writer};
use crate::job::{Input, Job};
use crate::service::Service;

/// A system block that some agents send for accounting. It differs in each request, so no prefix would be reused.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    Ok((job(body, service)?, Box::new(MessageWriter { id: new_id("msg_"), model: service.name.clone() })))
}

pub fn count_tokens(body: &Field, service: &Service) -> Result<String> {
    let prompt = job(body, service)?.prompt(service)?;
    Ok(json!({ "input_tokens": service.engine.count_tokens(&prompt.tokens, &prompt.pictures)? }).to_string())
}

fn job(body: &Field, service: &Service) -> Result<Job> {
    let mut messages = Vec::new();
    for item in body.get("messages").items()? {
        push_turn(&item, &mut messages)?;
    }
    if let Some(system) = system(&body.get("system"))?.filter(|_| !messages.is_empty()) {
        messages.insert(0, Message::system(system));
    }
    body.get("thinking").object()?;
    let thinking = match body.get("thinking").get("type").text()? {
        Some(mode) => mode != "disabled",
        None => service.args.reasoning == ReasoningDefault::On,
    };
    let mut job = fields::job(body, service, Input::Chat(fields::chat(body, "messages", messages, Some(thinking))?))?;
    fields::format(&mut job, &body.get("output_config").get("format").or(body.get("output_format")))?;
    job.tool_choice = fields::tool_choice(&body.get("tool_choice"))?;
    job.parallel_calls = !body.get("tool_choice").get("disable_parallel_tool_use").is_true()?;
    Ok(job)
}

fn system(field: &Field) -> Result<Option<String>> {
    let mut parts = match field.value.as_str() {
        Some(text) => vec![text],
        None => field.items()?.map(|block| content::text(&block)).collect::<Result<_>>()?,
    };
    parts.retain(|text| !text.is_empty() && (text.trim_end().contains('\n') || !text.starts_with(BILLING_BLOCK)));
    Ok((!parts.is_empty()).then(|| parts.join("\n")))
}

/// Adds a turn: its tool results as messages of their own, then the rest.
fn push_turn(turn: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let (mut message, content) = (Message::new(fields::role(&turn.get("role"))?, ""), turn.get("content"));
    if !content.value.is_array() {
        message.content = content.value.as_str().ok_or_else(|| content.must_be("a string or a list of blocks"))?.into();
        messages.push(message);
        return Ok(());
    }
    let (mut parts, before) = (Vec::new(), messages.len());
    for block in content.items()? {
        match block.get("type").required_text()? {
            "thinking" => *message.reasoning.get_or_insert_default() += block.get("thinking").required_text()?,
            "redacted_thinking" => {}
            "tool_use" => message.tool_calls.push(ToolCall::new(
                Some(block.get("id").required_text()?.to_owned()),
                block.get("name").required_text()?,
                block.get("input").object()?.map_or(String::new(), |input| json!(input).to_string()),
            )),
            "tool_result" => {
                let failed = if block.get("is_error").is_true()? { "Error: " } else { "" };
                let mut result = content::message(Role::Tool, &block.get("content"))?;
                result.content.insert_str(0, failed);
                result.pictures.iter_mut().for_each(|picture| picture.at += failed.len());
                result.tool_call_id = Some(block.get("tool_use_id").required_text()?.to_owned());
                messages.push(result);
            }
            _ => parts.push(block),
        }
    }
    if !parts.is_empty() || messages.len() == before {
        let Message { content, pictures, .. } = content::of_parts(message.role, parts)?;
        (message.content, message.pictures) = (content, pictures);
        messages.push(message);
    }
    Ok(())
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

fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { id, name, .. } => {
            // A call that was cut short has no arguments to give; `stop_reason` says so.
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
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

impl Writer for MessageWriter {
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        merged(
            self.message(answer, answer.blocks.iter().map(|it| block(&it.kind, &it.text)).collect()),
            ending(outcome),
        )
    }

    fn start(&mut self, answer: &Answer, events: &mut Events) {
        events.typed(json!({ "type": "message_start", "message": self.message(answer, json!([])) }));
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        for change in &step.changes {
            events.typed(match change {
                Change::Open(index) => {
                    let empty = block(&answer.blocks[*index].kind, "");
                    json!({ "type": "content_block_start", "index": index, "content_block": empty })
                }
                Change::Append(index, text) => {
                    let delta = match answer.blocks[*index].kind {
                        Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                        Kind::Text => json!({ "type": "text_delta", "text": text }),
                        Kind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
                    };
                    json!({ "type": "content_block_delta", "index": index, "delta": delta })
                }
                Change::Close(index) => json!({ "type": "content_block_stop", "index": index }),
            });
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
