//! The engine's handle.

use crate::*;
use std::ops::ControlFlow;

/// A loaded model. Any thread may submit requests; one thread of the engine's own answers them, in batches.
pub struct Engine {
    never: std::convert::Infallible,
}

/// A submitted request. Dropping it cancels the request.
#[must_use = "dropping a ticket cancels its request"]
pub struct Ticket {}

#[allow(unused_variables)]
impl Engine {
    /// Finds the model, plans and loads it.
    pub fn open(options: &Options) -> Result<Self> {
        Plan::new(options).map(|_| unreachable!())
    }
    /// The plan that it was loaded with.
    pub fn plan(&self) -> &Plan {
        match self.never {}
    }
    /// The model's file: its metadata, tensors and paths.
    pub fn file(&self) -> &strata_gguf::Gguf {
        match self.never {}
    }
    /// The model's name.
    pub fn name(&self) -> &str {
        match self.never {}
    }
    /// The length of a row of logits. Every token is below it.
    pub fn vocabulary(&self) -> usize {
        match self.never {}
    }
    /// The sampling that the model's file recommends, with llama.cpp's defaults where it is silent.
    pub fn default_sampling(&self) -> Sampling {
        match self.never {}
    }
    /// What it is doing. This never waits for a step.
    pub fn stats(&self) -> Stats {
        match self.never {}
    }
    /// Checks a request and queues it. `sink` gets its events on the engine's thread, so it must not block; `Break`
    /// cancels the request, and `Done` still follows.
    pub fn submit(
        &self,
        request: Request,
        sink: impl FnMut(Event) -> ControlFlow<()> + Send + 'static,
    ) -> Result<Ticket> {
        match self.never {}
    }
    /// Answers a request, and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Completion> {
        match self.never {}
    }
    /// Gives `each` the position and the logits of every token from `first` on, in order. The first `prompt` tokens take
    /// the prompt kernels, and the rest the decode kernels. It reuses nothing, and waits until no request is active.
    pub fn logits(&self, tokens: &[Token], prompt: usize, first: usize, each: impl FnMut(usize, &[f32])) -> Result<()> {
        match self.never {}
    }
    /// Turns the timing of kernels on or off, and returns what was timed since the last call. Timing slows a step.
    pub fn profile(&self, on: bool) -> Result<Vec<OpTime>> {
        match self.never {}
    }
    /// Measures how many bytes a second the device reads from its own memory.
    pub fn measure_bandwidth(&self) -> Result<f64> {
        match self.never {}
    }
}
