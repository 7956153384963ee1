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
mod blocks;
mod conversations;
mod devices;
mod drafts;
mod engine;
mod error;
mod files;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hash;
mod images;
mod ngram_table;
mod options;
mod pipeline;
mod plan;
mod request;
mod sampling;
mod scheduler;
mod stats;
#[cfg(test)]
mod tests;

pub use blocks::Blocks;
pub use engine::{Engine, Ticket};
pub use error::{Error, Result};
pub use images::MAX_PICTURE_BYTES;
pub use options::{
    Auto, Count, DecodeStep, Device, ExpertCache, Mtp, Options, PerStage, Percent, PleIo, SamplingOptions, Stages,
};
pub use plan::{Machine, MemoryPart, Plan, StagePlan};
pub use request::{Completion, Constraint, Event, Finish, Generated, Request, Summary};
pub use sampling::Sampling;
pub use stats::{ExpertStats, OpTime, Phase, Stats};
pub use strata_ops::kv::KvFormat;
pub use strata_text::{Picture, Token};

/// Text on its way into and out of a model.
///
/// A [`ChatTemplate`](text::ChatTemplate) and a [`Tokenizer`](text::Tokenizer) turn a [`Chat`](text::Chat) into a
/// [`Prompt`](text::Prompt). A [`TextStream`](text::TextStream) turns generated tokens back into valid UTF-8 that ends
/// at a stop string, and a [`ReplyParser`](text::ReplyParser) splits that into reasoning, answer and tool calls while
/// it arrives.
pub mod text {
    pub use strata_text::{
        Chat, ChatTemplate, Delta, Effort, Encode, Message, Prompt, Reply, ReplyParser, ReplyStream, Role, Syntax,
        TextError, TextStream, Tokenizer, Tool, ToolCall,
    };
}
