//! OpenAI's `/v1/chat/completions`.

use serde_json::{Value, json};
use strata_runtime::Generated;
use strata_text::{Role, ToolCall};

use super::envelope::Envelope;
use super::fields::MAX_LOGPROBS;
use super::shapes::{Logprobs, added, merged};
use super::tools::{ToolKind, ToolNames, custom_arguments, custom_input};
use super::transcript::{Transcript, role};
use crate::answer::{Answer, Block, Change, Kind, Outcome, Step};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::job::Job;
use crate::protocol::{Events, Writer};
use crate::service::Service;

pub fn read(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let mut transcript = Transcript::new(body, service)?;
    body.get("messages").items()?.try_for_each(|item| push_message(&item, &mut transcript))?;
    let (mut job, tools) = transcript.job(body, &body.get("messages"))?;
    let top = body.get("top_logprobs").count(MAX_LOGPROBS)?;
    job.logprobs = (body.get("logprobs").is_true()? || top > Some(0)).then_some(top.unwrap_or(0));
    let object = if job.stream { "chat.completion.chunk" } else { "chat.completion" };
    let writer = ChatWriter {
        envelope: Envelope::new(body, &job, service, "chatcmpl-", object)?,
        logprobs: Logprobs::new(service, job.logprobs),
        tools,
        shows_reasoning: body.get("include_reasoning").flag()? != Some(false),
        open: None,
    };
    Ok((job, Box::new(writer)))
}

fn push_message(field: &Field, transcript: &mut Transcript) -> Result<()> {
    let call = |call: Field| {
        let (spec, input) = (call.any(&["function", "custom"]), call.get("custom").get("input"));
        let spec = if call.get("name").is_absent() { spec } else { spec.or(call.clone()) };
        let arguments = input.text()?.map_or_else(|| spec.get("arguments").json_text(), custom_arguments);
        Ok(ToolCall::new(call.get("id").text()?.map(str::to_owned), transcript.tools.shown(&spec)?, arguments))
    };
    let older_call = Some(field.get("function_call")).filter(|call| !call.is_absent());
    let calls = field.get("tool_calls").items()?.chain(older_call).map(call).collect::<Result<_>>()?;
    let mut message = transcript.message(role(&field.get("role"))?, &field.any(&["content", "refusal"]))?;
    // A router may give the same reasoning in several ways.
    let blocks = transcript.message(Role::Assistant, &field.get("thinking_blocks"))?.reasoning;
    let given = field.any(&["reasoning_content", "reasoning"]).text()?.map(str::to_owned);
    message.reasoning = given.or(message.reasoning).or(blocks);
    message.name = field.get("name").text()?.map(str::to_owned);
    message.tool_calls = calls;
    message.tool_call_id = field.get("tool_call_id").text()?.map(str::to_owned);
    // A router may make a message of each system block, and the billing line leaves an empty one.
    if message.role != Role::System || !message.content.is_empty() || field.get("content").value == "" {
        transcript.messages.push(message);
    }
    Ok(())
}

struct ChatWriter {
    envelope: Envelope,
    logprobs: Option<Logprobs>,
    tools: ToolNames,
    shows_reasoning: bool,
    /// A choice whose stream has been opened, and has not ended.
    open: Option<usize>,
}

impl ChatWriter {
    fn logprobs(&self, tokens: &[Generated]) -> Option<Value> {
        self.logprobs.as_ref().map(|logprobs| json!({ "content": logprobs.entries(tokens), "refusal": null }))
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call { name, .. } if self.tools.origin(name).2 == ToolKind::Custom)
    }

    /// A block's call with these arguments, if it is one.
    fn call(&self, block: &Block, arguments: &str) -> Option<Value> {
        let Kind::Call { id, name, .. } = &block.kind else { return None };
        // Half of a custom tool's input would look like all of it.
        if self.is_custom(block) && block.is_broken() {
            return None;
        }
        Some(if self.is_custom(block) {
            json!({ "id": id, "type": "custom", "custom": { "name": name, "input": custom_input(arguments) } })
        } else {
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        })
    }

    fn delta(&self, answer: &Answer, change: &Change) -> Option<Value> {
        let block = &answer.blocks[change.index()];
        let Kind::Call { number, .. } = block.kind else {
            let Change::Append(_, text) = change else { return None };
            return match block.kind {
                Kind::Reasoning => self.shows_reasoning.then(|| json!({ "reasoning_content": text })),
                _ => Some(json!({ "content": text })),
            };
        };
        // A custom tool's input is known only once the arguments around it are whole.
        let call = match (change, self.is_custom(block)) {
            (Change::Open(_), false) => self.call(block, "")?,
            (Change::Append(_, text), false) => json!({ "function": { "arguments": text } }),
            (Change::Close(_), true) => self.call(block, &block.text)?,
            _ => return None,
        };
        Some(json!({ "tool_calls": [merged(json!({ "index": number }), call)] }))
    }
}

impl Writer for ChatWriter {
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value {
        let calls: Vec<_> = answer.blocks.iter().filter_map(|block| self.call(block, &block.text)).collect();
        let (text, reasoning) = (answer.joined(&Kind::Text), answer.joined(&Kind::Reasoning));
        let mut message =
            json!({ "role": "assistant", "content": (!text.is_empty() || calls.is_empty()).then_some(text) });
        if !reasoning.is_empty() && self.shows_reasoning {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.envelope.close(json!({ "message": message, "logprobs": self.logprobs(&answer.tokens) }), answer, outcome)
    }

    fn whole(&mut self, choices: Vec<Value>) -> Value {
        self.envelope.whole(choices)
    }

    /// Routers drop comments, so once there is a choice to name, this is an empty delta.
    fn keep_alive(&mut self, events: &mut Events) {
        match self.open {
            Some(index) => events.data(self.envelope.chunk(index, json!({ "delta": {} }))),
            None => events.comment(),
        }
    }

    fn start(&mut self, answer: &Answer, events: &mut Events) {
        events.data(self.envelope.chunk(answer.index, json!({ "delta": { "role": "assistant", "content": null } })));
    }

    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events) {
        self.open = step.outcome.is_none().then_some(answer.index);
        let mut logprobs = self.logprobs(added(answer, step)).filter(|_| step.token);
        for delta in step.changes.iter().filter_map(|change| self.delta(answer, change)) {
            events.data(self.envelope.chunk(answer.index, json!({ "delta": delta, "logprobs": logprobs.take() })));
        }
        if logprobs.is_some() {
            events.data(self.envelope.chunk(answer.index, json!({ "delta": {}, "logprobs": logprobs })));
        }
    }

    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        self.envelope.finish(json!({ "delta": {} }), answer, outcome, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.body(Dialect::OpenAi));
    }
}
