//! The one request type that every protocol is read into.

use strata_runtime::{Error, Request, Sampling};
use strata_text::{Chat, Prompt, Reasoning, ReplyParser, Token};

use crate::error::{ApiError, Result};
use crate::grammar::{Constraints, Format, Refusal};
use crate::service::Service;

pub struct Job {
    pub input: Input,
    /// How many answers each prompt gets.
    pub samples: usize,
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub stops: Stops,
    pub ignore_eos: bool,
    pub cache_prompt: bool,
    /// Reports each token's log-probability and this many alternatives.
    pub logprobs: Option<usize>,
    /// Reports the same of the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    pub format: Option<Format>,
    pub calls: Calls,
    /// Reasoning was switched off, which some templates have no way to say.
    pub bars_reasoning: bool,
    pub reasoning_budget: Option<usize>,
    pub budget_message: String,
    pub stream: bool,
}

pub enum Input {
    /// The reply is parsed for reasoning and calls.
    Chat(Chat),
    /// The replies are plain text.
    Prompts(Vec<Vec<Token>>),
}

/// What ends an answer before the model does.
pub struct Stops {
    pub strings: Vec<String>,
    /// Sorted.
    pub tokens: Vec<Token>,
    /// The string that was found stays in the text.
    pub kept: bool,
}

/// Which calls the reply may make, or must.
#[derive(Default)]
pub struct Calls {
    /// `None` allows every tool.
    pub allowed: Option<Vec<String>>,
    pub required: bool,
    pub only_one: bool,
}

impl Job {
    /// The answers to all prompts. Those to one prompt have consecutive indices.
    pub fn choices(&self) -> usize {
        self.samples * if let Input::Prompts(prompts) = &self.input { prompts.len() } else { 1 }
    }

    /// The tokens of each prompt, as the engine would get them.
    pub fn prompts(&self, service: &Service) -> Result<Vec<Prompt>> {
        Ok(match &self.input {
            Input::Chat(chat) => vec![service.template.encode(service.tokenizer(), chat)?],
            Input::Prompts(all) => all.iter().map(|it| Prompt::new(it.clone(), service.template.syntax())).collect(),
        })
    }

    /// Its prompts and their lengths with their images, unless it cannot be answered.
    pub fn checked_prompts(&self, service: &Service) -> Result<(Vec<Prompt>, Vec<usize>)> {
        if self.ignore_eos && self.constraints().ends_reply() {
            return Err(ApiError::invalid(
                "`ignore_eos` cannot go with a schema or a forced call, which end the reply",
            ));
        }
        let (prompts, context) = (self.prompts(service)?, service.engine.plan().max_context);
        // Each is checked now, so that none is refused after others have been answered.
        let length = |prompt: &Prompt| match service.engine.count_tokens(&prompt.tokens, &prompt.pictures)? {
            prompt if prompt > context => Err(Error::ContextOverflow { prompt, context }),
            length => Ok(length),
        };
        let lengths = prompts.iter().map(length).collect::<strata_runtime::Result<_>>()?;
        Ok((prompts, lengths))
    }

    fn constraints(&self) -> Constraints<'_> {
        Constraints {
            format: self.format.as_ref(),
            tools: if let Input::Chat(chat) = &self.input { &chat.tools } else { &[] },
            allowed: self.calls.allowed.as_deref(),
            must_call: self.calls.required,
            one_call: self.calls.only_one,
            reasoning_budget: self.reasoning_budget,
            budget_message: &self.budget_message,
        }
    }

    /// The engine's request for one choice, and the parser of its reply.
    pub fn request(
        &self,
        choice: usize,
        prompts: &[Prompt],
        refusal: &Refusal,
        service: &Service,
    ) -> Result<(Request, ReplyParser)> {
        let (place, sample) = (choice / self.samples, choice % self.samples);
        let Prompt { tokens, boundaries, pictures, syntax, .. } = prompts[place].clone();
        let mut constraints = self.constraints();
        if self.bars_reasoning && syntax.reasoning != Reasoning::Off {
            (constraints.reasoning_budget, constraints.budget_message) = (Some(0), "");
        }
        let (constraint, parser) = constraints.compile(service.tokenizer(), || service.grammars(), syntax, refusal)?;
        let mut request = Request::new(tokens, self.max_tokens.min(service.engine.plan().max_context));
        (request.boundaries, request.pictures, request.constraint) = (boundaries, pictures, constraint);
        // A recurrent model can share a start with the next prompt only if it stops there.
        let shared = |next: &Prompt| next.tokens.iter().zip(&request.tokens).take_while(|(a, b)| a == b).count();
        request.boundaries.extend(prompts.get(place + 1).map(|next| shared(next).saturating_sub(1)));
        request.sampling = self.sampling.clone();
        request.sampling.seed = self.sampling.seed.map(|seed| seed.wrapping_add(sample as u64));
        request.cache_prompt = self.cache_prompt;
        (request.logprobs, request.prompt_logprobs) = (self.logprobs, self.prompt_logprobs);
        request.ignore_eos = self.ignore_eos;
        if self.ignore_eos {
            let bans = service.tokenizer().end_tokens().iter().map(|&token| (token, f32::NEG_INFINITY));
            request.sampling.logit_bias.extend(bans);
        }
        Ok((request, parser))
    }
}
