//! The one request type that every protocol is read into, and its submission to the engine.

use std::ops::ControlFlow;

use serde_json::Value;
use strata_runtime::{Event, Generated, Request, Sampling, Summary, Ticket};
use strata_text::{Chat, Prompt, ReplyParser, TextStream, Token};
use tokio::sync::mpsc;

use crate::ReasoningDefault;
use crate::error::{ApiError, Result};
use crate::grammar::{Demand, Refusal};
use crate::service::Service;

pub struct Job {
    pub input: Input,
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    pub cache_prompt: bool,
    /// Reports each token's log-probability and this many alternatives.
    pub logprobs: Option<usize>,
    /// The JSON schema that the answer must fit.
    pub schema: Option<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    pub stream: bool,
}

pub enum Input {
    /// The reply is parsed for reasoning and calls.
    Chat(Chat),
    /// The reply is plain text.
    Tokens(Vec<Token>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// A job that the engine has. Dropping it cancels the work.
pub struct Running {
    pub updates: mpsc::UnboundedReceiver<Update>,
    pub parser: Option<ReplyParser>,
    pub prompt_tokens: usize,
    pub parallel_calls: bool,
    pub ticket: Option<Ticket>,
}

pub enum Update {
    Progress {
        cached: usize,
    },
    /// A token, and the text that it makes final.
    Token(Generated, String),
    Done {
        summary: Summary,
        text: String,
        stop: Option<String>,
    },
    Failed(ApiError),
}

impl Job {
    /// The prompt's tokens, as the engine would get them.
    pub fn prompt(&mut self, service: &Service) -> Result<Prompt> {
        let chat = match &mut self.input {
            Input::Chat(chat) => chat,
            Input::Tokens(tokens) => return Ok(Prompt::new(std::mem::take(tokens), service.template.syntax())),
        };
        if self.tool_choice == ToolChoice::None {
            chat.tools.clear();
        }
        chat.enable_thinking = chat.enable_thinking.or(match service.args.reasoning {
            ReasoningDefault::Auto => None,
            choice => Some(choice == ReasoningDefault::On),
        });
        Ok(service.template.encode(service.tokenizer(), chat)?)
    }

    /// Tokenizes, compiles the grammar and queues the work. It can take a while, so it runs off the server's thread.
    pub fn submit(mut self, service: &Service) -> Result<Running> {
        let Prompt { tokens, boundaries, pictures, syntax, .. } = self.prompt(service)?;
        let chat = if let Input::Chat(chat) = &self.input { Some(chat) } else { None };
        let tools = chat.map_or(&[][..], |chat| &chat.tools);
        let demand = Demand::new(self.schema.as_ref(), tools, &self.tool_choice, self.parallel_calls)?;
        if demand.is_some() && self.ignore_eos {
            return Err(ApiError::invalid(
                "`ignore_eos` cannot go with a schema or a forced call, which end the reply",
            ));
        }

        let prompt_tokens = service.engine.count_tokens(&tokens, &pictures)?;
        let mut request = Request::new(tokens, self.max_tokens.min(service.engine.plan().max_context));
        let refusal = Refusal::default();
        request.constraint = demand.map(|demand| service.grammars()?.compile(&demand, syntax, &refusal)).transpose()?;
        (request.boundaries, request.pictures) = (boundaries, pictures);
        request.sampling = self.sampling;
        request.cache_prompt = self.cache_prompt;
        request.logprobs = self.logprobs;
        request.ignore_eos = self.ignore_eos;
        if self.ignore_eos {
            let bans = service.tokenizer().end_tokens().iter().map(|&token| (token, f32::NEG_INFINITY));
            request.sampling.logit_bias.extend(bans);
        }

        // The channel holds at most a context of tokens, so a client that reads slowly never holds up the batch.
        let (sender, updates) = mpsc::unbounded_channel();
        let mut text = TextStream::new(service.tokenizer(), &self.stops).keeping(syntax.markers());
        let ticket = service.engine.submit(request, move |event| {
            let delivered = update(event, &mut text, &refusal).is_none_or(|update| sender.send(update).is_ok());
            if delivered && text.stopped().is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        let parser = chat.map(|_| ReplyParser::new(syntax, tools));
        Ok(Running { updates, parser, prompt_tokens, parallel_calls: self.parallel_calls, ticket: Some(ticket) })
    }
}

/// Runs on the engine's thread, so that no token is generated after a stop string.
fn update(event: Event, text: &mut TextStream, refusal: &Refusal) -> Option<Update> {
    Some(match event {
        Event::Progress { cached, .. } => Update::Progress { cached },
        Event::Token(token) if text.stopped().is_none() => {
            let text = text.push(token.id);
            Update::Token(token, text)
        }
        Event::Done(summary) => Update::Done { summary, text: text.finish(), stop: text.stopped().map(str::to_owned) },
        Event::Failed(error) => Update::Failed(refusal.get().cloned().unwrap_or_else(|| error.into())),
        _ => return None,
    })
}
