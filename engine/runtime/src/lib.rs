//! The Strata engine: it runs mixture-of-experts models from GGUF files on a GPU that is too small for them, or on the
//! CPU.
//!
//! [`Options`] say what to load, and a [`Plan`] settles every size before anything is allocated. An [`Engine`] answers
//! [`Request`]s. The caller always passes the whole conversation, and the engine finds what it has read before.
//!
//! ```no_run
//! use strata_runtime::{Engine, Options, Request};
//!
//! let engine = Engine::open(&Options::new("hf:HuggingFaceTB/SmolLM2-135M-Instruct"))?;
//! let prompt = engine.tokenizer().encode("The capital of France is");
//! let answer = engine.generate(Request::new(prompt, 16))?;
//! println!("{}", engine.tokenizer().decode(&answer.ids()));
//! # Ok::<(), strata_runtime::Error>(())
//! ```

mod backend;
mod conversations;
mod drafts;
mod engine;
mod error;
mod files;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hash;
mod models;
mod ngram_table;
mod options;
mod pictures;
mod plan;
mod request;
mod sampling;
mod scheduler;

pub use engine::{Engine, Ticket};
pub use error::{Error, Result};
pub use options::{Auto, Count, Device, ExpertCache, Mtp, Options, Percent, PleIo};
pub use pictures::{MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS};
pub use plan::{Machine, Part, Plan};
pub use request::{Completion, Constraint, Event, Finish, Generated, Request, Stats, Summary};
pub use sampling::Sampling;
pub use strata_ops::kv::KvFormat;
pub use strata_ops::{BatchKind, ExpertCounters, OpTime};
pub use strata_text as text;
pub use strata_text::{Picture, Token};
