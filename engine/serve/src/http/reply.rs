//! Sends a running job's answer: whole, or as server-sent events.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout_at};

use super::{Permit, Shared, json_response};
use crate::answer::{Outcome, Step};
use crate::error::{ApiError, Result};
use crate::protocol::{Events, Writer};
use crate::running::Running;

/// The longest that a stream is silent, while it waits in the queue, its prompt is read or a call is held back.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// The server drops this when the client goes away, which cancels the work.
pub struct Reply {
    service: Shared,
    running: Running,
    writer: Box<dyn Writer>,
    /// The choices whose streams were opened.
    started: HashSet<usize>,
    _permit: Permit,
}

impl Reply {
    pub fn new(service: Shared, running: Running, writer: Box<dyn Writer>, permit: Permit) -> Self {
        Self { service, running, writer, started: HashSet::new(), _permit: permit }
    }

    pub async fn whole(mut self) -> Result<Response> {
        let mut choices = BTreeMap::new();
        while !self.running.is_over() {
            if let (choice, Step { outcome: Some(outcome), .. }) = self.advance().await? {
                choices.insert(choice, self.writer.choice(&self.running.take(choice), &outcome));
            }
        }
        Ok(json_response(self.writer.whole(choices.into_values().collect()).to_string()))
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
                Err(_) => self.writer.keep_alive(&mut events),
                Ok(Err(error)) => {
                    tracing::warn!("a stream failed: {}", error.message);
                    self.writer.fail(&error, &mut events);
                    return (events, false);
                }
                Ok(Ok((choice, step))) => {
                    if self.started.insert(choice) {
                        self.writer.start(self.running.answer(choice), &mut events);
                    }
                    self.writer.step(self.running.answer(choice), &step, &mut events);
                    if let Some(outcome) = &step.outcome {
                        self.writer.finish(&self.running.take(choice), outcome, &mut events);
                    }
                }
            }
        }
        (events, !self.running.is_over())
    }

    async fn advance(&mut self) -> Result<(usize, Step)> {
        let (choice, step) = match select(pin!(self.service.closed.wait()), pin!(self.running.advance(&self.service)))
            .await
        {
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
        Ok((choice, step))
    }
}
