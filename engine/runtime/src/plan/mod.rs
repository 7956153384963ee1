//! The plan: every size, settled before anything is allocated.

mod drafts;
mod encoder;
mod machine;
mod planner;
mod ram;
mod table;
#[cfg(test)]
mod tests;
mod vram;

pub(crate) use self::drafts::Drafting;
pub use self::machine::Machine;
pub(crate) use self::planner::{Layout, Target};
use crate::files::Files;
use crate::{Device, KvFormat, Options, Result, devices};
use serde::Serialize;

pub(crate) const MIB: usize = 1 << 20;

/// Where every byte goes, with no `auto` left. Memory is counted for the context when it is full.
///
/// It serializes as `strata plan --json` prints it, with the key `format` set to `strata-plan/1`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Changes when a key goes or changes its meaning, but not when one is added.
    format: &'static str,
    /// The model's architecture.
    pub architecture: String,
    /// The device: never [`Device::Auto`].
    pub device: Device,
    /// The name of the GPU or the CPU.
    pub device_name: String,
    /// Threads that compute on the CPU.
    pub threads: usize,
    /// Requests answered at once.
    pub parallel: usize,
    /// Tokens in one conversation.
    pub max_context: usize,
    /// The format of the KV cache.
    pub kv: KvFormat,
    /// The rows that a prompt's kernels take at once.
    pub prefill: usize,
    /// The rows that go through a layer before the next, so that its missing experts are fetched once for all.
    pub prefill_span: usize,
    /// The most drafts a step.
    pub max_drafts: usize,
    /// Whether the MTP block is loaded.
    pub mtp: bool,
    /// The most tokens that an image takes, if the model takes images.
    pub image_max_tokens: Option<usize>,
    /// VRAM in all, with a GPU.
    pub vram_mib: f64,
    /// RAM in all.
    pub ram_mib: f64,
    /// The KV cache, wherever it lies, with its windows.
    pub kv_mib: f64,
    /// Routed experts in the model, over all layers that are loaded.
    pub experts: usize,
    /// Those that VRAM holds.
    pub vram_expert_slots: usize,
    /// Those that RAM holds.
    pub ram_expert_slots: usize,
    /// What the KV cache grows by for each token.
    pub kv_bytes_per_token: usize,
    /// The weights that decoding one token reads, without drafts.
    pub weight_bytes_per_token: usize,
    /// The parts of `vram_mib` and `ram_mib`.
    pub memory: Vec<MemoryPart>,
    /// What was derived, and why.
    pub notes: Vec<String>,
    /// What the user may want to mend.
    pub warnings: Vec<String>,
    /// The most RAM that the process may take, which an oracle keeps to as well.
    #[doc(hidden)]
    #[serde(skip)]
    pub ram_budget_bytes: usize,
}

/// One row of a [`Plan`]'s table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryPart {
    /// What the memory holds, for people to read. The rows differ between devices and between versions.
    pub name: String,
    /// Its bytes in VRAM.
    pub vram_bytes: usize,
    /// Its bytes in RAM.
    pub ram_bytes: usize,
}

impl Plan {
    /// Plans for this machine from the model's headers, or refuses with what would fit. With `device` set to CUDA and a
    /// VRAM budget, it needs no GPU.
    pub fn new(options: &Options) -> Result<Self> {
        options.check()?;
        Ok(Layout::new(&Files::outline(options)?, options, &Machine::with(&devices::find(options.device)))?.plan)
    }
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}
