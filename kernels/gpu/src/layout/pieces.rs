//! What a row of attention sees, and the pieces that this is cut into.

use strata_ops::kv::{Encoding, KvFormat, PAGE_CELLS};
use strata_ops::{Attend, AttentionMask, Buffer, Cache, Cells, Holds, Limits, MAX_WINDOW, Program};

/// The widest head whose sums fit a warp's registers in the dense kernels.
const WIDEST_DENSE: usize = 256;

/// The most pages that this many consecutive positions touch.
pub fn pages_touched(positions: usize) -> usize {
    (positions - 1).div_ceil(PAGE_CELLS) + 1
}

/// The constants of the kernels' `piece_of`. They fix the order of the sums, so none depends on the batch.
#[derive(Clone, Copy)]
pub struct Pieces {
    /// The entries in a step.
    pub keys: usize,
    pub singles: usize,
    pub bits: usize,
}

impl Pieces {
    fn count(self, entries: usize) -> usize {
        match entries.div_ceil(self.keys) {
            steps if steps <= self.singles => steps,
            steps => {
                let doublings = ((steps - 1).ilog2() as usize).saturating_sub(3 + self.bits);
                self.singles - self.singles / 8 + (doublings << self.bits) + ((steps - 1) >> (3 + doublings)) + 1
            }
        }
    }
}

/// The size of one head's sums over one piece: the kernels' `Partial`.
pub fn partial_bytes(width: usize) -> usize {
    4 * width + 16
}

/// What a row sees.
#[derive(Clone, Copy)]
pub struct Seen {
    pub window: Option<usize>,
    pub block: Option<usize>,
    /// The pooled cache, and the positions in a cell of it.
    pub pooled: Option<(Cache, usize)>,
    /// The selection, and its width.
    pub selection: Option<(Buffer, usize)>,
    /// Whether the dense kernels serve.
    pub dense: bool,
    pub pieces: Pieces,
}

impl Seen {
    pub fn new(op: &Attend, program: &Program, kv: KvFormat) -> Self {
        let (block, pooled, selection) = match op.mask {
            AttentionMask::All => (None, None, None),
            AttentionMask::Blocks { selection, size } => (Some(size), None, Some(selection)),
            AttentionMask::WithPooled { cache, selection } => (None, Some(cache), selection),
        };
        let cache = program[op.cache];
        let is_plain = (cache.holds, cache.cells) == (Holds::KeysAndValues, Cells::Every);
        let dense = is_plain && matches!(op.mask, AttentionMask::All) && cache.width <= WIDEST_DENSE;
        // The others have fewer pieces: with so many heads, a piece's sums are larger than its cells.
        let keys = if cache.encodings(kv).0 == Encoding::F32 && cache.width >= 256 { 16 } else { 32 };
        Self {
            dense,
            pieces: match dense {
                true => Pieces { keys: PAGE_CELLS, singles: 256, bits: 7 },
                false => Pieces { keys, singles: 128, bits: 5 },
            },
            window: if let Cells::Window(window) = cache.cells { Some(window) } else { None },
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
    pub fn most_pieces(&self, limits: &Limits) -> [usize; 2] {
        let [own, pooled] = self.cells(limits.context).map(|cells| self.pieces.count(cells));
        [self.window.map_or(own, |window| (window + MAX_WINDOW - 2).div_ceil(self.pieces.keys) + 1), pooled]
    }

    /// Whether any piece has several steps.
    pub fn has_long_pieces(&self, limits: &Limits) -> bool {
        let [own, pooled] = self.cells(limits.context);
        pooled.max(if self.window.is_some() { 0 } else { own }) > self.pieces.singles * self.pieces.keys
    }
}
