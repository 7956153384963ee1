//! The plan: every size, settled before anything is allocated.

mod choice;
mod cuts;
mod drafts;
mod encoder;
mod machine;
mod overlap;
mod planner;
mod ram;
mod table;
#[cfg(test)]
mod tests;
mod vram;

pub(crate) use self::drafts::Drafting;
pub(crate) use self::encoder::EncoderLayout;
pub use self::machine::Machine;
pub(crate) use self::planner::{Layout, StageLayout, Target, weight_bytes_per_token};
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
    /// The device, or those of all stages: never [`Device::Auto`].
    pub device: Device,
    /// The name of the GPU or the CPU, or those of all stages.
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
    /// Each device's part. The other figures are totals.
    pub stages: Vec<StagePlan>,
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

/// The blocks that one device runs, and what it holds for them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StagePlan {
    /// The device.
    pub device: Device,
    /// The name of the GPU or the CPU.
    pub device_name: String,
    /// The first of its blocks, counted from 0.
    pub first_block: usize,
    /// How many it has. The model's last comes with the head and the MTP block.
    pub blocks: usize,
    /// VRAM in all, with a GPU.
    pub vram_mib: f64,
    /// Its routed experts.
    pub experts: usize,
    /// Those that VRAM holds.
    pub vram_expert_slots: usize,
    /// Those that RAM holds.
    pub ram_expert_slots: usize,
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
    /// Those of `vram_bytes` on each stage.
    pub stage_vram_bytes: Vec<usize>,
}

impl Plan {
    /// Plans for this machine from the model's headers, or refuses with what would fit. With `device` set to GPUs and
    /// budgets for their VRAM, it needs none.
    pub fn new(options: &Options) -> Result<Self> {
        options.check()?;
        Ok(Layout::new(&Files::outline(options)?, options, &Machine::with(&devices::find(options.device)))?.plan)
    }

    /// What logits and saved states depend on: the kind of device, and the cuts only between unlike kinds.
    pub(crate) fn arithmetic(&self) -> String {
        let runs: Vec<_> = self.stages.chunk_by(|a, b| a.device.kind() == b.device.kind()).map(|run| &run[0]).collect();
        let later = runs[1..].iter().map(|stage| format!(",{}@{}", stage.device.kind(), stage.first_block));
        runs[0].device.kind().to_string() + &later.collect::<String>()
    }

    pub(crate) fn log(&self) {
        self.notes.iter().for_each(|note| tracing::info!("{note}"));
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!("{}", self.summary());
    }
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}
