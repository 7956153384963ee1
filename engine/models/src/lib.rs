//! The architectures. Each is one file in `architectures/`, which turns keys and tensors into a
//! [`Program`](strata_ops::Program), and knows nothing of devices, tiers or formats.
//!
//! That file is the architecture's only description. [`Model::build`] runs it on a GGUF file, and checks every key and
//! shape that it asks for. [`outline`] runs it on keys alone, and lists the tensors that it asks for: seeded models and
//! imports are written from that list.

mod architectures;
mod block;
mod builder;
mod error;
mod model;
mod ngrams;
mod outline;
mod parts;
mod passes;
mod source;
pub mod vision;

pub use error::{Error, Result};
pub use model::Model;
pub use ngrams::Ngrams;
pub use outline::outline;
pub use passes::{Passes, WithMtp};
pub use source::{Choices, Described, block_of};
