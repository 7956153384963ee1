//! What each sequence remembers: its pages, recurrent states, rings and windows.

use crate::cache::{Placement, Reader, Writer, window_pages};
use crate::delta_state::state_len;
use crate::memory::Region;
use std::ops::Range;
use strata_ops::kv::{KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::{Cache, CacheSpec, Cells, Error, Limits, Program, Progress, Result, Ring, RingSpec, Segment, State};

/// Starts a saved state. Its number changes with the layout of what follows.
const STATE_TAG: &[u8; 8] = b"cpu-st01";

struct Sequence {
    pages: Vec<Region<u8>>,
    /// For each cache, the pages of its window, if it keeps one.
    windows: Vec<Vec<Region<u8>>>,
    /// The states, and then the rings.
    memory: Region<f32>,
    progress: Progress,
}

impl Sequence {
    /// What a saved state holds, after its progress.
    fn state_parts(&mut self) -> impl Iterator<Item = &mut [u8]> {
        std::iter::once(self.memory.bytes_mut()).chain(self.windows.iter_mut().flatten().map(Region::bytes_mut))
    }
}

pub struct Sequences {
    slots: Vec<Sequence>,
    page_bytes: usize,
    page_limit: usize,
    /// If all pages were allocated at the start, those that no sequence holds.
    spare: Option<Vec<Region<u8>>>,
    context: usize,
    caches: Vec<Placement>,
    states: Vec<Range<usize>>,
    rings: Vec<(RingSpec, Range<usize>)>,
}

/// One ring of one sequence.
pub struct Rows<'a> {
    spec: RingSpec,
    values: &'a mut [f32],
}

impl Rows<'_> {
    pub fn row(&self, position: usize) -> &[f32] {
        &self.values[position % self.spec.rows() * self.spec.width..][..self.spec.width]
    }

    pub fn row_mut(&mut self, position: usize) -> &mut [f32] {
        &mut self.values[position % self.spec.rows() * self.spec.width..][..self.spec.width]
    }

    /// Has `fill` write as many of a segment's last rows as the ring holds.
    pub fn remember(&mut self, segment: Segment, fill: impl Fn(usize, &mut [f32])) {
        for row in segment.rows.saturating_sub(self.spec.rows())..segment.rows {
            fill(row, self.row_mut(segment.position + row));
        }
    }
}

fn lengths(program: &Program) -> impl Iterator<Item = usize> {
    program.states.iter().map(state_len).chain(program.rings.iter().map(|ring| ring.rows() * ring.width))
}

/// How many pages of its own a cache has, and their size.
fn own_pages(cache: &CacheSpec, format: KvFormat) -> (usize, usize) {
    let count = if let Cells::Window(window) = cache.cells { window_pages(window) } else { 0 };
    (count, cache.page_bytes(format).iter().sum())
}

fn writer<'a>(
    placement: Placement,
    pages: &'a mut [Region<u8>],
    window: &'a mut [Region<u8>],
    Segment { position, rows, .. }: Segment,
) -> Writer<'a> {
    Writer::new(placement, if window.is_empty() { pages } else { window }, position..position + rows)
}

impl Sequences {
    /// All but the pages that grow.
    pub fn bytes(program: &Program, limits: &Limits) -> usize {
        let windows = program.caches.iter().map(|cache| own_pages(cache, limits.kv)).map(|(count, size)| count * size);
        limits.sequences * (lengths(program).sum::<usize>() * size_of::<f32>() + windows.sum::<usize>())
    }

    pub fn saved_bytes(program: &Program, limits: &Limits) -> usize {
        STATE_TAG.len() + Progress::BYTES + Self::bytes(program, limits) / limits.sequences
    }

    pub fn new(program: &Program, limits: &Limits, kv_whole: bool) -> Result<Self> {
        let mut len = 0;
        let mut place = |part: usize| {
            len += part;
            len - part..len
        };
        let mut states: Vec<_> = lengths(program).map(&mut place).collect();
        let rings = program.rings.iter().copied().zip(states.split_off(program.states.len())).collect();
        let window = |cache: &CacheSpec| {
            let (count, size) = own_pages(cache, limits.kv);
            (0..count).map(|_| Region::new(size)).collect()
        };
        let sequence = |_| {
            let windows = program.caches.iter().map(window).collect::<Result<_>>()?;
            Ok(Sequence { pages: Vec::new(), windows, memory: Region::new(len)?, progress: Progress::default() })
        };
        let slots = (0..limits.sequences).map(sequence).collect::<Result<_>>()?;
        let PageLayout { offsets, bytes: page_bytes, .. } = PageLayout::new(program, limits.kv);
        let placement = |(cache, offsets): (&CacheSpec, Option<_>)| {
            Placement::new(*cache, limits.kv, offsets.unwrap_or([0, cache.page_bytes(limits.kv)[0]]))
        };
        let caches = program.caches.iter().zip(offsets).map(placement).collect();
        let touched = |_| {
            let mut page = Region::new(page_bytes)?;
            page.fill(0);
            Ok(page)
        };
        let spare = kv_whole.then(|| (0..limits.kv_pages).map(touched).collect()).transpose()?;
        Ok(Self {
            slots,
            page_bytes,
            spare,
            page_limit: limits.kv_pages,
            context: limits.context,
            caches,
            states,
            rings,
        })
    }

    fn slot(&mut self, slot: usize) -> Result<&mut Sequence> {
        let slots = self.slots.len();
        self.slots.get_mut(slot).ok_or_else(|| Error::Refused(format!("there is no slot {slot} among {slots}")))
    }

    pub fn progress(&mut self, slot: usize) -> &mut Progress {
        &mut self.slots[slot].progress
    }

    pub fn state(&mut self, slot: usize, state: State) -> &mut [f32] {
        &mut self.slots[slot].memory[self.states[state.index()].clone()]
    }

    pub fn ring(&mut self, slot: usize, ring: Ring) -> Rows<'_> {
        let (spec, place) = self.rings[ring.index()].clone();
        Rows { spec, values: &mut self.slots[slot].memory[place] }
    }

    pub fn reader(&self, slot: usize, cache: Cache) -> Reader<'_> {
        let (pages, window) = (&self.slots[slot].pages, &self.slots[slot].windows[cache.index()]);
        Reader { placement: &self.caches[cache.index()], pages: if window.is_empty() { pages } else { window } }
    }

    /// The cells of a segment's positions.
    pub fn writer(&mut self, segment: Segment, cache: Cache) -> Writer<'_> {
        let Sequence { pages, windows, .. } = &mut self.slots[segment.slot];
        writer(self.caches[cache.index()], pages, &mut windows[cache.index()], segment)
    }

    /// Replaces a window with a copy that has room for a whole segment more, and gives the window.
    pub fn widen(&mut self, segment: Segment, cache: Cache) -> Result<Vec<Region<u8>>> {
        let window = &mut self.slots[segment.slot].windows[cache.index()];
        let count = window.len() + segment.rows.div_ceil(PAGE_CELLS);
        let mut wider = (0..count).map(|_| Region::new(window[0].len())).collect::<Result<Vec<_>>>()?;
        for page in (0..=segment.position / PAGE_CELLS).rev().take(window.len()) {
            wider[page % count].copy_from_slice(&window[page % window.len()]);
        }
        Ok(std::mem::replace(window, wider))
    }

    /// Undoes [`widen`](Self::widen).
    pub fn put_back(&mut self, slot: usize, cache: Cache, window: Vec<Region<u8>>) {
        self.slots[slot].windows[cache.index()] = window;
    }

    pub fn ring_and_writer(&mut self, segment: Segment, ring: Ring, cache: Cache) -> (Rows<'_>, Writer<'_>) {
        let Sequence { pages, windows, memory, .. } = &mut self.slots[segment.slot];
        let (spec, place) = self.rings[ring.index()].clone();
        let writer = writer(self.caches[cache.index()], pages, &mut windows[cache.index()], segment);
        (Rows { spec, values: &mut memory[place] }, writer)
    }

    /// Gives each of some distinct slots pages for that many cells. If the limit forbids it, none grows.
    pub fn grow(&mut self, wanted: impl Iterator<Item = (usize, usize)> + Clone) -> Result<()> {
        let held: usize = self.slots.iter().map(|sequence| sequence.pages.len()).sum();
        let lacking =
            |(slot, cells): (usize, usize)| cells.div_ceil(PAGE_CELLS).saturating_sub(self.slots[slot].pages.len());
        let needed = held + wanted.clone().map(lacking).sum::<usize>();
        if needed > self.page_limit {
            let limit = self.page_limit;
            return Err(Error::OutOfMemory(format!("the sequences need {needed} KV pages, and the limit is {limit}")));
        }
        for (slot, cells) in wanted {
            while self.slots[slot].pages.len() * PAGE_CELLS < cells {
                let spare = self.spare.as_mut().and_then(Vec::pop);
                self.slots[slot].pages.push(spare.map_or_else(|| Region::new(self.page_bytes), Ok)?);
            }
        }
        Ok(())
    }

    pub fn release(&mut self, slot: usize, cells: usize) -> Result<()> {
        let pages = &mut self.slot(slot)?.pages;
        let released = pages.split_off(pages.len().min(cells.div_ceil(PAGE_CELLS)));
        if let Some(spare) = &mut self.spare {
            spare.extend(released);
        }
        Ok(())
    }

    pub fn save_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        let sequence = self.slot(slot)?;
        let progress = sequence.progress.to_bytes();
        let parts: Vec<_> =
            [&STATE_TAG[..], &progress].into_iter().chain(sequence.state_parts().map(|part| &*part)).collect();
        let mut saved = strata_system::zeroed_bytes(parts.iter().map(|part| part.len()).sum());
        let mut rest = &mut saved[..];
        for part in parts {
            rest.split_off_mut(..part.len()).expect("the parts fill it").copy_from_slice(part);
        }
        Ok(saved)
    }

    pub fn load_state(&mut self, slot: usize, position: usize, saved: &[u8]) -> Result<()> {
        let position = (!self.states.is_empty()).then_some(position);
        let sequence = self.slot(slot)?;
        let parts = saved.strip_prefix(STATE_TAG).and_then(<[u8]>::split_first_chunk);
        let size: usize = sequence.state_parts().map(|part| part.len()).sum();
        let Some((progress, mut rest)) = parts.filter(|(_, rest)| rest.len() == size) else {
            let len = saved.len();
            return Err(Error::Refused(format!("a state of {len} bytes was not saved by this model on the CPU")));
        };
        sequence.progress = Progress::from_bytes(*progress, position)?;
        for part in sequence.state_parts() {
            part.copy_from_slice(rest.split_off(..part.len()).expect("the size was checked"));
        }
        Ok(())
    }

    /// The pages from `first` that fill `bytes`.
    fn page_range(&self, first: usize, bytes: usize) -> Result<Range<usize>> {
        let (size, most) = (self.page_bytes, self.context.div_ceil(PAGE_CELLS));
        let end = first.saturating_add(bytes / size);
        if !bytes.is_multiple_of(size) || end > most {
            return Err(Error::Refused(format!(
                "{bytes} bytes from page {first} are not whole pages of {size} bytes among a sequence's {most}"
            )));
        }
        Ok(first..end)
    }

    pub fn save_pages(&mut self, slot: usize, first: usize, out: &mut [u8]) -> Result<()> {
        let range = self.page_range(first, out.len())?;
        let pages = &self.slot(slot)?.pages;
        if range.end > pages.len() && !range.is_empty() {
            return Err(Error::Refused(format!("slot {slot} has {} pages, and so lacks {range:?}", pages.len())));
        }
        for (index, page) in range.map(|index| &pages[index]).enumerate() {
            out[index * page.len()..][..page.len()].copy_from_slice(page);
        }
        Ok(())
    }

    pub fn load_pages(&mut self, slot: usize, first: usize, saved: &[u8]) -> Result<()> {
        let range = self.page_range(first, saved.len())?;
        self.slot(slot)?;
        self.grow([(slot, range.end * PAGE_CELLS)].into_iter())?;
        for index in range {
            let page = &mut self.slots[slot].pages[index];
            page.copy_from_slice(&saved[(index - first) * self.page_bytes..][..self.page_bytes]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_cache_passes_its_pages_between_sequences() {
        let program = Program { caches: vec![CacheSpec::full(1, 64)], ..Program::default() };
        let kv = Default::default();
        let limits = Limits { sequences: 2, context: 256, kv, kv_pages: 3, chunk: 64, span: 64, decode_rows: 1 };
        let mut sequences = Sequences::new(&program, &limits, true).unwrap();
        let spare = |sequences: &Sequences| sequences.spare.as_ref().unwrap().len();
        assert_eq!(spare(&sequences), 3);
        sequences.grow([(0, 129)].into_iter()).unwrap();
        assert!(matches!(sequences.grow([(1, 1)].into_iter()), Err(Error::OutOfMemory(_))));
        sequences.release(0, 64).unwrap();
        assert_eq!(spare(&sequences), 2);
        sequences.grow([(1, 128)].into_iter()).unwrap();
        assert_eq!(spare(&sequences), 0);
    }
}
