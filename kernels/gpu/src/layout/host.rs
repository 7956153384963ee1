//! What lies in pinned RAM.

use crate::address::{Address, Bump};
use crate::kernel::args::Segment;
use crate::mailbox::Mailbox;
use strata_ops::experts::ExpertTable;
use strata_ops::sift::TILE;
use strata_ops::{Limits, MAX_DECODE_ROWS, Op, Program};

/// The size of a decode batch: a segment for each row at most, and then the segment of each row.
pub const BATCH_BYTES: usize = MAX_DECODE_ROWS * (Segment::BYTES + 1);

/// The summaries that `choose` makes of a row of logits, and the size of each.
pub const SUMMARIES: usize = 64;
pub const SUMMARY_BYTES: usize = 16;

/// The lists of a sieve, and what the kernel finds.
#[derive(Clone, Copy)]
pub struct Sifting {
    pub changes: Address,
    pub mask: Address,
    pub tiles: Address,
    pub best: Address,
}

impl Sifting {
    /// Beyond these, the host fetches the row and sifts it.
    pub const MOST_BEST: usize = 128;
    pub const MOST_CHANGES: usize = 32 << 10;

    /// The size of the kernel's `Tile`.
    pub const TILE_WORDS: usize = 6;

    fn take(bump: &mut Bump, vocabulary: usize) -> Self {
        let tiles = vocabulary.div_ceil(TILE);
        Self {
            changes: bump.take(16 * Self::MOST_CHANGES.min(vocabulary)),
            mask: bump.take(tiles * TILE / 8),
            tiles: bump.take(4 * Self::TILE_WORDS * tiles),
            best: bump.take(8 * Self::MOST_BEST * tiles),
        }
    }
}

/// The CPU's share of a layer of experts in a prompt.
#[derive(Clone, Copy)]
pub struct Sharing {
    pub input: Address,
    pub lists: Address,
    pub results: Address,
    /// The pair of each result.
    pub pairs: Address,
    pub most_pairs: usize,
}

impl Sharing {
    /// In a longer chunk, experts have so many rows that PCIe is much the faster.
    pub const MOST_ROWS: usize = 1024;

    fn take(bump: &mut Bump, limits: &Limits, experts: &ExpertTable) -> Self {
        let width = experts.layers.iter().map(|layer| layer.stacks[0].tensor.columns()).max().unwrap_or(0);
        let rows = limits.chunk.min(Self::MOST_ROWS);
        let most_pairs = (rows * experts.used).min(Self::MOST_ROWS);
        Self {
            input: bump.take(4 * rows * width),
            lists: bump.take(4 * rows * experts.per_layer),
            results: bump.take(4 * most_pairs * width),
            pairs: bump.take(4 * most_pairs),
            most_pairs,
        }
    }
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
    pub sifting: Sifting,
    pub sharing: Sharing,
    pub mailbox: Mailbox,
    pub bytes: usize,
}

impl HostLayout {
    pub(super) fn new(base: Address, program: &Program, limits: &Limits, experts: &ExpertTable) -> Self {
        let widths = program.ops().filter_map(|op| match op {
            Op::Embed { table, .. } => Some(table.columns()),
            Op::Feed { out } => Some(program[*out].width),
            _ => None,
        });
        let row_bytes: Vec<_> = widths.map(|width| 4 * width.next_multiple_of(16)).collect();
        let chunk_bytes = limits.chunk * row_bytes.iter().max().unwrap_or(&0);
        let vocabulary = program.heads().map(|head| head.matrix.rows.len()).max().unwrap_or(0);
        let mut bump = Bump::at(base);
        Self {
            batch: bump.take(BATCH_BYTES),
            embeddings: bump.take(chunk_bytes.max(limits.decode_rows * row_bytes.iter().sum::<usize>())),
            summaries: bump.take(limits.decode_rows * SUMMARIES * SUMMARY_BYTES),
            logits: bump.take(4 * vocabulary),
            counts: bump.take(4 * experts.total()),
            sifting: Sifting::take(&mut bump, vocabulary),
            sharing: Sharing::take(&mut bump, limits, experts),
            mailbox: Mailbox::take(&mut bump, limits, experts),
            bytes: bump.used,
        }
    }
}
