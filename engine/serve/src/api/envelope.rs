//! What OpenAI's two kinds of completion wrap around their choices.

use serde_json::{Value, json};

use super::shapes::{merged, now, timings};
use crate::answer::{Answer, Ending, Outcome, new_id};
use crate::error::Result;
use crate::field::Field;
use crate::job::Job;
use crate::protocol::Events;
use crate::service::Service;

pub struct Envelope {
    head: Value,
    include_usage: bool,
    samples: usize,
    /// The choices that have not ended.
    open: usize,
    usage: Usage,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
}

impl Envelope {
    pub fn new(body: &Field, job: &Job, service: &Service, id_prefix: &str, object: &str) -> Result<Self> {
        Ok(Self {
            head: json!({ "id": new_id(id_prefix), "object": object, "created": now(), "model": service.name }),
            include_usage: body.get("stream_options").get("include_usage").is_true()?,
            samples: job.samples,
            open: job.choices(),
            usage: Usage::default(),
        })
    }

    pub fn chunk(&self, index: usize, fields: Value) -> Value {
        self.around(vec![choice(index, fields)])
    }

    fn around(&self, choices: Vec<Value>) -> Value {
        let mut reply = self.head.clone();
        reply["choices"] = choices.into();
        reply
    }

    /// Counts a choice that has ended, and says how it has.
    pub fn close(&mut self, fields: Value, answer: &Answer, outcome: &Outcome) -> Value {
        self.open -= 1;
        // A prompt counts once, however many answers it gets.
        if answer.index.is_multiple_of(self.samples) {
            self.usage.prompt += answer.prompt_tokens;
            self.usage.cached += answer.cached_tokens;
        }
        self.usage.completion += answer.tokens.len();
        self.usage.reasoning += answer.reasoning_tokens();
        self.head["timings"] = timings(&outcome.summary);
        let reason = match outcome.ending {
            Ending::Turn | Ending::Stop(_) => "stop",
            Ending::Calls => "tool_calls",
            Ending::Length | Ending::Context => "length",
        };
        choice(answer.index, merged(fields, json!({ "finish_reason": reason })))
    }

    /// The reply around choices that are [closed](Self::close).
    pub fn whole(&self, choices: Vec<Value>) -> Value {
        let Usage { prompt, cached, completion, reasoning } = self.usage;
        let usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": reasoning },
        });
        merged(self.around(choices), json!({ "usage": usage }))
    }

    /// Ends a choice's stream. Usage has a chunk of its own on request, and otherwise rides on the last.
    pub fn finish(&mut self, fields: Value, answer: &Answer, outcome: &Outcome, events: &mut Events) {
        let mut last = vec![self.close(fields, answer, outcome)];
        if self.open > 0 || self.include_usage {
            events.data(self.around(std::mem::take(&mut last)));
        }
        if self.open == 0 {
            events.data(self.whole(last));
            events.data("[DONE]");
        }
        self.head.as_object_mut().and_then(|head| head.shift_remove("timings"));
    }
}

fn choice(index: usize, fields: Value) -> Value {
    merged(json!({ "index": index, "logprobs": null, "finish_reason": null }), fields)
}
