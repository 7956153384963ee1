//! The cells that a row sees, as tiles in the form of a page.
//!
//! A row's cells are numbered as slots. If it sees one run of its cache, a slot is a position, a tile is a page, and
//! rows share their tiles. Otherwise its picks come first and then its run, and they are copied together into tiles.

use crate::cache::Reader;
use crate::cells::STRIP;
use crate::prefetch::{CACHE_LINE, prefetch_far};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Attend, AttentionMask, Cells, Program};

/// How many cells a row sees.
#[derive(Clone, Copy)]
pub struct Reach {
    pub window: Option<usize>,
    pub picks: Option<Picks>,
    /// A window reaches at least this far.
    pub least_end: usize,
}

/// The blocks or pooled cells that a row sees.
#[derive(Clone, Copy)]
pub struct Picks {
    /// The positions that one stands for.
    group: usize,
    /// Its cells: the group's own, or one pooled cell.
    cells: usize,
    most: usize,
}

impl Picks {
    #[inline(always)]
    fn count(self, position: usize) -> usize {
        ((position + 1) / self.group).min(self.most)
    }
}

impl Reach {
    pub fn of(program: &Program, op: &Attend) -> Self {
        let picks = match op.mask {
            AttentionMask::All => None,
            AttentionMask::Blocks { selection, size } => {
                Some(Picks { group: size, cells: size, most: program[selection].width })
            }
            AttentionMask::WithPooled { cache, selection } => {
                let most = selection.map_or(usize::MAX, |selection| program[selection].width);
                Some(Picks { group: program[cache].group(), cells: 1, most })
            }
        };
        let window = if let Cells::Window(window) = program[op.cache].cells { Some(window) } else { None };
        Self { window, picks, least_end: 0 }
    }

    /// The positions below this see one run: they have no picks, or so few blocks that all are picked.
    pub fn dense_end(self) -> usize {
        match (self.picks, self.window) {
            (None, _) => usize::MAX,
            (Some(picks), None) => (picks.most + 1) * picks.group - 1,
            (Some(_), Some(_)) => 0,
        }
    }

    /// The same, for positions below [`dense_end`](Self::dense_end).
    pub fn dense(self) -> Self {
        Self { picks: None, ..self }
    }

    /// The positions that a row sees besides its picks.
    #[inline(always)]
    fn run(self, position: usize) -> Range<usize> {
        let end = position + 1;
        match (self.window, self.picks) {
            (Some(window), _) => end.saturating_sub(window)..end.max(self.least_end),
            (None, Some(picks)) => end - end % picks.group..end,
            (None, None) => 0..end,
        }
    }

    #[inline(always)]
    pub fn slots(self, position: usize) -> Range<usize> {
        let run = self.run(position);
        self.picks.map_or(run.clone(), |picks| 0..picks.count(position) * picks.cells + run.len())
    }

    /// No row of a context sees more cells.
    pub fn most_cells(self, context: usize) -> usize {
        let picked = self.picks.map_or(0, |picks| picks.count(context) * picks.cells);
        picked + self.window.or(self.picks.map(|picks| picks.group)).unwrap_or(context).min(context)
    }
}

/// What consecutive rows of one sequence see.
pub struct View<'a> {
    pub reach: Reach,
    /// That of the first row.
    pub position: usize,
    pub own: Reader<'a>,
    /// The cache of the picks.
    pub picked: Reader<'a>,
    /// The numbers of each row's picks. Without it, all are picked.
    pub selection: Option<&'a [f32]>,
}

/// Consecutive cells of one page.
struct Stretch<'a> {
    cache: Reader<'a>,
    page: &'a [u8],
    places: Range<usize>,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn slots(&self, row: usize) -> Range<usize> {
        self.reach.slots(self.position + row)
    }

    /// One head's keys and values in a tile of a row, and the keys of the next tile if they are worth prefetching.
    /// `end` is the end of the slots that the caller reads.
    pub fn tile<'t>(&self, row: usize, head: usize, index: usize, end: usize, staging: &'t mut [u8]) -> [&'t [u8]; 3]
    where
        'a: 't,
    {
        let (own, first) = (self.own.placement, index * PAGE_CELLS);
        let Some(picks) = self.reach.picks else {
            let next = if first + PAGE_CELLS < end { own.keys.head(self.own.page(index + 1), head) } else { &[] };
            return [own.keys.head(self.own.page(index), head), own.values.head(self.own.page(index), head), next];
        };
        let (keys, values) = staging.split_at_mut(own.keys.head_bytes());
        let mut slot = 0;
        for Stretch { cache, page, places } in self.stretches(picks, row, first..end.min(first + PAGE_CELLS)) {
            let tiles = own.planes().zip([&mut *keys, &mut *values]);
            for (plane, (layout, tile)) in cache.placement.planes().zip(tiles) {
                for (from, to) in plane.parts(places.clone()).into_iter().zip(layout.parts(slot..slot + places.len())) {
                    tile[to].copy_from_slice(&plane.head(page, head)[from]);
                }
            }
            slot += places.len();
        }
        [keys, if own.holds_values() { &values[..own.values.head_bytes()] } else { keys }, &[]]
    }

    /// Asks for one strip of a tile that is copied together.
    pub fn prefetch(&self, row: usize, head: usize, tile: usize, strip: usize) {
        let Some(picks) = self.reach.picks else { return };
        let first = tile * PAGE_CELLS + strip * STRIP;
        for Stretch { cache, page, places } in self.stretches(picks, row, first..self.slots(row).end.min(first + STRIP))
        {
            for plane in cache.placement.planes() {
                for part in plane.parts(places.clone()) {
                    prefetch_far(plane.head(page, head)[part.start..].as_ptr(), part.len().div_ceil(CACHE_LINE));
                }
            }
        }
    }

    fn stretches(&self, picks: Picks, row: usize, mut slots: Range<usize>) -> impl Iterator<Item = Stretch<'a>> {
        let position = self.position + row;
        let (picked, run) = (picks.count(position) * picks.cells, self.reach.run(position));
        let whole = (position + 1) / picks.group;
        std::iter::from_fn(move || {
            let slot = slots.clone().next()?;
            let (cache, cell, len) = if slot < picked {
                let (pick, within) = (slot / picks.cells, slot % picks.cells);
                let number = self.selection.map_or(pick, |numbers| numbers[row * picks.most + pick] as usize);
                (self.picked, number.min(whole - 1) * picks.cells + within, slots.len().min(picks.cells - within))
            } else {
                let cell = run.start + slot - picked;
                (self.own, cell, slots.len().min(PAGE_CELLS - cell % PAGE_CELLS))
            };
            slots.start += len;
            let (page, place) = cache.placement.spec.locate(cell);
            Some(Stretch { cache, page: cache.page(page), places: place..place + len })
        })
    }
}
