//! What a backend will take, for the plan.

use crate::layout::{Frame, Layout, max_steps};
use crate::{Gpu, tiers};
use strata_ops::{Limits, Program, Progress, Stage};

/// The driver hands out VRAM in pieces of this size.
const GRANULE: usize = 2 << 20;

/// The bytes that a backend takes besides KV pages and expert slots. The first five are fixed VRAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The driver's own context.
    pub context: usize,
    /// Weights other than routed experts. Embeddings stay in the file.
    pub weights: usize,
    /// Recurrent states, rings and windows.
    pub state: usize,
    /// The activations and logits of a decode batch, and the tables.
    pub scratch: usize,
    /// Kernels, and recorded steps.
    pub graphs: usize,
    /// The activations of the longest prompt batch, borrowed from the arena while it runs.
    pub workspace: usize,
    /// Room for two layers' missing experts, borrowed with the workspace unless every expert is resident.
    pub staging: usize,
    /// RAM: the driver's, buffers, the embeddings' pages and the expert store's overhead.
    pub host: usize,
    /// The largest thing that takes an allocation of its own, and cannot be cut.
    whole: usize,
    /// The pinned RAM through which missing experts pass, which is one allocation too.
    ring: usize,
    /// What an allocation of the arena has beyond what is borrowed of it.
    margin: usize,
}

impl Footprint {
    /// The least [`Gpu::largest_allocation`] with which it loads, if a hosted program borrows this much.
    pub fn largest_allocation(&self, guest_bytes: usize, holds_all_experts: bool) -> usize {
        let ring = if holds_all_experts { 0 } else { self.ring };
        self.whole.max(ring).max(self.workspace.max(guest_bytes) + self.margin)
    }
}

/// The size of what [`Backend::save_state`](strata_ops::Backend::save_state) gives.
pub fn saved_state_bytes(program: &Program, limits: &Limits) -> usize {
    Progress::BYTES + Layout::unplaced(program, limits).sequences.saved_bytes
}

/// Counts what a backend will take.
pub fn footprint(program: &Program, limits: &Limits, gpu: &Gpu) -> Footprint {
    const DRIVER_RAM: usize = 400 << 20;
    const KERNEL_BYTES: usize = 8 << 20;
    const GRAPH_BYTES_FOR_AN_OP: usize = 8 << 10;
    // A cut step has a recording for each layer of experts.
    const GRAPH_BYTES_FOR_A_CUT: usize = 64 << 10;
    let layout = Layout::unplaced(program, limits);
    let state = limits.sequences * layout.sequences.slot_bytes;
    let tables = program.stages.iter().flat_map(Stage::tables);
    let matrices = program.matrices().into_iter().map(|matrix| matrix.tiled_bytes());
    let step_bytes =
        |stage: &Stage| stage.ops().count() * GRAPH_BYTES_FOR_AN_OP + stage.experts().count() * GRAPH_BYTES_FOR_A_CUT;
    let store = strata_experts::StoreOptions {
        ring_slots: tiers::ring_slots(&layout.experts, limits),
        threads: crate::upload::MAX_THREADS,
        ..Default::default()
    };
    Footprint {
        context: gpu.context_bytes,
        weights: layout.weight_bytes,
        state,
        // The arena is rounded up to a granule too.
        scratch: layout.bytes.next_multiple_of(GRANULE) + GRANULE - layout.weight_bytes - state,
        graphs: KERNEL_BYTES + max_steps(limits) * program.stages.iter().map(step_bytes).max().unwrap_or(0),
        workspace: Frame::prompt_bytes(program, limits, limits.span) + crate::arena::SLACK,
        staging: 2 * layout.experts.per_layer * layout.experts.largest(),
        host: DRIVER_RAM
            + crate::upload::BUFFER_BYTES.max(layout.experts.largest())
            + layout.host.bytes
            + tables.map(|table| table.bytes()).max().unwrap_or(0)
            + strata_experts::overhead_bytes(&layout.experts, &store),
        whole: (layout.bytes - layout.weight_bytes).max(layout.host.bytes).max(matrices.max().unwrap_or(0)),
        ring: (store.ring_slots * layout.experts.largest()).next_multiple_of(GRANULE),
        margin: crate::arena::margin(&layout) + crate::arena::SLACK,
    }
}
