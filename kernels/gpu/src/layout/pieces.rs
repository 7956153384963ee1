//! What a row of attention sees, and the pieces that decode cuts that into.

use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Attend, AttentionMask, Buffer, Cache, Cells, Holds, Limits, MAX_WINDOW, Program};

/// The most pages that this many consecutive positions touch.
pub fn pages_touched(positions: usize) -> usize {
    (positions - 1).div_ceil(PAGE_CELLS) + 1
}

/// The pieces of this many cells: the kernels' `piece_of_page`.
fn pieces(cells: usize, bits: usize) -> usize {
    let Some(page) = cells.div_ceil(PAGE_CELLS).checked_sub(1) else { return 0 };
    let shift = page.max(1 << bits).ilog2() as usize - bits;
    (shift << bits) + (page >> shift) + 1
}

/// The pieces that the dense kernels make of a full context.
pub fn dense_pieces(limits: &Limits) -> usize {
    pieces(limits.context, 6)
}

/// The size of one head's sums over one piece: the kernels' `Partial`.
pub fn partial_bytes(width: usize) -> usize {
    4 * width + 16
}

/// Whether an operation asks for nothing that the dense kernels lack, apart from its mask.
pub fn is_plain(op: &Attend, program: &Program) -> bool {
    let cache = program[op.cache];
    (cache.holds, cache.cells) == (Holds::KeysAndValues, Cells::Every) && op.sinks.is_none()
}

pub fn decodes_densely(op: &Attend, program: &Program) -> bool {
    is_plain(op, program) && matches!(op.mask, AttentionMask::All)
}

/// What a row sees, as the gathering kernels take it.
pub struct Seen {
    pub window: Option<usize>,
    pub block: Option<usize>,
    /// The pooled cache, and the positions in a cell of it.
    pub pooled: Option<(Cache, usize)>,
    /// The selection, and its width.
    pub selection: Option<(Buffer, usize)>,
}

impl Seen {
    pub fn new(op: &Attend, program: &Program) -> Self {
        let (block, pooled, selection) = match op.mask {
            AttentionMask::All => (None, None, None),
            AttentionMask::Blocks { selection, size } => (Some(size), None, Some(selection)),
            AttentionMask::WithPooled { cache, selection } => (None, Some(cache), selection),
        };
        Self {
            window: if let Cells::Window(window) = program[op.cache].cells { Some(window) } else { None },
            block,
            pooled: pooled.map(|cache| (cache, program[cache].group())),
            selection: selection.map(|buffer| (buffer, program[buffer].width)),
        }
    }

    /// The most cells that a row sees among this many positions, in its own cache and in the pooled one.
    pub fn cells(&self, positions: usize) -> [usize; 2] {
        let groups = |size: usize| (positions / size).min(self.selection.map_or(usize::MAX, |(_, width)| width));
        let own = self.window.or(self.block.map(|size| groups(size) * size + size - 1)).unwrap_or(positions);
        [own, self.pooled.map_or(0, |(_, size)| groups(size))]
    }

    /// The most pieces that a decode segment has in each of the two.
    pub fn pieces(&self, limits: &Limits) -> [usize; 2] {
        const PIECE_BITS: usize = 4;
        let [own, pooled] = self.cells(limits.context).map(|cells| pieces(cells, PIECE_BITS));
        [self.window.map_or(own, |window| pages_touched(window + MAX_WINDOW - 1)), pooled]
    }
}
