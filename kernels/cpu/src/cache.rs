//! One cache of one sequence, to read or to write.

use crate::cells::Plane;
use crate::memory::{Parts, Region};
use std::ops::Range;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_ops::{CacheSpec, Holds, ROTARY_KEY, RingSpec};

/// The most rows that are stored in a window before they attend. A window has room for them besides its own cells.
pub const WINDOW_STEP: usize = 2 * PAGE_CELLS;

const _: () = assert!(WINDOW_STEP > RingSpec::SPARE);

/// The pages of a window. They are its own, and hold a position at that position modulo their cells.
pub fn window_pages(window: usize) -> usize {
    window.saturating_add(WINDOW_STEP - 1).div_ceil(PAGE_CELLS)
}

/// How a cache lies in its pages.
#[derive(Clone, Copy)]
pub struct Placement {
    pub spec: CacheSpec,
    pub keys: Plane,
    /// The keys again, if they serve as values.
    pub values: Plane,
    pub rotary: Option<Plane>,
}

impl Placement {
    pub fn new(spec: CacheSpec, format: KvFormat, [key_offset, value_offset]: [usize; 2]) -> Self {
        let (keys, values) = spec.encodings(format);
        let keys = Plane::keys(&spec, keys, key_offset);
        let rotary = |encoding| Plane::keys(&CacheSpec { width: ROTARY_KEY, ..spec }, encoding, value_offset);
        let values = values.map_or(keys, |values| Plane::values(&spec, values, value_offset));
        Self { spec, keys, values, rotary: spec.rotary_encoding(format).map(rotary) }
    }

    /// The keys, and any values or rotary keys.
    #[inline(always)]
    pub fn planes(&self) -> impl Iterator<Item = Plane> + use<> {
        [self.keys, self.values].into_iter().take(1 + usize::from(self.holds_values())).chain(self.rotary)
    }

    #[inline(always)]
    pub fn holds_values(&self) -> bool {
        self.spec.holds == Holds::KeysAndValues
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub placement: &'a Placement,
    pub pages: &'a [Region<u8>],
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn page(self, index: usize) -> &'a [u8] {
        &self.pages[index % self.pages.len()]
    }
}

/// The pages that some positions write to, shared among tasks.
pub struct Writer<'a> {
    pub placement: Placement,
    pages: Vec<Parts<'a, u8>>,
    positions: Range<usize>,
}

impl<'a> Writer<'a> {
    pub fn new(placement: Placement, pages: &'a mut [Region<u8>], positions: Range<usize>) -> Self {
        assert!(positions.len() <= pages.len() * PAGE_CELLS, "two of positions {positions:?} would share a place");
        let (first_page, end) = (positions.start / PAGE_CELLS, positions.end.div_ceil(PAGE_CELLS));
        let (wrapped, from_first) = pages.split_at_mut(first_page % pages.len());
        let pages = from_first.iter_mut().chain(wrapped).take(end - first_page).map(|page| Parts::new(page)).collect();
        Self { placement, pages, positions }
    }

    /// Encodes one head of a cell that ends among the positions, using up `values`.
    ///
    /// # Safety
    /// No other thread may store this cell.
    #[inline(always)]
    pub unsafe fn store(&self, plane: Plane, head: usize, cell: usize, values: &mut [f32]) {
        let spec = &self.placement.spec;
        assert!(self.positions.contains(&((cell + 1) * spec.group() - 1)), "cell {cell} is not the writer's");
        let (page, place) = spec.locate(cell);
        let page = &self.pages[(page - self.positions.start / PAGE_CELLS) % self.pages.len()];
        plane.rotate(values);
        // SAFETY: the caller has the cell alone, and no other cell of these positions has its place.
        unsafe { plane.store(page, head, place, values) };
    }
}
