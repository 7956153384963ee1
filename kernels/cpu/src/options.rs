//! What a plan tells the backend.

use crate::Isa;
use strata_experts::ProfileFile;

/// How the CPU backend runs.
#[derive(Clone, Debug)]
pub struct Options {
    /// Threads, the caller's included.
    pub threads: usize,
    /// The instruction set.
    pub isa: Isa,
    /// [Slots](strata_ops::experts) for routed experts in RAM. The other experts are read from disk when needed.
    pub ram_slots: usize,
    /// Whether all KV pages are allocated at once, and not as sequences grow.
    pub kv_whole: bool,
    /// The file that the experts' usage is loaded from, if it exists, and saved to.
    pub expert_profile: Option<ProfileFile>,
}
