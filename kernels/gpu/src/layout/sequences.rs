//! What each sequence keeps besides its pages.

use super::pieces::pages_touched;
use super::view::View;
use crate::address::{Address, Bump};
use crate::kernel::args::PageRing;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::{CacheSpec, Cells, DELTA_HEAD, DELTA_TAPS, Limits, MAX_WINDOW, Program, RingSpec, StateSpec};

/// The size of one head's recurrent state.
pub const MATRIX_BYTES: usize = 4 * DELTA_HEAD * DELTA_HEAD;

/// The size of one row's effect on all heads: the kernels' `Logged`, for each.
fn logged_bytes(spec: &StateSpec) -> usize {
    spec.value_heads * 4 * (2 * DELTA_HEAD + spec.decays.count().next_multiple_of(4))
}

/// The size of the kernels' `State`.
fn state_bytes(spec: &StateSpec) -> usize {
    let history = (MAX_WINDOW + DELTA_TAPS - 1) * 4 * spec.channels();
    spec.value_heads * MATRIX_BYTES + history + (MAX_WINDOW - 1) * logged_bytes(spec)
}

/// The pages of a cache that keeps a window.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub pages: PageRing,
    /// The positions that a row sees.
    pub cells: usize,
}

impl Window {
    fn take(bump: &mut Bump, cache: &CacheSpec, kv: KvFormat, count: impl Fn(usize) -> usize) -> Option<Self> {
        let Cells::Window(cells) = cache.cells else { return None };
        let (count, [keys, values]) = (count(cells), cache.page_bytes(kv));
        let (start, offsets) = (bump.take(count * (keys + values)), [0, if values == 0 { 0 } else { keys }]);
        Some(Self { pages: PageRing { start, slot_bytes: 0, count, page_bytes: keys + values, offsets }, cells })
    }

    /// Pages for all that the rows of a chunk see.
    pub(super) fn for_chunk(bump: &mut Bump, cache: &CacheSpec, kv: KvFormat, rows: usize) -> Option<Self> {
        Self::take(bump, cache, kv, |cells| pages_touched(cells + rows - 1))
    }
}

/// The recurrent states, rings and windows of all sequences.
pub struct Sequences {
    pub start: Address,
    pub slot_bytes: usize,
    /// The first bytes of a slot, which are a saved state. Parked conversations depend on their layout.
    pub saved_bytes: usize,
    /// Those of slot 0.
    pub states: Vec<Address>,
    pub rings: Vec<Address>,
    /// For each cache, its pages if it keeps a window. The first and the last that a row sees may be the same.
    pub windows: Vec<Option<Window>>,
    /// For each state, the firm rows of the last decode step. They reach the state only with the next batch, so that
    /// the step can be run again.
    pub held: Vec<Address>,
}

impl Sequences {
    pub(super) fn take(bump: &mut Bump, program: &Program, limits: &Limits) -> Self {
        let start = bump.take(0);
        let mut slot = Bump::at(start);
        let states = program.states.iter().map(|spec| slot.take(state_bytes(spec))).collect();
        let rings = program.rings.iter().map(|ring| View::take(&mut slot, ring.rows(), ring.width).address);
        let rings = rings.collect();
        let pages = |cells: usize| (cells + RingSpec::SPARE).div_ceil(PAGE_CELLS);
        let mut windows: Vec<_> =
            program.caches.iter().map(|cache| Window::take(&mut slot, cache, limits.kv, pages)).collect();
        let saved_bytes = slot.used;
        let held = program.states.iter().map(|spec| slot.take(MAX_WINDOW * logged_bytes(spec))).collect();
        windows.iter_mut().flatten().for_each(|window| window.pages.slot_bytes = slot.used as u64);
        bump.take(limits.sequences * slot.used);
        Self { start, slot_bytes: slot.used, saved_bytes, states, rings, windows, held }
    }
}
