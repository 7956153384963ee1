//! Experts for a backend that computes on the CPU.

use crate::Store;
use crate::layout::Key;
use crate::tier::Search;
use strata_ops::{BatchKind, Error, Result};

/// The fewest and the most slots that a prompt's reads take turns in; between these, an eighth of the pool.
const PROMPT_SLOTS: (usize, usize) = (4, 32);

/// An expert and its RAM slot, which is locked.
type Held = (Key, usize);

/// One call of [`Store::acquire`]. Dropping it waits for its reads and frees its slots, also after a failure.
struct Acquisition<'a> {
    store: &'a mut Store,
    /// In falling order.
    missing: Vec<Key>,
    reading: Vec<Held>,
    at_hand: Vec<Held>,
    wave: Vec<Held>,
}

impl Store {
    /// Shows `f` each of some experts of a layer once, as pairs of index and bytes. They come in waves: those in RAM
    /// first, while the others are read from disk.
    ///
    /// A decode batch teaches the cache. A prompt does not (see [`note_prompt`](Self::note_prompt)), and its reads take
    /// turns in a few of the coldest slots.
    pub fn acquire(
        &mut self,
        layer: usize,
        experts: &[usize],
        kind: BatchKind,
        f: impl FnMut(&[(usize, &[u8])]),
    ) -> Result<()> {
        let used = self.layout.distinct(layer, experts)?;
        let Some(&first) = used.first() else { return Ok(()) };
        self.end_stream();
        let (mut missing, mut at_hand) = (Vec::new(), Vec::with_capacity(used.len()));
        for &key in &used {
            if let Some(slot) = self.places.ram.slot_of(key) {
                self.places.ram.lock(slot);
                at_hand.push((key, slot));
            } else {
                missing.push(key);
            }
        }
        missing.reverse();
        let (depth, search) = if kind == BatchKind::Decode {
            self.note_decode(&used, missing.len());
            (used.len(), Search::Quick)
        } else {
            let slots = self.places.ram.pool_len(self.layout.pool_of(first));
            ((slots / 8).clamp(PROMPT_SLOTS.0, PROMPT_SLOTS.1), Search::Whole)
        };
        Acquisition { store: self, missing, reading: Vec::new(), at_hand, wave: Vec::new() }.run(depth, search, f)
    }
}

impl Acquisition<'_> {
    fn run(&mut self, depth: usize, search: Search, mut f: impl FnMut(&[(usize, &[u8])])) -> Result<()> {
        while !(self.missing.is_empty() && self.reading.is_empty() && self.at_hand.is_empty()) {
            self.start_reads(depth, search);
            // While reads wait for slots, a wave takes half of the depth, so that the other half is read meanwhile.
            let most = if self.missing.is_empty() { usize::MAX } else { depth.div_ceil(2) };
            self.wave.extend(self.at_hand.drain(..most.min(self.at_hand.len())));
            self.take_arrivals(most)?;
            let Store { layout, memory, places, .. } = &mut *self.store;
            if self.wave.is_empty() {
                let (slots, layers) = (places.ram.len(), layout.layers());
                return Err(Error::Refused(format!(
                    "{slots} slots in RAM are too few for the experts of {layers} layers: give one for each layer"
                )));
            }
            // SAFETY: the slots are filled and locked, so no reader has them.
            let bytes = |key, slot| unsafe { memory.bytes(layout.offset(slot), layout.bytes(key)) };
            f(&self.wave.iter().map(|&(key, slot)| (layout.id(key).index, bytes(key, slot))).collect::<Vec<_>>());
            self.wave.drain(..).for_each(|(_, slot)| places.ram.unlock(slot));
        }
        Ok(())
    }

    fn start_reads(&mut self, depth: usize, search: Search) {
        let Store { layout, heat, places, readers, counters, .. } = &mut *self.store;
        while self.reading.len() < depth
            && let Some(&key) = self.missing.last()
            && let Some(slot) = places.ram.victim(layout.pool_of(key), heat, search)
        {
            counters.replacements += u64::from(places.ram.clear(slot).is_some());
            places.ram.lock(slot);
            // SAFETY: the slot is empty and locked until it is reported.
            unsafe { readers.read(layout.id(key), layout.offset(slot)) };
            self.reading.push((key, slot));
            self.missing.pop();
        }
    }

    /// Adds finished reads to the wave, and waits for one if it is empty.
    fn take_arrivals(&mut self, most: usize) -> Result<()> {
        let Store { layout, places, readers, .. } = &mut *self.store;
        for _ in 0..most.min(self.reading.len()) {
            let Some((offset, result)) = (if self.wave.is_empty() { readers.wait() } else { readers.poll() }) else {
                break;
            };
            result?;
            let at = self.reading.iter().position(|&(_, slot)| layout.offset(slot) == offset);
            let (key, slot) = self.reading.swap_remove(at.expect("only this call's reads are under way"));
            places.fill_ram(slot, key);
            self.wave.push((key, slot));
        }
        Ok(())
    }
}

impl Drop for Acquisition<'_> {
    fn drop(&mut self) {
        if !self.reading.is_empty() {
            // The call has failed already, and these slots stay empty.
            self.store.readers.finish().ok();
        }
        for &(_, slot) in self.reading.iter().chain(&self.at_hand).chain(&self.wave) {
            self.store.places.ram.unlock(slot);
        }
    }
}
