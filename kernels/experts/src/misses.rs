//! The answer to a device that has routed one layer of a decode batch.

use crate::layout::Key;
use crate::tier::Search;
use crate::{Split, Store};
use strata_ops::experts::ExpertId;
use strata_ops::{Error, Result};

/// An expert that VRAM lacks, and what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Miss {
    /// Its place in the layer.
    pub index: usize,
    /// Where its bytes are in the [host memory](Store::host_memory). They are pinned, unless the CPU is to read them.
    pub host_offset: usize,
    /// Who computes it, and from where.
    pub action: Action,
}

/// What to do about a [`Miss`]. The actions of one answer share no slot, so they may run in any order or at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The CPU computes it.
    Cpu,
    /// The device copies it to a slot and enters it in its table.
    Admit {
        /// The slot in VRAM, which is of the expert's size.
        slot: usize,
        /// The expert that was there, which leaves the table.
        evicted: Option<ExpertId>,
        /// Whether the two exchange their bytes, so that the evicted one ends at the host offset.
        swap: bool,
    },
    /// The device reads it where it is.
    InPlace,
}

impl Store {
    /// Takes the report that a layer of a decode batch uses these experts, and says what to do about those that VRAM
    /// lacks, hottest first. It returns when those on disk have been read. The coldest go to the CPU, as many as
    /// `split` says, and nothing in `used` is evicted. After an error the device's table is still right.
    pub fn resolve_misses(&mut self, layer: usize, used: &[usize], split: &mut Split) -> Result<Vec<Miss>> {
        let used = self.layout.distinct(layer, used)?;
        if used.is_empty() {
            return Ok(Vec::new());
        }
        let mut missing: Vec<Key> = used.iter().copied().filter(|&key| !self.places.vram.holds(key)).collect();
        self.note_decode(&used, missing.len());
        if missing.is_empty() {
            return Ok(Vec::new());
        }
        self.end_stream();
        self.heat.sort(&mut missing);
        // One that is being promoted gains nothing from crossing PCIe again.
        missing.sort_by_key(|&key| self.is_arriving(key));
        let on_device = missing.len() - split.cpu_count(missing.len());
        let offsets = self.fetch(&missing, on_device)?;

        let mut locked: Vec<usize> = used.iter().filter_map(|&key| self.places.vram.slot_of(key)).collect();
        locked.iter().for_each(|&slot| self.places.vram.lock(slot));
        let mut misses = Vec::with_capacity(missing.len());
        for (rank, (&key, host_offset)) in missing.iter().zip(offsets).enumerate() {
            let action = if rank < on_device { self.admit(key) } else { Action::Cpu };
            let crossings = match action {
                Action::Cpu => 0,
                Action::InPlace => 1,
                Action::Admit { slot, swap, .. } => {
                    self.places.vram.lock(slot);
                    locked.push(slot);
                    1 + usize::from(swap)
                }
            };
            self.counters.pcie_bytes += (crossings * self.layout.bytes(key)) as u64;
            misses.push(Miss { index: self.layout.id(key).index, host_offset, action });
        }
        locked.iter().for_each(|&slot| self.places.vram.unlock(slot));
        self.counters.cpu_experts += (missing.len() - on_device) as u64;
        Ok(misses)
    }

    /// Brings experts to host memory, the first `on_device` to its pinned part, and gives their offsets.
    fn fetch(&mut self, experts: &[Key], on_device: usize) -> Result<Vec<usize>> {
        let (ring, mut turns) = (self.ring, 0..self.ring.slots);
        let mut ring_slot = || {
            turns.next().map(|turn| ring.offset(turn)).ok_or_else(|| {
                let (slots, misses) = (ring.slots, experts.len());
                Error::Refused(format!("a ring of {slots} slots is too small for {misses} missing experts"))
            })
        };
        let offsets: Option<Vec<usize>> = experts.iter().map(|&key| self.ram_offset(key)).collect();
        let mut offsets = offsets.map_or_else(|| self.read_absent(experts, &mut ring_slot), Ok)?;
        if self.pinned_slots < self.places.ram.len() {
            let is_unpinned = |key: Key| self.places.ram.holds(key) && self.pinned_slot(key).is_none();
            let mut unpinned = experts.iter().zip(&mut offsets[..on_device]).filter(|(key, _)| is_unpinned(**key));
            let started = unpinned.try_for_each(|(&key, offset)| {
                let from = std::mem::replace(offset, ring_slot()?);
                // SAFETY: earlier orders are done with the ring, and nothing is written before `finish` returns.
                unsafe { self.readers.copy(from, *offset, self.layout.bytes(key)) };
                Ok(())
            });
            self.readers.finish().and(started)?;
        }
        Ok(offsets)
    }

    /// Reads the experts that RAM lacks into RAM slots, or else the ring, and gives the offsets of all.
    fn read_absent(&mut self, experts: &[Key], mut ring_slot: impl FnMut() -> Result<usize>) -> Result<Vec<usize>> {
        let Self { layout, heat, places, readers, .. } = self;
        let kept: Vec<usize> = experts.iter().filter_map(|&key| places.ram.slot_of(key)).collect();
        kept.iter().for_each(|&slot| places.ram.lock(slot));
        let mut claimed = Vec::new();
        let start = |&key: &Key| {
            if let Some(slot) = places.ram.slot_of(key) {
                return Ok(layout.offset(slot));
            }
            let offset = if let Some(slot) = places.ram.victim(layout.pool_of(key), heat, Search::Quick) {
                places.ram.clear(slot);
                places.ram.lock(slot);
                claimed.push((slot, key));
                layout.offset(slot)
            } else {
                ring_slot()?
            };
            // SAFETY: earlier orders are done with the slot, and it is given out only after `finish` returns.
            unsafe { readers.read(layout.id(key), offset) };
            Ok(offset)
        };
        let offsets: Result<Vec<usize>> = experts.iter().map(start).collect();
        let offsets = readers.finish().and(offsets);
        kept.iter().for_each(|&slot| places.ram.unlock(slot));
        for (slot, key) in claimed {
            places.ram.unlock(slot);
            if offsets.is_ok() {
                places.fill_ram(slot, key);
            }
        }
        offsets
    }

    fn admit(&mut self, key: Key) -> Action {
        if self.is_arriving(key) {
            return Action::InPlace;
        }
        let Some(slot) = self.places.vram.victim(self.layout.pool_of(key), &self.heat, Search::Quick) else {
            return Action::InPlace;
        };
        let evicted = self.places.clear_vram(slot);
        let homeless = evicted.filter(|&evicted| !self.places.ram.holds(evicted));
        let exchange = homeless.zip(self.pinned_slot(key));
        if let Some((evicted, ram_slot)) = exchange {
            self.places.fill_ram(ram_slot, evicted);
        }
        self.places.fill_vram(slot, key);
        self.counters.replacements += u64::from(evicted.is_some());
        Action::Admit { slot, evicted: evicted.map(|key| self.layout.id(key)), swap: exchange.is_some() }
    }
}
