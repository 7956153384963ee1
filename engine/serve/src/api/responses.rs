//! OpenAI's `/v1/responses`. Nothing is stored, so each request carries its whole conversation.

use serde_json::{Value, json};
use strata_text::{Message, Role, ToolCall};

use super::content;
use super::fields::{self, MAX_LOGPROBS};
use super::shapes::{Logprobs, merged, now};
use crate::answer::{Answer, Block, Change, Ending, Kind, Outcome, Step, new_id};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::http::{Events, Writer};
use crate::job::{Input, Job};
use crate::service::Service;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    if let Some(field) =
        ["previous_response_id", "conversation"].map(|key| body.get(key)).iter().find(|it| !it.is_absent())
    {
        return Err(field.error("is not supported, as nothing is stored; send the whole conversation in `input`"));
    }
    for key in ["background", "prompt"] {
        body.get(key).unsupported(false)?;
    }
    let chat = fields::chat(body, "input", messages(body)?, fields::effort(&body.get("reasoning").get("effort"))?)?;
    let mut job = fields::job(body, service, Input::Chat(chat))?;
    fields::format(&mut job, &body.get("text").get("format"))?;
    job.tool_choice = fields::tool_choice(&body.get("tool_choice"))?;
    let top = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    let included = body.get("include").items()?.any(|item| item.value == "message.output_text.logprobs");
    job.logprobs = (included || top > Some(0)).then_some(top.unwrap_or(0));

    let id = new_id("");
    let mut head = json!({
        "id": format!("resp_{id}"), "object": "response", "created_at": now(), "model": service.name,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
        "store": false, "parallel_tool_calls": job.parallel_calls, "tools": [], "tool_choice": "auto",
    });
    for key in ["instructions", "max_output_tokens", "metadata", "temperature", "text", "tool_choice", "tools", "top_p"]
    {
        if let Some(value) = body.value.get(key).filter(|value| !value.is_null()) {
            head[key] = value.clone();
        }
    }
    let logprobs = Logprobs::new(service, job.logprobs);
    Ok((job, Box::new(ResponseWriter { id, head, logprobs, described: 0, sequence: 0 })))
}

fn messages(body: &Field) -> Result<Vec<Message>> {
    let (input, mut messages) = (body.get("input"), Vec::new());
    match input.value.as_str() {
        Some(text) => messages.push(Message::user(text)),
        None => input.items()?.try_for_each(|item| push_item(&item, &mut messages))?,
    }
    if let Some(instructions) = body.get("instructions").text()?.filter(|_| !messages.is_empty()) {
        messages.insert(0, Message::system(instructions));
    }
    Ok(messages)
}

fn push_item(item: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let call_id = || item.get("call_id").required_text().map(|id| Some(id.to_owned()));
    match item.get("type").text()?.unwrap_or("message") {
        "message" => match content::message(fields::role(&item.get("role"))?, &item.get("content"))? {
            message if message.role == Role::Assistant => assistant(messages).content += &message.content,
            message => messages.push(message),
        },
        "reasoning" => {
            let text = content::message(Role::Assistant, &item.get("content").or(item.get("summary")))?.content;
            *assistant(messages).reasoning.get_or_insert_default() += &text;
        }
        "function_call" => {
            let (name, arguments) = (item.get("name").required_text()?, item.get("arguments").required_text()?);
            assistant(messages).tool_calls.push(ToolCall::new(call_id()?, name, arguments));
        }
        "function_call_output" => {
            let mut result = content::message(Role::Tool, &item.get("output"))?;
            result.tool_call_id = call_id()?;
            messages.push(result);
        }
        _ => return Err(item.get("type").must_be("message, reasoning, function_call or function_call_output")),
    }
    Ok(())
}

/// The assistant's current turn, which this protocol spreads over several items.
fn assistant(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::assistant(""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

struct ResponseWriter {
    id: String,
    head: Value,
    logprobs: Option<Logprobs>,
    /// The tokens whose log-probabilities were streamed, or belong to no text.
    described: usize,
    sequence: usize,
}

impl ResponseWriter {
    fn item_id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.id)
    }

    fn logprobs(&self, answer: &Answer, tokens: std::ops::Range<usize>) -> Value {
        self.logprobs.as_ref().map_or(json!([]), |logprobs| logprobs.entries(&answer.tokens[tokens]))
    }

    /// The content of a block that is not a call.
    fn part(&self, answer: &Answer, block: &Block, whole: bool) -> Value {
        let (text, tokens) = if whole { (block.text.as_str(), block.tokens.clone()) } else { ("", 0..0) };
        match block.kind {
            Kind::Reasoning => json!({ "type": "reasoning_text", "text": text }),
            _ => {
                let logprobs = self.logprobs(answer, tokens);
                json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": logprobs })
            }
        }
    }

    fn item(&self, answer: &Answer, index: usize, status: Status) -> Value {
        let (block, whole) = (&answer.blocks[index], status != Status::InProgress);
        let content = || Value::from_iter(whole.then(|| self.part(answer, block, true)));
        let fields = match &block.kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content() }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content() }),
            Kind::Call { id, name, .. } => {
                let arguments = if whole { block.text.as_str() } else { "" };
                json!({ "type": "function_call", "call_id": id, "name": name, "arguments": arguments })
            }
        };
        merged(json!({ "id": self.item_id(index, &block.kind), "status": status.name() }), fields)
    }

    fn emit(&mut self, name: &str, fields: Value, events: &mut Events) {
        events.typed(merged(json!({ "type": format!("response.{name}"), "sequence_number": self.sequence }), fields));
        self.sequence += 1;
    }

    /// The events of one change, by name.
    fn describe(&mut self, answer: &Answer, change: &Change, outcome: Option<&Outcome>) -> Vec<(String, Value)> {
        let (Change::Open(index) | Change::Append(index, _) | Change::Close(index)) = *change;
        let block = &answer.blocks[index];
        let mut place = json!({ "item_id": self.item_id(index, &block.kind), "output_index": index });
        let (stream, has_part) = match block.kind {
            Kind::Reasoning => ("reasoning_text", true),
            Kind::Text => ("output_text", true),
            Kind::Call { .. } => ("function_call_arguments", false),
        };
        if has_part {
            place["content_index"] = 0.into();
        }
        let placed = |name: String, fields| (name, merged(place.clone(), fields));
        let item = |end, status| {
            (format!("output_item.{end}"), json!({ "output_index": index, "item": self.item(answer, index, status) }))
        };
        let part = |end, whole| {
            has_part.then(|| placed(format!("content_part.{end}"), json!({ "part": self.part(answer, block, whole) })))
        };
        match change {
            Change::Open(_) => {
                [Some(item("added", Status::InProgress)), part("added", false)].into_iter().flatten().collect()
            }
            Change::Append(_, text) => {
                let mut fields = json!({ "delta": text });
                if block.kind == Kind::Text {
                    fields["logprobs"] = self.logprobs(answer, self.described.min(block.tokens.end)..block.tokens.end);
                }
                self.described = block.tokens.end;
                vec![placed(format!("{stream}.delta"), fields)]
            }
            Change::Close(_) => {
                let fields = match &block.kind {
                    Kind::Reasoning => json!({ "text": block.text }),
                    Kind::Text => {
                        json!({ "text": block.text, "logprobs": self.logprobs(answer, block.tokens.clone()) })
                    }
                    Kind::Call { name, .. } => json!({ "name": name, "arguments": block.text }),
                };
                let status = outcome.map_or(Status::Completed, |outcome| Status::of_item(answer, index, outcome));
                let done = placed(format!("{stream}.done"), fields);
                [Some(done), part("done", true), Some(item("done", status))].into_iter().flatten().collect()
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    InProgress,
    Completed,
    Incomplete,
}

impl Status {
    fn of(outcome: &Outcome) -> Self {
        if matches!(outcome.ending, Ending::Length | Ending::Context) { Self::Incomplete } else { Self::Completed }
    }

    /// Only the last item can have been cut short.
    fn of_item(answer: &Answer, index: usize, outcome: &Outcome) -> Self {
        if index + 1 == answer.blocks.len() { Self::of(outcome) } else { Self::Completed }
    }

    fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
            Self::Incomplete => "incomplete",
        }
    }
}

impl Writer for ResponseWriter {
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let item = |index| self.item(answer, index, Status::of_item(answer, index, outcome));
        let status = Status::of(outcome);
        let fields = json!({
            "status": status.name(),
            "incomplete_details": (status == Status::Incomplete).then(|| json!({ "reason": "max_output_tokens" })),
            "output": (0..answer.blocks.len()).map(item).collect::<Value>(),
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": { "cached_tokens": answer.cached_tokens, "cache_write_tokens": 0 },
                "output_tokens": answer.tokens.len(),
                "output_tokens_details": { "reasoning_tokens": answer.reasoning_tokens() },
                "total_tokens": answer.prompt_tokens + answer.tokens.len(),
            },
        });
        merged(self.head.clone(), fields)
    }

    fn start(&mut self, _: &Answer, events: &mut Events) {
        for name in ["created", "in_progress"] {
            self.emit(name, json!({ "response": self.head }), events);
        }
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        for change in &step.changes {
            for (name, fields) in self.describe(answer, change, step.outcome.as_ref()) {
                self.emit(&name, fields, events);
            }
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        let response = self.whole(answer, outcome);
        self.emit(Status::of(outcome).name(), json!({ "response": response }), events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        let failure = json!({ "status": "failed", "error": { "code": "server_error", "message": error.message } });
        self.emit("failed", json!({ "response": merged(self.head.clone(), failure) }), events);
    }
}
