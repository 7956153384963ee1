//! What each sequence remembers: its pages, recurrent states and rings.

use crate::memory::Region;
use crate::ops::delta;
use std::ops::Range;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{Cache, Error, Limits, Program, Progress, Result, Ring, RingSpec, State};

/// Starts a saved state. Its number changes with the layout of what follows.
const STATE_TAG: &[u8; 8] = b"cpu-st01";

struct Sequence {
    pages: Vec<Region<u8>>,
    /// The states, and then the rings.
    memory: Region<f32>,
    progress: Progress,
}

pub struct Sequences {
    slots: Vec<Sequence>,
    layout: PageLayout,
    page_limit: usize,
    /// If all pages were allocated at the start, those that no sequence holds.
    spare: Option<Vec<Region<u8>>>,
    context: usize,
    states: Vec<Range<usize>>,
    rings: Vec<(RingSpec, Range<usize>)>,
}

fn lengths(program: &Program) -> impl Iterator<Item = usize> {
    program.states.iter().map(delta::state_len).chain(program.rings.iter().map(|ring| ring.rows() * ring.width))
}

impl Sequences {
    /// All but the pages.
    pub fn bytes(program: &Program, limits: &Limits) -> usize {
        limits.sequences * lengths(program).sum::<usize>() * size_of::<f32>()
    }

    pub fn new(program: &Program, limits: &Limits, kv_whole: bool) -> Result<Self> {
        let mut len = 0;
        let mut place = |part: usize| {
            len += part;
            len - part..len
        };
        let mut states: Vec<_> = lengths(program).map(&mut place).collect();
        let rings = program.rings.iter().copied().zip(states.split_off(program.states.len())).collect();
        let sequence = |_| Ok(Sequence { pages: Vec::new(), memory: Region::new(len)?, progress: Progress::default() });
        let slots = (0..limits.sequences).map(sequence).collect::<Result<_>>()?;
        let layout = PageLayout::new(program, limits.kv);
        let touched = |_| {
            let mut page = Region::new(layout.bytes)?;
            page.fill(0);
            Ok(page)
        };
        let spare = kv_whole.then(|| (0..limits.kv_pages).map(touched).collect()).transpose()?;
        Ok(Self { slots, layout, spare, page_limit: limits.kv_pages, context: limits.context, states, rings })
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

    /// A ring's row for a position.
    pub fn ring_row(&mut self, slot: usize, ring: Ring, position: usize) -> &mut [f32] {
        let (spec, place) = &self.rings[ring.index()];
        &mut self.slots[slot].memory[place.start + position % spec.rows() * spec.width..][..spec.width]
    }

    /// A sequence's pages, and where a cache's keys and values start in each.
    pub fn cache(&mut self, slot: usize, cache: Cache) -> (&mut [Region<u8>], [usize; 2]) {
        (&mut self.slots[slot].pages, self.layout.offsets[cache.index()].expect("the cache is in pages"))
    }

    /// Gives each of some distinct slots pages for that many cells. If the limit forbids it, none grows.
    pub fn grow(&mut self, wanted: impl Iterator<Item = (usize, usize)> + Clone) -> Result<()> {
        if self.layout.bytes == 0 {
            return Ok(());
        }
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
                self.slots[slot].pages.push(spare.map_or_else(|| Region::new(self.layout.bytes), Ok)?);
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
        Ok([STATE_TAG, &sequence.progress.to_bytes(), sequence.memory.bytes()].concat())
    }

    pub fn load_state(&mut self, slot: usize, saved: &[u8]) -> Result<()> {
        let sequence = self.slot(slot)?;
        let parts = saved.strip_prefix(STATE_TAG).and_then(<[u8]>::split_first_chunk);
        let Some((progress, memory)) = parts.filter(|(_, memory)| memory.len() == sequence.memory.bytes().len()) else {
            let len = saved.len();
            return Err(Error::Refused(format!("a state of {len} bytes was not saved by this model on the CPU")));
        };
        sequence.progress = Progress::from_bytes(*progress);
        sequence.memory.bytes_mut().copy_from_slice(memory);
        Ok(())
    }

    /// The pages from `first` that fill `bytes`.
    fn page_range(&self, first: usize, bytes: usize) -> Result<Range<usize>> {
        let (size, most) = (self.layout.bytes, self.context.div_ceil(PAGE_CELLS));
        let end = first.saturating_add(bytes / size.max(1));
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
            page.copy_from_slice(&saved[(index - first) * self.layout.bytes..][..self.layout.bytes]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_ops::CacheSpec;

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
