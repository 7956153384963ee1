//! The slots of one tier, and the choice of a victim among them.

use crate::heat::Heat;
use crate::layout::{Key, Layout};
use std::collections::BTreeSet;

/// The slots that a quick search looks at.
const SAMPLE: usize = 128;

/// How hard to look for the coldest slot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Search {
    /// Among [`SAMPLE`] slots spread over the pool, and others the next time. Heats change order as they age, so no
    /// heap can keep them; the coldest of so many is nearly as good as the coldest of all.
    Quick,
    Whole,
}

/// The slots of one size.
#[derive(Clone, Default)]
struct Pool {
    /// In rising order.
    slots: Vec<u32>,
    empty: BTreeSet<usize>,
    /// Slots whose expert is also in a faster tier.
    duplicates: BTreeSet<usize>,
    searches: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    expert: Option<Key>,
    /// A locked slot is never chosen. Locks nest.
    locks: u8,
}

pub(crate) struct Tier {
    layout: Layout,
    slots: Vec<Slot>,
    slot_of: Vec<Option<u32>>,
    pools: Vec<Pool>,
}

impl Tier {
    pub(crate) fn new(layout: &Layout, slots: usize) -> Self {
        let (slot_of, pools) = (vec![None; layout.total()], vec![Pool::default(); layout.pools]);
        let mut tier = Self { layout: layout.clone(), slots: Vec::new(), slot_of, pools };
        tier.resize(slots);
        tier
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn pool_len(&self, pool: usize) -> usize {
        self.pools[pool].slots.len()
    }

    pub(crate) fn pool_slots(&self, pool: usize) -> impl Iterator<Item = usize> {
        self.pools[pool].slots.iter().map(|&slot| slot as usize)
    }

    fn pool_mut(&mut self, slot: usize) -> &mut Pool {
        &mut self.pools[self.layout.pool_of_slot(slot)]
    }

    /// Adds empty slots at the end, or removes empty ones from there.
    pub(crate) fn resize(&mut self, slots: usize) {
        for slot in slots..self.len() {
            let pool = self.pool_mut(slot);
            assert!(pool.empty.remove(&slot), "slot {slot} is in use");
            pool.slots.pop();
        }
        for slot in self.len()..slots {
            let pool = self.pool_mut(slot);
            pool.empty.insert(slot);
            pool.slots.push(slot as u32);
        }
        self.slots.resize(slots, Slot::default());
    }

    pub(crate) fn slot_of(&self, key: Key) -> Option<usize> {
        self.slot_of[key.index()].map(|slot| slot as usize)
    }

    pub(crate) fn holds(&self, key: Key) -> bool {
        self.slot_of(key).is_some()
    }

    pub(crate) fn expert_in(&self, slot: usize) -> Option<Key> {
        self.slots[slot].expert
    }

    /// The slots that hold an expert, in rising order.
    pub(crate) fn contents(&self) -> impl DoubleEndedIterator<Item = (usize, Key)> {
        (0..self.len()).filter_map(|slot| Some((slot, self.expert_in(slot)?)))
    }

    pub(crate) fn fill(&mut self, slot: usize, key: Key) {
        assert!(!self.holds(key) && self.pools[self.layout.pool_of(key)].empty.remove(&slot), "slot {slot} is unfit");
        self.slots[slot].expert = Some(key);
        self.slot_of[key.index()] = Some(slot as u32);
    }

    pub(crate) fn clear(&mut self, slot: usize) -> Option<Key> {
        let key = self.slots[slot].expert.take()?;
        self.slot_of[key.index()] = None;
        let pool = self.pool_mut(slot);
        pool.duplicates.remove(&slot);
        pool.empty.insert(slot);
        Some(key)
    }

    pub(crate) fn set_duplicate(&mut self, key: Key, duplicate: bool) {
        let Some(slot) = self.slot_of(key) else { return };
        let duplicates = &mut self.pool_mut(slot).duplicates;
        if duplicate {
            duplicates.insert(slot);
        } else {
            duplicates.remove(&slot);
        }
    }

    pub(crate) fn lock(&mut self, slot: usize) {
        self.slots[slot].locks += 1;
    }

    pub(crate) fn unlock(&mut self, slot: usize) {
        self.slots[slot].locks -= 1;
    }

    fn is_locked(&self, slot: usize) -> bool {
        self.slots[slot].locks > 0
    }

    /// A slot that can be overwritten with no loss: an empty one, or else a duplicate.
    pub(crate) fn spare(&self, pool: usize) -> Option<usize> {
        self.spare_before(pool, self.len())
    }

    /// The same, among the slots before `end`.
    pub(crate) fn spare_before(&self, pool: usize, end: usize) -> Option<usize> {
        let pool = &self.pools[pool];
        pool.empty.range(..end).chain(pool.duplicates.range(..end).rev()).copied().find(|&slot| !self.is_locked(slot))
    }

    /// The slot to overwrite next, unless all of the pool are locked.
    pub(crate) fn victim(&mut self, pool: usize, heat: &Heat, search: Search) -> Option<usize> {
        if let Some(slot) = self.spare(pool) {
            return Some(slot);
        }
        self.pools[pool].searches += 1;
        let Pool { slots, searches, .. } = &self.pools[pool];
        let coldest = |stride: usize| {
            let sample = slots.iter().skip(searches % stride).step_by(stride);
            let heats = sample.filter_map(|&slot| match self.slots[slot as usize] {
                Slot { expert: Some(key), locks: 0 } => Some(u64::from(heat.rank(key)) << 32 | u64::from(slot)),
                _ => None,
            });
            heats.min().map(|packed| packed as u32 as usize)
        };
        let stride = slots.len().div_ceil(SAMPLE);
        if search == Search::Quick && stride > 1 { coldest(stride).or_else(|| coldest(1)) } else { coldest(1) }
    }
}
