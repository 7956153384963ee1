//! What a protocol is to the server: a reader of requests, and a writer of answers.

use serde_json::Value;

use crate::answer::{Answer, Outcome, Step};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::job::Job;
use crate::service::Service;

/// Reads a protocol's request.
pub type Reader = fn(&Field, &Service) -> Result<(Job, Box<dyn Writer>)>;

/// Writes an answer in a protocol's shape.
pub trait Writer: Send {
    /// One answer of a request that does not stream.
    fn choice(&mut self, answer: &Answer, outcome: &Outcome) -> Value;

    /// The reply to that request.
    fn whole(&mut self, mut choices: Vec<Value>) -> Value {
        if choices.len() == 1 { choices.remove(0) } else { choices.into() }
    }

    /// Shows that a stream is alive.
    fn keep_alive(&mut self, events: &mut Events) {
        events.comment();
    }

    /// Opens an answer's stream, once the engine has taken it up.
    fn start(&mut self, _answer: &Answer, _events: &mut Events) {}

    /// Continues the stream. `answer` includes the step.
    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events);

    /// Ends an answer's stream, after its last step.
    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events);

    /// Ends the stream with an error.
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// Server-sent events that wait to be written.
#[derive(Default)]
pub struct Events(pub String);

impl Events {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// What a client passes over.
    pub fn comment(&mut self) {
        self.0 += ": keep-alive\n\n";
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: Value) {
        self.0.extend(["event: ", data["type"].as_str().unwrap_or_default(), "\n"]);
        self.data(data);
    }
}
