//! The pages of a cache that keeps a window.

use crate::driver::Address;
use crate::kernel::{Args, Launch, Source, args};
use crate::layout::Bump;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::{CacheSpec, Cells, RingSpec, Segment};

/// The most pages that this many consecutive positions touch.
pub fn pages_touched(positions: usize) -> usize {
    (positions - 1).div_ceil(PAGE_CELLS) + 1
}

/// `PageRing` in `kv.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct PageRing {
    start: Address,
    /// From one sequence's pages to the next's.
    pub slot_bytes: usize,
    window: usize,
    count: usize,
    /// The bytes of a page's keys and of its values.
    bytes: [usize; 2],
}

impl PageRing {
    fn take(bump: &mut Bump, cache: &CacheSpec, kv: KvFormat, count: impl Fn(usize) -> usize) -> Option<Self> {
        let Cells::Window(window) = cache.cells else { return None };
        let (count, bytes) = (count(window), cache.page_bytes(kv));
        Some(Self { start: bump.take(count * (bytes[0] + bytes[1])), slot_bytes: 0, window, count, bytes })
    }

    /// A sequence's own pages, if the cache keeps a window. The first and the last that a row sees may be the same.
    pub fn for_sequence(bump: &mut Bump, cache: &CacheSpec, kv: KvFormat) -> Option<Self> {
        Self::take(bump, cache, kv, |window| (window + RingSpec::SPARE).div_ceil(PAGE_CELLS))
    }

    /// Pages for all that the rows of a chunk see.
    pub(super) fn for_chunk(bump: &mut Bump, cache: &CacheSpec, kv: KvFormat, rows: usize) -> Option<Self> {
        Self::take(bump, cache, kv, |window| pages_touched(window + rows - 1))
    }

    pub(super) fn args(&self) -> Args {
        let [keys, values] = self.bytes;
        let offsets = [0, if values == 0 { 0 } else { keys }];
        args![self.start, self.slot_bytes as u64, self.count, keys + values, offsets[0], offsets[1]]
    }

    /// Copies the pages that a chunk's first row sees.
    pub(super) fn copy_to(&self, to: &Self, chunk: &Segment) -> Launch {
        let first = (chunk.position + 1).saturating_sub(self.window) / PAGE_CELLS;
        let grid = [(self.bytes[0] + self.bytes[1]).div_ceil(16 * 256), chunk.position / PAGE_CELLS + 1 - first, 1];
        Source::WindowCopy.kernel().launch(grid, 256, args![&self.args(), &to.args(), chunk.slot, first])
    }
}
