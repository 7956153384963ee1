//! Every operation in its naive f64 form, and the rules by which a kernel is compared with it.
//!
//! [`Interpreter`] runs a [`Program`](strata_ops::Program) as its contracts are written. It shares no arithmetic with
//! any backend: weights come through [`strata_gguf::dequantize`], and [`pages`] has KV encoders of its own.

mod attention;
mod compare;
mod delta_rule;
mod encoder;
mod experts;
mod interpreter;
mod math;
pub mod pages;
mod sequence;
mod sparse;
mod streams;

pub use compare::{Bound, Errors, identical};
pub use interpreter::{Interpreter, Roundings};

/// The values of a buffer: a row for each row of a batch.
pub type Rows = Vec<Vec<f64>>;
