//! A device that obeys the store's orders, and checks every byte that it would compute with.

use crate::model::Model;
use std::collections::{HashMap, HashSet};
use strata_experts::{Action, Change, Miss, Promotion, Split, Store, StoreOptions};
use strata_ops::Result;
use strata_ops::experts::ExpertId;

pub struct Device<'a> {
    model: &'a Model,
    pub store: Store,
    pub table: HashMap<ExpertId, usize>,
    vram: Vec<u8>,
    /// The part of host memory that is not pinned.
    unpinned: std::ops::Range<usize>,
    promotions: Vec<Promotion>,
    pcie_bytes: usize,
}

impl<'a> Device<'a> {
    /// `pinned` is the share of the RAM slots' pieces that it can reach.
    pub fn new(model: &'a Model, options: &StoreOptions, pinned: f64) -> Self {
        let mut store = Store::open(&model.table, options).unwrap();
        let (pieces, ring) = (store.slot_pieces(), store.ring_memory().start);
        let unpinned = pieces.get((pinned * pieces.len() as f64) as usize).map_or(ring, |piece| piece.start)..ring;
        store.set_pinned(unpinned.start);
        let vram = vec![0; model.table.bytes_of(options.vram_slots)];
        let mut device =
            Self { model, store, table: HashMap::new(), vram, unpinned, promotions: Vec::new(), pcie_bytes: 0 };
        for (slot, id) in device.store.vram_contents().collect::<Vec<_>>() {
            let range = device.slot(slot, id);
            device.store.read_expert(id, &mut device.vram[range]).unwrap();
            device.table.insert(id, slot);
        }
        device
    }

    fn slot(&self, slot: usize, id: ExpertId) -> std::ops::Range<usize> {
        let range = self.model.table.bytes_of(slot)..self.model.table.bytes_of(slot + 1);
        assert_eq!(range.len(), self.model.bytes(id), "slot {slot} is not of the size of {id:?}");
        range
    }

    fn host(&mut self, offset: usize, id: ExpertId) -> &mut [u8] {
        let ((start, len), bytes) = (self.store.host_memory(), self.model.bytes(id));
        assert!(offset + bytes <= len);
        // SAFETY: the bytes are in bounds, and the store gave them out, so its threads leave them alone.
        unsafe { std::slice::from_raw_parts_mut(start.add(offset), bytes) }
    }

    /// Host memory as a kernel sees it.
    fn over_pcie(&mut self, offset: usize, id: ExpertId) -> &mut [u8] {
        assert!(!self.unpinned.contains(&offset), "a kernel was sent to unpinned memory");
        self.pcie_bytes += self.model.bytes(id);
        self.host(offset, id)
    }

    fn copy_out(&mut self, id: ExpertId, slot: usize, offset: usize) {
        let bytes = self.vram[self.slot(slot, id)].to_vec();
        self.over_pcie(offset, id).copy_from_slice(&bytes);
    }

    fn fill(&mut self, id: ExpertId, slot: usize, bytes: &[u8]) {
        let range = self.slot(slot, id);
        self.vram[range].copy_from_slice(bytes);
    }

    fn evict(&mut self, id: Option<ExpertId>, slot: usize) {
        if let Some(id) = id {
            assert_eq!(self.table.remove(&id), Some(slot));
        }
    }

    pub fn decode(&mut self, layer: usize, used: &[usize], split: &mut Split) -> Result<Vec<Miss>> {
        let (model, id) = (self.model, |index| ExpertId { layer, index });
        let mut missing: HashSet<usize> = used.iter().copied().filter(|&i| !self.table.contains_key(&id(i))).collect();
        let misses = self.store.resolve_misses(layer, used, split)?;
        for miss in &misses {
            assert!(missing.remove(&miss.index), "{miss:?} is no miss");
            let Action::Admit { slot, evicted, swap } = miss.action else { continue };
            let bytes = self.over_pcie(miss.host_offset, id(miss.index)).to_vec();
            if swap {
                self.copy_out(evicted.unwrap(), slot, miss.host_offset);
            }
            self.evict(evicted, slot);
            self.fill(id(miss.index), slot, &bytes);
            self.table.insert(id(miss.index), slot);
        }
        // Computing after all the copies shows any order that spoils another.
        for id in used.iter().copied().collect::<HashSet<_>>().into_iter().map(id) {
            match misses.iter().find(|miss| miss.index == id.index).map(|miss| (miss.action, miss.host_offset)) {
                Some((Action::Cpu, offset)) => model.check(id, self.host(offset, id)),
                Some((Action::InPlace, offset)) => model.check(id, self.over_pcie(offset, id)),
                _ => model.check(id, &self.vram[self.slot(self.table[&id], id)]),
            }
        }
        Ok(misses)
    }

    /// Starts promotions. Until they finish, what they write holds rubbish.
    pub fn promote(&mut self, max: usize) {
        let promotions = self.store.promotions(max);
        assert!(promotions.len() <= max);
        for &promotion in &promotions {
            match promotion {
                Promotion::Load { expert, slot, evicted, .. } => {
                    self.evict(evicted, slot);
                    self.fill(expert, slot, &vec![0xee; self.model.bytes(expert)]);
                }
                Promotion::Save { expert, host_offset, .. } => self.host(host_offset, expert).fill(0xee),
            }
        }
        self.promotions.extend(promotions);
    }

    pub fn finish_promotions(&mut self) {
        for promotion in std::mem::take(&mut self.promotions) {
            match promotion {
                Promotion::Load { expert, host_offset, slot, .. } => {
                    let bytes = self.host(host_offset, expert).to_vec();
                    self.pcie_bytes += bytes.len();
                    self.fill(expert, slot, &bytes);
                }
                Promotion::Save { expert, slot, host_offset } => self.copy_out(expert, slot, host_offset),
            }
        }
        self.table.extend(self.store.promoted().into_iter().map(|(slot, id)| (id, slot)));
    }

    pub fn resize(&mut self, slots: usize) {
        self.finish_promotions();
        for change in self.store.resize_vram(slots).unwrap() {
            match change {
                Change::Evict { expert, slot, write_back } => {
                    self.evict(Some(expert), slot);
                    if let Some(offset) = write_back {
                        self.copy_out(expert, slot, offset);
                    }
                }
                Change::Move { expert, from, to } => {
                    assert_eq!(self.table.insert(expert, to), Some(from));
                    let bytes = self.vram[self.slot(from, expert)].to_vec();
                    self.fill(expert, to, &bytes);
                }
            }
        }
        self.vram.resize(self.model.table.bytes_of(slots), 0xdd);
    }

    /// Streams all that VRAM lacks.
    pub fn prompt(&mut self, wave: usize) -> Result<()> {
        let model = self.model;
        let absent: Vec<ExpertId> = model.ids().filter(|&id| self.store.vram_slot(id).is_none()).collect();
        for layer in absent.chunk_by(|a, b| a.layer == b.layer) {
            self.store.stream(layer)?;
        }
        let mut seen = Vec::new();
        while seen.len() < absent.len() {
            let staged = self.store.next_wave(wave)?;
            assert!((1..=wave).contains(&staged.len()));
            for staged in staged {
                model.check(staged.expert, self.over_pcie(staged.host_offset, staged.expert));
                seen.push(staged.expert);
                self.store.release(1);
            }
        }
        assert_eq!(seen, absent);
        Ok(())
    }

    /// Checks that all which the store believes is true.
    pub fn audit(&mut self) {
        let model = self.model;
        assert_eq!(self.store.vram_contents().map(|(slot, id)| (id, slot)).collect::<HashMap<_, _>>(), self.table);
        for id in model.ids() {
            if let Some(slot) = self.store.vram_slot(id) {
                model.check(id, &self.vram[self.slot(slot, id)]);
            }
            if let Some(offset) = self.store.host_offset(id) {
                assert!(!self.unpinned.contains(&offset));
                model.check(id, self.host(offset, id));
            }
        }
        if self.promotions.is_empty() {
            assert_eq!(self.store.counters().pcie_bytes, self.pcie_bytes as u64);
        }
    }
}
