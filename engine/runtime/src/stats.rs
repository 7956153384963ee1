//! What an engine reports about itself.
//!
//! The backends have counters and times of their own, which may change with them. These are the public ones.

use std::time::Duration;

/// What an engine is doing, and has done since it loaded.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests being answered.
    pub active: usize,
    /// Requests that wait for their turn.
    pub queued: usize,
    /// Prompt tokens read.
    pub prompt_tokens: u64,
    /// Prompt tokens reused.
    pub cached_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Decode steps: passes of the model over one batch.
    pub steps: u64,
    /// Drafts verified.
    pub drafted: u64,
    /// Drafts accepted.
    pub accepted: u64,
    /// The bytes of KV that sequences hold now.
    pub kv_bytes: usize,
    /// The bytes of checkpoints and parked conversations in RAM.
    pub parked_bytes: usize,
    /// The work of the expert tiers: exact when no request is active, and up to a second old otherwise.
    pub experts: ExpertStats,
}

/// What the expert tiers have done since loading. The lookups are those of decode steps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExpertStats {
    /// Experts asked for, once for each layer and step.
    pub lookups: u64,
    /// Those found in the fastest tier: VRAM with a GPU, RAM without.
    pub hits: u64,
    /// Experts that took another's slot in the fastest tier.
    pub replacements: u64,
    /// Misses that the CPU computed for the GPU.
    pub cpu_experts: u64,
    /// The time that the CPU spent on them.
    pub cpu_time: Duration,
    /// Bytes of experts that crossed the bus, for prompts too.
    pub bus_bytes: u64,
    /// Bytes of experts read from disk, for prompts too.
    pub disk_bytes: u64,
    /// The time during which a read from disk was under way.
    pub disk_time: Duration,
    /// Slots in VRAM now.
    pub vram_slots: usize,
    /// Slots in RAM.
    pub ram_slots: usize,
}

impl ExpertStats {
    pub(crate) fn new(counters: strata_ops::ExpertCounters) -> Self {
        Self {
            lookups: counters.lookups,
            hits: counters.hits,
            replacements: counters.replacements,
            cpu_experts: counters.cpu_experts,
            cpu_time: counters.cpu_time,
            bus_bytes: counters.pcie_bytes,
            disk_bytes: counters.disk_bytes,
            disk_time: counters.disk_time,
            vram_slots: counters.vram_slots,
            ram_slots: counters.ram_slots,
        }
    }
}

/// Which kernels did some work. It is displayed as `prompt` or `decode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Those that read prompts.
    Prompt,
    /// Those that draft, verify and generate tokens.
    Decode,
}

/// The time spent in one kind of operation; see [`Engine::profile`](crate::Engine::profile).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OpTime {
    /// Which kernels they were.
    pub phase: Phase,
    /// What the operation does, for people to read. The names differ between devices and between versions.
    pub name: String,
    /// How often it ran.
    pub calls: u64,
    /// Its time in all.
    pub time: Duration,
    /// The time of its longest call.
    pub longest: Duration,
    /// The bytes of weights, cache and state that it had to move.
    pub bytes: u64,
}

impl OpTime {
    pub(crate) fn new(strata_ops::OpTime { kind, name, calls, time, longest, bytes }: strata_ops::OpTime) -> Self {
        let phase = match kind {
            strata_ops::BatchKind::Prompt => Phase::Prompt,
            strata_ops::BatchKind::Decode => Phase::Decode,
        };
        Self { phase, name: name.into(), calls, time, longest, bytes }
    }
}
