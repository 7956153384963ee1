//! Both tiers together. Slots are filled and cleared here, so that RAM knows which of its experts VRAM also holds.

use crate::heat::Heat;
use crate::layout::{Key, Layout};
use crate::tier::Tier;

pub(crate) struct Places {
    pub(crate) vram: Tier,
    pub(crate) ram: Tier,
}

impl Places {
    /// Gives VRAM the hottest experts and RAM the next; equals are spread evenly over the layers. RAM that is left
    /// over duplicates the coldest in VRAM, which leave it first.
    pub(crate) fn new(layout: &Layout, heat: &Heat, vram_slots: usize, ram_slots: usize) -> Self {
        let mut places = Self { vram: Tier::new(layout, vram_slots), ram: Tier::new(layout, ram_slots) };
        let mut ranked: Vec<Key> = layout.keys().collect();
        ranked.sort_by_key(|&key| layout.id(key).index);
        heat.sort(&mut ranked);
        for key in ranked {
            if let Some(slot) = places.vram.spare(layout.pool_of(key)) {
                places.fill_vram(slot, key);
            } else if let Some(slot) = places.ram.spare(layout.pool_of(key)) {
                places.fill_ram(slot, key);
            }
        }
        let resident: Vec<Key> = places.vram.contents().rev().map(|(_, key)| key).collect();
        for key in resident {
            let spare = places.ram.spare(layout.pool_of(key));
            if let Some(slot) = spare.filter(|&slot| places.ram.expert_in(slot).is_none()) {
                places.fill_ram(slot, key);
            }
        }
        places
    }

    pub(crate) fn fill_vram(&mut self, slot: usize, key: Key) {
        self.vram.fill(slot, key);
        self.ram.set_duplicate(key, true);
    }

    pub(crate) fn clear_vram(&mut self, slot: usize) -> Option<Key> {
        self.vram.clear(slot).inspect(|&key| self.ram.set_duplicate(key, false))
    }

    /// Puts an expert in a RAM slot, in place of what was there.
    pub(crate) fn fill_ram(&mut self, slot: usize, key: Key) {
        self.ram.clear(slot);
        self.ram.fill(slot, key);
        self.ram.set_duplicate(key, self.vram.holds(key));
    }
}
