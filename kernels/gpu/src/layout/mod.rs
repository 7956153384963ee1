//! Where everything lies in memory. It is a pure function of the program and the limits, so a plan can count on it.

mod frame;
pub mod pieces;
pub mod scratch;
mod sequences;
mod view;
mod weights;

use crate::address::{Address, Bump};
use crate::kernel::Element;
use crate::kernel::args::Segment;
use crate::mailbox::{Mailbox, Resolved};
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{BatchKind, Limits, MAX_DECODE_ROWS, Matrix, Op, Program};

pub use frame::Frame;
pub use scratch::is_sliced;
pub use sequences::{MATRIX_BYTES, Sequences, Window};
pub use view::{QUANTIZED_SPAN_BYTES, View, local_element};
pub use weights::Weights;

/// The size of a decode batch: a segment for each row at most, and then the segment of each row.
pub const BATCH_BYTES: usize = MAX_DECODE_ROWS * (Segment::BYTES + 1);

/// The summaries that `choose` makes of a row of logits, and the size of each.
pub const SUMMARIES: usize = 64;
pub const SUMMARY_BYTES: usize = 16;

/// The most decode steps that are kept recorded: one for each number of rows, and those of drafts and of fewer
/// sequences.
pub fn max_steps(limits: &Limits) -> usize {
    limits.decode_rows + 3 * limits.sequences
}

/// What the host and the kernels exchange, in pinned RAM.
pub struct HostLayout {
    pub batch: Address,
    /// The rows that the host makes: those of each `Embed` and `Feed` of a decode batch, or of one for a chunk.
    pub embeddings: Address,
    pub summaries: Address,
    /// One row of logits, on its way to the caller.
    pub logits: Address,
    /// For each layer of experts, how many rows of the last chunk took each.
    pub counts: Address,
    pub mailbox: Mailbox,
    pub bytes: usize,
}

impl HostLayout {
    fn new(base: Address, program: &Program, limits: &Limits, experts: &ExpertTable) -> Self {
        let widths = program.ops().filter_map(|op| match op {
            Op::Embed { table, .. } => Some(table.columns()),
            Op::Feed { out } => Some(program[*out].width),
            _ => None,
        });
        let row_bytes: Vec<_> = widths.map(|width| 4 * width.next_multiple_of(16)).collect();
        let chunk_bytes = limits.chunk * row_bytes.iter().max().unwrap_or(&0);
        let mut bump = Bump::at(base);
        Self {
            batch: bump.take(BATCH_BYTES),
            embeddings: bump.take(chunk_bytes.max(limits.decode_rows * row_bytes.iter().sum::<usize>())),
            summaries: bump.take(limits.decode_rows * SUMMARIES * SUMMARY_BYTES),
            logits: bump.take(4 * program.heads().map(|head| head.matrix.rows.len()).max().unwrap_or(0)),
            counts: bump.take(4 * experts.total()),
            mailbox: Mailbox::take(&mut bump, limits, experts),
            bytes: bump.used,
        }
    }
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
    pub weight_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// Lays a program out from a base in VRAM and one in pinned RAM. The sizes do not depend on them.
    pub fn new(program: &Program, limits: &Limits, device: Address, host: Address) -> Self {
        let (experts, rows) = (ExpertTable::new(program), limits.decode_rows);
        let pages_per_slot = limits.context.div_ceil(PAGE_CELLS);
        let widest = |width: fn(&Matrix) -> usize| program.heads().map(|head| width(&head.matrix)).max().unwrap_or(0);
        let (page, table_bytes) = (PageLayout::new(program, limits.kv), 8 * limits.sequences * pages_per_slot);
        let mut bump = Bump::at(device);
        Self {
            weights: Weights::take(&mut bump, program),
            weight_bytes: bump.used,
            sequences: Sequences::take(&mut bump, program, limits),
            decode: Frame::take(&mut bump, program, limits, BatchKind::Decode, rows),
            normed: View::local(&mut bump, rows, widest(|matrix| matrix.tensor.columns()), BatchKind::Decode),
            logits: View::take(&mut bump, rows, widest(|matrix| matrix.rows.len()), Element::F32).address,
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
        Self::new(program, limits, Address::NULL, Address::NULL)
    }
}
