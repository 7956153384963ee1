//! The VRAM that expert slots, a prompt's workspace and KV pages share.
//!
//! Slots fill it from the bottom and pages from the top. A prompt borrows the room just below the pages. Slots have
//! whatever the other two leave.

use crate::layout::Layout;
use crate::memory::{Pinned, bytes_of};
use crate::space::Space;
use crate::{Address, Device, Options, Queue};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Error, Limits, Result};

/// What alignment may waste.
pub const SLACK: usize = 512;

/// The largest item, which is a page or an expert.
pub fn margin(layout: &Layout) -> usize {
    layout.page.bytes.max(layout.experts.largest())
}

/// Pages take room from the slots this many at a time, and pinned RAM likewise.
const GROWTH: usize = 16;

pub struct Arena {
    pub space: Arc<Space>,
    bytes: usize,
    page_bytes: usize,
    index_bytes: usize,
    /// Pages below this number are in VRAM. The others are in `spilled`, but for their indexes, which every row reads.
    vram_pages: usize,
    total_pages: usize,
    whole: bool,
    spilled: Vec<Pinned>,
    free: BTreeSet<usize>,
    /// The pages of each sequence, in order.
    owned: Vec<Vec<usize>>,
    /// One more than the highest page in use.
    reach: usize,
}

impl Arena {
    /// `workspace` is that of the longest prompt.
    pub fn new(
        device: &dyn Device,
        layout: &Layout,
        limits: &Limits,
        options: &Options,
        workspace: usize,
    ) -> Result<Self> {
        let (bytes, page, vram_pages) =
            (options.arena_bytes / 256 * 256, &layout.page, options.kv_vram_pages.min(limits.kv_pages));
        // With a cut where the workspace starts beside all pages, no cut ever makes it start lower than that.
        let kv = vram_pages * page.bytes + (limits.kv_pages - vram_pages) * page.index_bytes;
        let cut = bytes.saturating_sub(kv + workspace) / 256 * 256;
        Ok(Self {
            space: Space::new(device, options.arena_bytes, margin(layout), cut)?.into(),
            bytes,
            page_bytes: layout.page.bytes,
            index_bytes: layout.page.index_bytes,
            vram_pages,
            total_pages: limits.kv_pages,
            whole: options.kv_whole,
            spilled: Vec::new(),
            free: (0..limits.kv_pages).collect(),
            owned: vec![Vec::new(); limits.sequences],
            reach: 0,
        })
    }

    /// The bytes that are left for slots when a prompt has borrowed some. What it borrowed starts there.
    pub fn room(&self, borrowed: usize) -> Result<usize> {
        self.room_beside(if self.whole { self.total_pages } else { self.reach.next_multiple_of(GROWTH) }, borrowed)
    }

    /// The same when every page is in use.
    pub fn least_room(&self, borrowed: usize) -> Result<usize> {
        self.room_beside(self.total_pages, borrowed)
    }

    /// The VRAM of the first pages.
    fn kv_bytes(&self, pages: usize) -> usize {
        let resident = pages.min(self.vram_pages);
        resident * self.page_bytes + (pages.min(self.total_pages) - resident) * self.index_bytes
    }

    fn room_beside(&self, pages: usize, borrowed: usize) -> Result<usize> {
        let (bytes, kv) = (self.bytes, self.kv_bytes(pages));
        let short = || {
            format!(
                "an arena of {bytes} bytes cannot hold {kv} of KV and, in one allocation, a workspace of {borrowed}"
            )
        };
        let room = bytes.checked_sub(kv).and_then(|end| self.space.fit_below(end / 256 * 256, borrowed));
        room.ok_or_else(|| Error::OutOfMemory(short()))
    }

    /// The addresses from which the offsets of a page's indexes count, and those of its other caches.
    fn addresses(&self, page: usize) -> [Address; 2] {
        let in_vram = self.space.at(self.bytes - self.kv_bytes(page + 1));
        let Some(page) = page.checked_sub(self.vram_pages) else { return [in_vram; 2] };
        let rest = self.spilled[page / GROWTH].address() + page % GROWTH * (self.page_bytes - self.index_bytes);
        [in_vram, Address(rest.0 - self.index_bytes as u64)]
    }

    /// Where some of a sequence's pages are: an address for each range of their bytes.
    pub fn parts(&self, slot: usize, first: usize, count: usize) -> Result<Vec<(Address, Range<usize>)>> {
        let pages = self.owned.get(slot).and_then(|pages| pages.get(first..first + count));
        let missing = || Error::Refused(format!("slot {slot} does not have pages {first} to {}", first + count));
        let parts = pages.ok_or_else(missing)?.iter().enumerate().flat_map(|(index, &page)| {
            let ([indexes, rest], start) = (self.addresses(page), index * self.page_bytes);
            let split = start + self.index_bytes;
            [(indexes, start..split), (rest + self.index_bytes, split..start + self.page_bytes)]
        });
        Ok(parts.filter(|(_, range)| !range.is_empty()).collect())
    }

    /// Gives each of some sequences pages for a number of cells, or gives none. Slots must then give way, before any
    /// new page is written. `pin` gives pinned RAM.
    pub fn grow(
        &mut self,
        needs: &[(usize, usize)],
        layout: &Layout,
        queue: &dyn Queue,
        mut pin: impl FnMut(usize) -> Result<Pinned>,
    ) -> Result<()> {
        let lacking = |owned: &[usize], cells: usize| cells.div_ceil(PAGE_CELLS).saturating_sub(owned.len());
        let wanted: usize = needs.iter().map(|&(slot, cells)| lacking(&self.owned[slot], cells)).sum();
        let Some(last) = wanted.checked_sub(1) else { return Ok(()) };
        let full = || format!("the KV cache has {} free pages, and {wanted} are needed", self.free.len());
        let reach = 1 + *self.free.iter().nth(last).ok_or_else(|| Error::OutOfMemory(full()))?;
        while self.vram_pages + GROWTH * self.spilled.len() < reach {
            let left = self.total_pages - self.vram_pages - GROWTH * self.spilled.len();
            self.spilled.push(pin(left.min(GROWTH) * (self.page_bytes - self.index_bytes))?);
        }
        self.reach = self.reach.max(reach);
        for &(slot, cells) in needs {
            let (had, count) = (self.owned[slot].len(), lacking(&self.owned[slot], cells));
            self.owned[slot].extend(std::iter::from_fn(|| self.free.pop_first()).take(count));
            if count == 0 {
                continue;
            }
            let (indexes, rest): (Vec<_>, Vec<_>) =
                self.owned[slot][had..].iter().map(|&page| self.addresses(page).into()).unzip();
            let entry = 8 * (slot * layout.pages_per_slot + had);
            queue.upload(layout.page_table + entry, bytes_of::<Address>(&rest))?;
            if self.index_bytes > 0 {
                queue.upload(layout.index_table + entry, bytes_of::<Address>(&indexes))?;
            }
        }
        Ok(())
    }

    /// How many of a sequence's cells are in RAM, at most.
    pub fn cells_in_ram(&self, slot: usize) -> usize {
        PAGE_CELLS * self.owned[slot].iter().filter(|&&page| page >= self.vram_pages).count()
    }

    /// Frees the pages of a sequence that lie wholly beyond its first `cells` positions.
    pub fn release(&mut self, slot: usize, cells: usize) {
        let owned = &mut self.owned[slot];
        self.free.extend(owned.drain(cells.div_ceil(PAGE_CELLS).min(owned.len())..));
        let in_use = (0..self.reach).rfind(|page| !self.free.contains(page));
        self.reach = in_use.map_or(0, |page| page + 1);
    }
}
