//! A response, and the events that stream it.

use serde_json::{Value, json};

use crate::answer::{Answer, Block, Change, Ending, Kind, Outcome, Step, new_id};
use crate::api::shapes::{Logprobs, merged, now};
use crate::api::tools::{ToolKind, ToolNames, custom_input};
use crate::error::ApiError;
use crate::field::Field;
use crate::job::Job;
use crate::protocol::{Events, Writer};
use crate::service::Service;

/// The fields of a request that its response repeats.
const REPEATED: [&str; 8] =
    ["instructions", "max_output_tokens", "metadata", "temperature", "text", "tool_choice", "tools", "top_p"];

pub struct ResponseWriter {
    id: String,
    head: Value,
    tools: ToolNames,
    logprobs: Option<Logprobs>,
    /// The tokens whose log-probabilities were streamed, or belong to no text.
    described: usize,
    sequence: usize,
}

impl ResponseWriter {
    pub fn new(body: &Field, job: &Job, tools: ToolNames, service: &Service) -> Self {
        let id = new_id("");
        let mut head = json!({
            "id": format!("resp_{id}"), "object": "response", "created_at": now(), "model": service.name,
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "store": false, "parallel_tool_calls": body.get("parallel_tool_calls").value != false,
            "tools": [], "tool_choice": "auto",
        });
        for key in REPEATED.into_iter().filter(|key| !body.get(key).is_absent()) {
            head[key] = body.value[key].clone();
        }
        Self { id, head, tools, logprobs: Logprobs::new(service, job.logprobs), described: 0, sequence: 0 }
    }

    fn tool_kind(&self, kind: &Kind) -> Option<ToolKind> {
        if let Kind::Call { name, .. } = kind { Some(self.tools.origin(name).2) } else { None }
    }

    fn item_id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match self.tool_kind(kind) {
            None if *kind == Kind::Reasoning => "rs",
            None => "msg",
            Some(ToolKind::Function) => "fc",
            Some(ToolKind::Custom) => "ctc",
            Some(ToolKind::Search) => "tsc",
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
                let ((namespace, name, kind), text) = (self.tools.origin(name), if whole { &block.text } else { "" });
                let mut call = match kind {
                    ToolKind::Function => json!({ "type": "function_call", "name": name, "arguments": text }),
                    ToolKind::Custom => {
                        json!({ "type": "custom_tool_call", "name": name, "input": custom_input(text) })
                    }
                    ToolKind::Search => {
                        let arguments = block.arguments().filter(|_| whole).unwrap_or_default();
                        json!({ "type": "tool_search_call", "execution": "client", "arguments": arguments })
                    }
                };
                call["call_id"] = id.as_str().into();
                namespace.into_iter().for_each(|namespace| call["namespace"] = namespace.into());
                call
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
        let (index, block) = (change.index(), &answer.blocks[change.index()]);
        let tool = self.tool_kind(&block.kind);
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
            // Only a function's arguments are as the model writes them.
            Change::Append(..) if tool.is_some_and(|tool| tool != ToolKind::Function) => Vec::new(),
            // Codex runs every call that is done, whatever its status.
            Change::Close(_) if block.is_broken() => Vec::new(),
            Change::Close(_) if tool == Some(ToolKind::Search) => vec![item("done", Status::Completed)],
            Change::Close(_) if tool == Some(ToolKind::Custom) => {
                let input = custom_input(&block.text);
                vec![
                    placed("custom_tool_call_input.delta".into(), json!({ "delta": input })),
                    placed("custom_tool_call_input.done".into(), json!({ "input": input })),
                    item("done", Status::Completed),
                ]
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
                    Kind::Call { name, .. } => json!({ "name": self.tools.origin(name).1, "arguments": block.text }),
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
        let block = &answer.blocks[index];
        let may_be_cut = block.is_broken() || !matches!(block.kind, Kind::Call { .. });
        if index + 1 == answer.blocks.len() && may_be_cut { Self::of(outcome) } else { Self::Completed }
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
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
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

    /// Codex gives up on a stream that has only comments.
    fn keep_alive(&mut self, events: &mut Events) {
        let names = if self.sequence == 0 { &["created", "in_progress"][..] } else { &["in_progress"] };
        for name in names {
            self.emit(name, json!({ "response": self.head }), events);
        }
    }

    fn start(&mut self, _: &Answer, events: &mut Events) {
        if self.sequence == 0 {
            self.keep_alive(events);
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
        let response = self.choice(answer, outcome);
        self.emit(Status::of(outcome).name(), json!({ "response": response }), events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        let failure = json!({ "status": "failed", "error": { "code": "server_error", "message": error.message } });
        self.emit("failed", json!({ "response": merged(self.head.clone(), failure) }), events);
    }
}
