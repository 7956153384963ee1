//! Sends a running job's answer: whole, or as server-sent events.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::future::{Either, select};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::{Shared, json_response};
use crate::answer::{Answer, Outcome, Step};
use crate::error::{ApiError, Result};
use crate::job::Running;

/// The longest that a stream is silent, while it waits in the queue or its prompt is read.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// Writes an answer in a protocol's shape.
pub trait Writer: Send {
    /// The reply to a request that does not stream.
    fn whole(&mut self, answer: &Answer, outcome: &Outcome) -> Value;

    /// Opens the stream, once the engine has taken the request up.
    fn start(&mut self, _answer: &Answer, _events: &mut Events) {}

    /// Continues the stream. `answer` includes the step.
    fn step(&mut self, answer: &Answer, step: &Step, events: &mut Events);

    /// Ends the stream, after the last step.
    fn finish(&mut self, answer: &Answer, outcome: &Outcome, events: &mut Events);

    /// Ends the stream with an error.
    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// Server-sent events that wait to be written.
#[derive(Default)]
pub struct Events(String);

impl Events {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: Value) {
        self.0.extend(["event: ", data["type"].as_str().unwrap_or_default(), "\n"]);
        self.data(data);
    }
}

/// The server drops this when the client goes away, which cancels the work.
pub struct Reply {
    service: Shared,
    running: Running,
    writer: Box<dyn Writer>,
    answer: Answer,
    started: bool,
    _permit: OwnedSemaphorePermit,
}

impl Reply {
    pub fn new(service: Shared, running: Running, writer: Box<dyn Writer>, permit: OwnedSemaphorePermit) -> Self {
        Self { answer: Answer::new(&running), service, running, writer, started: false, _permit: permit }
    }

    pub async fn whole(mut self) -> Result<Response> {
        loop {
            if let Some(outcome) = self.advance().await?.outcome {
                return Ok(json_response(self.writer.whole(&self.answer, &outcome).to_string()));
            }
        }
    }

    pub fn streamed(self) -> Response {
        let chunks = futures_util::stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            let (events, more) = reply.next_events().await;
            Some((Ok::<_, Infallible>(events.0), more.then_some(reply)))
        });
        let unbuffered = (HeaderName::from_static("x-accel-buffering"), "no");
        ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache"), unbuffered], Body::from_stream(chunks))
            .into_response()
    }

    /// Waits for something to send, and says whether more will follow.
    async fn next_events(&mut self) -> (Events, bool) {
        let (mut events, deadline) = (Events::default(), Instant::now() + KEEP_ALIVE);
        while events.0.is_empty() {
            match timeout_at(deadline, self.advance()).await {
                Err(_) => events.0.push_str(": keep-alive\n\n"),
                Ok(Err(error)) => {
                    tracing::warn!("a stream failed: {}", error.message);
                    self.writer.fail(&error, &mut events);
                    return (events, false);
                }
                Ok(Ok(step)) => {
                    if !std::mem::replace(&mut self.started, true) {
                        self.writer.start(&self.answer, &mut events);
                    }
                    self.writer.step(&self.answer, &step, &mut events);
                    if let Some(outcome) = &step.outcome {
                        self.writer.finish(&self.answer, outcome, &mut events);
                        return (events, false);
                    }
                }
            }
        }
        (events, true)
    }

    async fn advance(&mut self) -> Result<Step> {
        let step = match select(pin!(self.service.closed.wait()), pin!(self.answer.advance(&mut self.running))).await {
            Either::Left(_) => return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")),
            Either::Right((step, _)) => step?,
        };
        if let Some(Outcome { summary, .. }) = &step.outcome {
            self.service.metrics.finished(summary);
            tracing::info!(
                "prompt {} tokens ({} reused), first token in {:.0} ms, {} generated{}",
                summary.prompt_tokens,
                summary.cached_tokens,
                summary.ttft_seconds() * 1e3,
                summary.generated_tokens,
                summary.decode_rate().map_or(String::new(), |rate| format!(" at {rate:.1} tok/s")),
            );
        }
        Ok(step)
    }
}
