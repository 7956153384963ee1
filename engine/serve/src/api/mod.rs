//! A module for each protocol: it reads a request into a job, and writes the answer.

pub mod anthropic;
pub mod chat;
pub mod completions;
mod content;
mod envelope;
mod fields;
mod format;
pub mod llama;
pub mod models;
mod prompts;
mod reasoning;
pub mod responses;
mod sampling;
mod shapes;
mod tools;
mod transcript;
