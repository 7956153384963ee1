//! Where everything lies in memory. It is a pure function of the program and the limits, so a plan can count on it.

mod frame;
mod host;
pub mod pieces;
pub mod scratch;
mod sequences;
mod view;
mod weights;

use crate::address::{Address, Bump, Pieces};
use crate::mailbox::Resolved;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{BatchKind, Limits, Matrix, Program};

pub use frame::Frame;
pub use host::{BATCH_BYTES, HostLayout, SUMMARIES, SUMMARY_BYTES, Sharing, Sifting};
pub use scratch::is_sliced;
pub use sequences::{MATRIX_BYTES, Sequences, Window};
pub use view::{QUANTIZED_SPAN_BYTES, View};
pub use weights::Weights;

/// The most decode steps that are kept recorded: one for each number of rows, and those of drafts and of fewer
/// sequences.
pub fn max_steps(limits: &Limits) -> usize {
    limits.decode_rows + 3 * limits.sequences
}

/// Everything outside the arena.
pub struct Layout {
    pub weights: Weights,
    pub sequences: Sequences,
    pub decode: Frame,
    /// The head's input and its logits.
    pub normed: View,
    pub logits: Address,
    pub batch: Address,
    /// For each slot, the addresses of its pages.
    pub page_table: Address,
    /// Those of their indexes, which stay in VRAM when the rest of a page is in RAM.
    pub index_table: Address,
    pub pages_per_slot: usize,
    pub page: PageLayout,
    pub experts: ExpertTable,
    /// For each expert, its slot in VRAM or null.
    pub expert_slots: Address,
    /// For each expert, its slot or its place in the staging area, during a prompt.
    pub staged_slots: Address,
    /// For each expert of a layer, how many rows of a chunk took it.
    pub counts: Address,
    /// A [`Resolved`].
    pub resolved: Address,
    pub host: HostLayout,
    /// The size of each allocation of VRAM. The weights come first, and all else lies in one.
    pub pieces: Vec<usize>,
    pub weight_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// Lays a program out in allocations of VRAM, which have at most `largest` bytes, and in one of pinned RAM. The
    /// sizes do not depend on where those start.
    pub fn new(program: &Program, limits: &Limits, largest: usize, device: &[Address], host: Address) -> Self {
        let mut pieces = Pieces::new(device, largest);
        let weights = Weights::take(&mut pieces, program);
        let sizes = Self::beside(weights, program, limits, Address::NULL, host);
        let (weight_bytes, start) = (pieces.sizes.iter().sum(), pieces.take(sizes.bytes));
        let layout = Self::beside(sizes.weights, program, limits, start, host);
        Self { pieces: pieces.sizes, weight_bytes, bytes: weight_bytes + layout.bytes, ..layout }
    }

    /// All but the weights, which it does not count.
    fn beside(weights: Weights, program: &Program, limits: &Limits, device: Address, host: Address) -> Self {
        let (experts, rows) = (ExpertTable::new(program), limits.decode_rows);
        let pages_per_slot = limits.context.div_ceil(PAGE_CELLS);
        let widest = |width: fn(&Matrix) -> usize| program.heads().map(|head| width(&head.matrix)).max().unwrap_or(0);
        let (page, table_bytes) = (PageLayout::new(program, limits.kv), 8 * limits.sequences * pages_per_slot);
        let mut bump = Bump::at(device);
        Self {
            weights,
            pieces: Vec::new(),
            weight_bytes: 0,
            sequences: Sequences::take(&mut bump, program, limits),
            decode: Frame::take(&mut bump, program, limits, BatchKind::Decode, rows),
            normed: View::quantized(&mut bump, rows, widest(|matrix| matrix.tensor.columns())),
            logits: View::take(&mut bump, rows, widest(|matrix| matrix.rows.len())).address,
            batch: bump.take(BATCH_BYTES),
            page_table: bump.take(table_bytes),
            index_table: bump.take(if page.index_bytes > 0 { table_bytes } else { 0 }),
            pages_per_slot,
            page,
            expert_slots: bump.take(8 * experts.total()),
            staged_slots: bump.take(8 * experts.total()),
            counts: bump.take(4 * experts.per_layer),
            resolved: bump.take(size_of::<Resolved>()),
            host: HostLayout::new(host, program, limits, &experts),
            experts,
            bytes: bump.used,
        }
    }

    /// The layout at address 0, for its sizes.
    pub fn unplaced(program: &Program, limits: &Limits) -> Self {
        Self::new(program, limits, usize::MAX, &[], Address::NULL)
    }
}
