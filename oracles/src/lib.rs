//! Every operation in its naive f64 form, and the rules by which a backend is compared with it and with llama.cpp.
//!
//! [`Interpreter`] runs a [`Program`](strata_ops::Program) as its contracts are written. It shares no arithmetic with
//! any backend: weights come through [`strata_gguf::dequantize`], and [`pages`] has KV encoders of its own.
//!
//! [`truth`] judges a loaded backend by it, on any model. A [`recording`] from llama.cpp judges the program too.

pub mod agreement;
mod attention;
mod compare;
mod delta_rule;
mod encoder;
mod experts;
mod interpreter;
mod math;
pub mod pages;
mod product;
pub mod recording;
mod rounding;
mod sequence;
mod sparse;
mod streams;
pub mod truth;

pub use compare::{Bound, Errors, identical};
pub use interpreter::Interpreter;

/// The values of a buffer: a row for each row of a batch.
pub type Rows = Vec<Vec<f64>>;
