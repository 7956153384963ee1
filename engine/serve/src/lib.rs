//! An HTTP server over a [`strata_runtime::Engine`], for the OpenAI, Anthropic and llama.cpp protocols.
//!
//! Each protocol reads its request into one `Job`, and writes the `Answer` in its own shape. All that lies between
//! is shared.

mod answer;
mod api;
mod args;
mod defaults;
mod error;
mod field;
mod grammar;
mod http;
mod job;
mod metrics;
mod protocol;
mod running;
mod server;
mod service;
mod sink;

pub use args::{Args, ReasoningDefault};
pub use defaults::Defaults;
pub use server::{Server, Stopper};
