//! A module for each protocol: it reads a request into a job, and writes the answer.

pub mod anthropic;
pub mod chat;
pub mod completions;
mod content;
mod fields;
pub mod llama;
pub mod models;
pub mod responses;
mod shapes;
