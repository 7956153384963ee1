//! The operations that models are made of, and the contract of a backend.
//!
//! A model file composes [`Op`]s into a [`Program`]. A [`Backend`] loads the program and runs its stages over
//! batches of rows. The remaining modules hold what backends must agree on to the byte: the layout of weights
//! ([`tile`]), of the KV cache ([`kv`]) and of expert slots ([`experts`]), and the order of arithmetic ([`exact`]).

mod backend;
mod error;
pub mod exact;
pub mod experts;
pub mod kv;
mod op;
mod program;
mod sequence;
pub mod sift;
mod slice;
mod spec;
pub mod tile;
mod validate;

pub use backend::*;
pub use error::*;
pub use op::*;
pub use program::*;
pub use sequence::*;
pub use slice::*;
pub use spec::*;
