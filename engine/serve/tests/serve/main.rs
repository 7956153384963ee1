//! The server on loopback, with a small seeded model. Its words mean nothing, so tests steer it with logit biases
//! and grammars.

mod anthropic;
mod constraints;
mod failures;
mod fixture;
mod limits;
mod llama;
mod openai;
mod pictures;
mod reuse;
