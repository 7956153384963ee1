//! One request on its way through the engine.

use crate::drafts::Lookup;
use crate::images::Images;
use crate::sampling::Sampler;
use crate::{Error, Event, Finish, Generated, Request, Result, Summary, Token, hash};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use strata_ops::sift::{Draw, Sieve};
use strata_ops::{Backend, Choice};

pub(crate) type Sink = Box<dyn FnMut(Event) -> ControlFlow<()> + Send>;

pub(crate) struct Task {
    /// Its tokens grow with the answer.
    pub(super) request: Request,
    pub(super) images: Images,
    pub(super) summary: Summary,
    pub(super) lookup: Lookup,
    /// Those of the prompt's tokens that are known so far, from the second on.
    pub(super) scores: Vec<Generated>,
    /// How it ended, once it has.
    pub(super) outcome: Option<Result<Finish>>,
    sampler: Sampler,
    sink: Sink,
    cancelled: Arc<AtomicBool>,
    submitted: Instant,
}

/// A row with a NaN or `+∞` has no finite probability, and one of `-∞` alone has none either.
pub(super) fn check_finite(choice: Choice, position: usize) -> Result<()> {
    if choice.probability.is_finite() {
        return Ok(());
    }
    Err(Error::Failed(format!(
        "the logits at position {position} are not finite; a weight may be NaN or infinite, so compare the \
         model's checksum with its source's, or download it again"
    )))
}

/// Runs code that may panic, and turns that into an error.
pub(super) fn guarded<T>(what: &str, run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Failed(format!("{what} panicked: {}", text.unwrap_or("no reason is given"))))
    })
}

impl Task {
    pub(crate) fn new(request: Request, images: Images, sink: Sink, cancelled: Arc<AtomicBool>) -> Self {
        let summary = Summary {
            finish: Finish::Cancelled,
            prompt_tokens: request.tokens.len(),
            cached_tokens: 0,
            generated_tokens: 0,
            drafted: 0,
            accepted: 0,
            queue_seconds: 0.0,
            prompt_seconds: 0.0,
            decode_seconds: 0.0,
        };
        let (sampler, submitted) = (Sampler::new(request.sampling.clone(), request.tokens.len()), Instant::now());
        Self {
            request,
            images,
            summary,
            lookup: Lookup::default(),
            scores: Vec::new(),
            outcome: None,
            sampler,
            sink,
            cancelled,
            submitted,
        }
    }

    /// Seconds since it was submitted.
    pub(super) fn age(&self) -> f64 {
        self.submitted.elapsed().as_secs_f64()
    }

    /// Says how much of the prompt is known.
    pub(super) fn report(&mut self, read: usize) {
        let scores = if read == self.summary.prompt_tokens { std::mem::take(&mut self.scores) } else { Vec::new() };
        self.emit(Event::Progress { cached: self.summary.cached_tokens, read, scores });
    }

    fn emit(&mut self, event: Event) {
        if guarded("a sink", || Ok((self.sink)(event))) != Ok(ControlFlow::Continue(())) {
            self.cancelled.store(true, Ordering::Relaxed);
        }
    }

    /// Whether it has ended, or was cancelled.
    pub(super) fn is_over(&self) -> bool {
        self.outcome.is_some() || self.cancelled.load(Ordering::Relaxed)
    }

    /// Sends the last event.
    pub(super) fn close(mut self) {
        let event = match self.outcome.take().unwrap_or(Ok(Finish::Cancelled)) {
            Ok(finish) => Event::Done(Summary { finish, ..self.summary.clone() }),
            Err(error) => Event::Failed(error),
        };
        self.emit(event);
    }

    /// The most drafts that could become tokens.
    pub(super) fn room_for_drafts(&self, context: usize) -> usize {
        (self.request.max_tokens - self.summary.generated_tokens - 1).min(context - self.request.tokens.len())
    }

    /// Chooses the next token from a row of the last head, and reports it. A failure ends this task alone.
    pub(super) fn advance(
        &mut self,
        backend: &mut dyn Backend,
        row: usize,
        choice: Choice,
        ends: Ends,
    ) -> Option<Token> {
        let chosen = guarded("choosing a token", || self.choose(backend, row, choice));
        let token = chosen.map_err(|error| self.outcome = Some(Err(error))).ok()?;
        let (id, summary) = (token.id, &mut self.summary);
        self.request.tokens.push(id);
        summary.generated_tokens += 1;
        if summary.generated_tokens == 1 {
            summary.prompt_seconds = token.seconds - summary.queue_seconds;
        } else {
            summary.decode_seconds = token.seconds - summary.ttft_seconds();
        }
        self.outcome = match () {
            () if !self.request.ignore_eos && ends.tokens.contains(&id) => Some(Ok(Finish::End)),
            () if summary.generated_tokens == self.request.max_tokens => Some(Ok(Finish::Length)),
            () if self.request.tokens.len() > ends.context => Some(Ok(Finish::Context)),
            () => None,
        };
        self.emit(Event::Token(token));
        Some(id)
    }

    fn choose(&mut self, backend: &mut dyn Backend, row: usize, choice: Choice) -> Result<Generated> {
        let Request { tokens, constraint, logprobs, digests, .. } = &mut self.request;
        check_finite(choice, tokens.len() - 1)?;
        let broken = |cause| Error::Failed(format!("the request's constraint failed: {cause}"));
        let mask = constraint.as_mut().map(|constraint| constraint.mask()).transpose().map_err(broken)?.flatten();
        let id = self.sampler.choose(&mut |sieve| backend.sift(row, sieve), choice.token, tokens, mask)?;
        let id = id.ok_or_else(|| Error::Refused("the request's constraint and logit_bias allow no token".into()))?;
        constraint.as_mut().map(|constraint| constraint.accept(id)).transpose().map_err(broken)?;

        let digest = digests.then(|| backend.logits(row)).transpose()?.as_deref().map(hash::of_floats);
        let scored = logprobs.map(|alternatives| scored(backend, row, id, alternatives)).transpose()?;
        let (logprob, top) = scored.map(|token| (token.logprob, token.top)).unwrap_or_default();
        Ok(Generated { id, logprob, top, digest, seconds: self.age() })
    }
}

/// What ends any request.
#[derive(Clone, Copy)]
pub(super) struct Ends<'a> {
    pub(super) tokens: &'a [Token],
    pub(super) context: usize,
}

/// A token with its log-probability in a row of the last head, and the likeliest `alternatives`.
pub(super) fn scored(backend: &mut dyn Backend, row: usize, id: Token, alternatives: usize) -> Result<Generated> {
    let draw = Some(Draw { temperature: 1.0, shares: [0.0; 2] });
    let sifted = backend.sift(row, &Sieve { count: alternatives, draw, probe: id, ..Sieve::default() })?;
    let logprob = |logit: f32| (f64::from(logit) - sifted.log_mass) as f32;
    let top = sifted.best.iter().map(|&(token, logit)| (token, logprob(logit))).collect();
    Ok(Generated { id, logprob: Some(logprob(sifted.probed)), top, digest: None, seconds: 0.0 })
}
