//! The server on loopback, with a small seeded model. Its words mean nothing, so tests steer it with logit biases
//! and grammars.

mod agents;
mod anthropic;
mod constraints;
mod defaults;
mod failures;
mod fixture;
mod images;
mod limits;
mod llama;
mod openai;
mod puppet;
mod replies;
mod reuse;
mod scoring;
