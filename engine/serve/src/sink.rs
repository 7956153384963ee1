//! Turns the engine's events into text and calls. It runs on the engine's thread, so that no token follows a stop.

use std::ops::ControlFlow;

use strata_runtime::{Event, Finish, Generated, Summary, Ticket};
use strata_text::{Delta, ReplyParser, ReplyStream, TextStream, Token};
use tokio::sync::mpsc::UnboundedSender;

use crate::answer::{Ending, Outcome};
use crate::error::ApiError;
use crate::grammar::Refusal;
use crate::job::{Input, Job};
use crate::service::Service;

/// What has become of a choice.
pub enum Update {
    Submitted(Ticket),
    Progress {
        cached: usize,
        scores: Vec<Generated>,
    },
    /// A token, and what it makes final.
    Token(Generated, Vec<Delta>),
    Done(Outcome, Vec<Delta>),
    Failed(ApiError),
}

pub struct Sink {
    stream: Stream,
    stop_tokens: Vec<Token>,
    keeps_stop: bool,
    /// How many more calls the reply may make.
    calls_left: usize,
    /// It has met a stop token, or a call too many.
    ended: bool,
    refusal: Refusal,
    choice: usize,
    updates: UnboundedSender<(usize, Update)>,
}

enum Stream {
    Plain(TextStream),
    Parsed(Box<ReplyStream>),
}

impl Sink {
    pub fn new(
        job: &Job,
        service: &Service,
        parser: ReplyParser,
        refusal: Refusal,
        (choice, updates): (usize, UnboundedSender<(usize, Update)>),
    ) -> Self {
        let (tokenizer, markers) = (service.tokenizer(), service.template.syntax().markers());
        let stream = match job.input {
            Input::Chat(_) => Stream::Parsed(Box::new(ReplyStream::new(tokenizer, parser, &job.stops.strings))),
            Input::Prompts(_) => Stream::Plain(TextStream::new(tokenizer, &job.stops.strings).keeping(markers)),
        };
        let (stop_tokens, keeps_stop) = (job.stops.tokens.clone(), job.stops.kept);
        let calls_left = if job.calls.only_one { 1 } else { usize::MAX };
        Self { stream, stop_tokens, keeps_stop, calls_left, ended: false, refusal, choice, updates }
    }

    pub fn take(&mut self, event: Event) -> ControlFlow<()> {
        let update = match event {
            Event::Progress { cached, scores, .. } => Update::Progress { cached, scores },
            Event::Token(token) => {
                self.ended |= self.stop_tokens.binary_search(&token.id).is_ok();
                let deltas = if self.ended { Vec::new() } else { self.stream.push(token.id) };
                Update::Token(token, self.allowed(deltas))
            }
            Event::Done(summary) => self.done(summary),
            Event::Failed(error) => Update::Failed(self.refusal.get().cloned().unwrap_or_else(|| error.into())),
            _ => return ControlFlow::Continue(()),
        };
        let goes_on = self.updates.send((self.choice, update)).is_ok() && !self.ended;
        if goes_on && self.stream.stopped().is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn done(&mut self, summary: Summary) -> Update {
        let rest = self.stream.finish(matches!(summary.finish, Finish::Length | Finish::Context));
        let mut deltas = if self.ended && self.calls_left == 0 { Vec::new() } else { self.allowed(rest) };
        let ending = match (self.stream.stopped(), summary.finish) {
            (Some(stop), _) => {
                deltas.extend(self.keeps_stop.then(|| Delta::Text(stop.to_owned())));
                Ending::Stop(stop.to_owned())
            }
            _ if self.ended => Ending::Turn,
            (None, Finish::End) => Ending::Turn,
            (None, Finish::Length) => Ending::Length,
            (None, Finish::Context) => Ending::Context,
            (None, _) => return Update::Failed(ApiError::internal("the engine cancelled the request")),
        };
        Update::Done(Outcome { ending, summary }, deltas)
    }

    /// What comes before a call too many.
    fn allowed(&mut self, mut deltas: Vec<Delta>) -> Vec<Delta> {
        let mut calls = deltas.iter().enumerate().filter(|(_, delta)| matches!(delta, Delta::Call(_)));
        self.calls_left -= calls.by_ref().take(self.calls_left).count();
        if let Some((at, _)) = calls.next() {
            self.ended = true;
            deltas.truncate(at);
        }
        deltas
    }
}

/// An engine whose thread has ended drops its requests without a word. After `Done` or `Failed`, nobody reads this.
impl Drop for Sink {
    fn drop(&mut self) {
        self.updates.send((self.choice, Update::Failed(ApiError::internal("the engine has stopped")))).ok();
    }
}

impl Stream {
    fn push(&mut self, token: Token) -> Vec<Delta> {
        match self {
            Self::Plain(stream) => said(stream.push(token)),
            Self::Parsed(stream) => stream.push(token),
        }
    }

    fn finish(&mut self, cut: bool) -> Vec<Delta> {
        match self {
            Self::Plain(stream) => said(stream.finish()),
            Self::Parsed(stream) => stream.finish(cut),
        }
    }

    fn stopped(&self) -> Option<&str> {
        match self {
            Self::Plain(stream) => stream.stopped(),
            Self::Parsed(stream) => stream.stopped(),
        }
    }
}

fn said(text: String) -> Vec<Delta> {
    if text.is_empty() { Vec::new() } else { vec![Delta::Text(text)] }
}
