//! The Strata engine.

mod engine;
mod error;
mod options;
mod plan;
mod request;
mod sampling;

pub use engine::{Engine, Ticket};
pub use error::{Error, Result};
pub use options::{Auto, Count, Device, ExpertCache, Mtp, Options, Percent};
pub use plan::{Part, Plan};
pub use request::{Completion, Constraint, Event, Finish, Generated, Request, Stats, Summary};
pub use sampling::Sampling;
pub use strata_ops::kv::KvFormat;
pub use strata_ops::{BatchKind, ExpertCounters, OpTime};

/// An index into a model's vocabulary.
pub type Token = u32;
