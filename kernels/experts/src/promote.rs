//! Copies in the background, which keep VRAM's contents hot while the CPU takes the misses.

use crate::Store;
use crate::layout::Key;
use crate::underway::Transfer;
use strata_ops::experts::ExpertId;

/// How many times hotter than its victim a newcomer must be, so that two near equals do not trade places for ever.
const MARGIN: f32 = 1.5;

/// The heat below which an expert counts as unused.
const UNUSED: f32 = 1e-6;

/// A copy to run in the background. Those of one call share no slot with each other or with any later answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promotion {
    /// From RAM to VRAM.
    Load {
        /// The newcomer, which enters the table with [`Store::promoted`].
        expert: ExpertId,
        /// Its copy in RAM, which may [not be pinned](Store::set_pinned).
        host_offset: usize,
        /// Its slot in VRAM.
        slot: usize,
        /// The expert that was there, which must leave the table before the copy or the next step starts.
        evicted: Option<ExpertId>,
    },
    /// From VRAM to pinned RAM, so that a later call can evict the expert without losing it. The table stays as it is.
    Save {
        /// The expert.
        expert: ExpertId,
        /// Its slot in VRAM.
        slot: usize,
        /// Where it goes.
        host_offset: usize,
    },
}

impl Store {
    /// Starts at most `max` copies that bring hot experts from RAM to empty slots, or in place of much colder ones. It
    /// starts none until the last are [`promoted`](Self::promoted).
    pub fn promotions(&mut self, max: usize) -> Vec<Promotion> {
        if max == 0 || !self.transfers.is_empty() {
            return Vec::new();
        }
        self.end_stream();
        let Self { layout, heat, places, .. } = &*self;
        // A product and no branch, since a branch on residence is a coin's toss for each of thousands of experts.
        let rank = |key| !(u32::from(!places.vram.holds(key)) * (heat.rank(key) + 1));
        let newcomers = least(places.ram.contents().map(|(slot, key)| (rank(key), slot)), max);
        let mut victims = vec![None; layout.pools];
        let (mut promotions, mut unsaved) = (Vec::new(), Vec::new());
        for ram_slot in newcomers {
            let key = self.places.ram.expert_in(ram_slot).expect("only saves clear RAM slots");
            let pool = self.layout.pool_of(key);
            let Some(slot) = victims[pool].get_or_insert_with(|| self.coldest_slots(pool, max)).next() else {
                continue;
            };
            let victim = self.places.vram.expert_in(slot);
            match victim {
                Some(victim) if self.heat.of(key) <= MARGIN * self.heat.of(victim) + UNUSED => {}
                Some(victim) if !self.places.ram.holds(victim) && self.keeps_all(pool) => unsaved.push((victim, slot)),
                _ => {
                    self.places.clear_vram(slot);
                    self.counters.replacements += u64::from(victim.is_some());
                    let (expert, host_offset) = self.begin(Transfer { key, vram_slot: slot, ram_slot });
                    let evicted = victim.map(|victim| self.layout.id(victim));
                    promotions.push(Promotion::Load { expert, host_offset, slot, evicted });
                }
            }
        }
        // These come last, lest they overwrite the copy of a victim that could have left at once.
        for (key, slot) in unsaved {
            let Some(ram_slot) = self.places.ram.spare(self.layout.pool_of(key)) else { continue };
            self.places.ram.clear(ram_slot);
            let (expert, host_offset) = self.begin(Transfer { key, vram_slot: slot, ram_slot });
            promotions.push(Promotion::Save { expert, slot, host_offset });
        }
        promotions
    }

    /// Says that all promotions have finished, between two steps. It gives the slots and experts to enter in the table.
    pub fn promoted(&mut self) -> Vec<(usize, ExpertId)> {
        let mut entries = Vec::new();
        for Transfer { key, vram_slot, ram_slot } in self.transfers.drain(..) {
            self.places.vram.unlock(vram_slot);
            self.places.ram.unlock(ram_slot);
            if self.places.vram.holds(key) {
                self.places.fill_ram(ram_slot, key);
            } else {
                self.places.fill_vram(vram_slot, key);
                entries.push((vram_slot, self.layout.id(key)));
            }
        }
        entries
    }

    /// Whether an expert that VRAM lacks is on its way there.
    pub(crate) fn is_arriving(&self, key: Key) -> bool {
        self.transfers.iter().any(|transfer| transfer.key == key)
    }

    /// Whether the two tiers hold a whole pool with a slot to spare, so that a victim need never go to disk.
    fn keeps_all(&self, pool: usize) -> bool {
        self.pinned_slots == self.places.ram.len()
            && self.places.vram.pool_len(pool) + self.places.ram.pool_len(pool) > self.layout.experts_in(pool)
    }

    /// The first VRAM slots of a pool to overwrite: empty ones, then the coldest.
    fn coldest_slots(&self, pool: usize, count: usize) -> std::vec::IntoIter<usize> {
        let vram = &self.places.vram;
        let rank = |slot| vram.expert_in(slot).map_or(0, |key| self.heat.rank(key) + 1);
        least(vram.pool_slots(pool).map(|slot| (rank(slot), slot)), count)
    }

    fn begin(&mut self, transfer: Transfer) -> (ExpertId, usize) {
        let Transfer { key, vram_slot, ram_slot } = transfer;
        self.places.vram.lock(vram_slot);
        self.places.ram.lock(ram_slot);
        self.counters.pcie_bytes += self.layout.bytes(key) as u64;
        self.transfers.push(transfer);
        (self.layout.id(key), self.layout.offset(ram_slot))
    }
}

/// The `count` slots of lowest rank, in order. None has the highest rank there is.
fn least(ranked: impl Iterator<Item = (u32, usize)>, count: usize) -> std::vec::IntoIter<usize> {
    let mut best = Vec::new();
    let mut bound = u32::MAX;
    for (rank, slot) in ranked {
        if rank < bound {
            best.push((rank, slot));
            if best.len() / 2 >= count {
                bound = best.select_nth_unstable(count - 1).1.0;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable();
    best.into_iter().take(count).map(|(_, slot)| slot).collect::<Vec<_>>().into_iter()
}
