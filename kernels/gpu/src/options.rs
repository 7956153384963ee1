//! What a plan tells the backend.

use strata_cpu::Isa;
use strata_experts::ProfileFile;

/// How a decode step runs when an expert can be missing from VRAM. Both forms give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepForm {
    /// As one recording, in which a kernel waits briefly for the host at each miss. If the host is late, the step is
    /// given up and run again, cut.
    Whole,
    /// In pieces from router to router. The host resolves misses between them, and no kernel waits.
    Cut,
}

/// Where a backend keeps experts and KV pages.
#[derive(Clone, Debug)]
pub struct Options {
    /// The VRAM that KV pages, expert slots and a prompt's workspace share.
    pub arena_bytes: usize,
    /// The most of it that a hosted program borrows: its [`guest_bytes`](crate::guest_bytes).
    pub guest_bytes: usize,
    /// The most expert slots in VRAM.
    pub vram_slots: usize,
    /// Expert slots in RAM. It may be 0 only if VRAM holds every expert beside all KV and the workspace.
    pub ram_slots: usize,
    /// Whether those are pinned, as far as the driver allows.
    pub pin_experts: bool,
    /// The most KV pages in VRAM. The rest live in pinned RAM.
    pub kv_vram_pages: usize,
    /// Whether VRAM is set aside for those pages from the start.
    pub kv_whole: bool,
    /// The share of decode's misses that the CPU computes, from 0 to 1. With `None` it follows the measured rates.
    pub cpu_share: Option<f32>,
    /// The same for a short prompt's.
    pub prompt_share: Option<f32>,
    /// With `None`, steps are whole if the GPU may wait and no expert is on disk.
    pub step_form: Option<StepForm>,
    /// Threads for loading, and for the CPU's share.
    pub threads: usize,
    /// The instructions of the CPU's share.
    pub isa: Isa,
    /// The file that the experts' usage is loaded from and saved to.
    pub expert_profile: Option<ProfileFile>,
}

impl Options {
    /// For an arena that holds every expert and every page.
    pub fn resident(arena_bytes: usize, threads: usize, isa: Isa) -> Self {
        Self {
            arena_bytes,
            guest_bytes: 0,
            vram_slots: usize::MAX,
            ram_slots: 0,
            pin_experts: true,
            kv_vram_pages: usize::MAX,
            kv_whole: false,
            cpu_share: None,
            prompt_share: None,
            step_form: None,
            threads,
            isa,
            expert_profile: None,
        }
    }
}
