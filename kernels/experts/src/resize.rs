//! Giving up VRAM slots, and taking them back.

use crate::Store;
use crate::layout::Key;
use crate::tier::Search;
use strata_ops::experts::ExpertId;
use strata_ops::{Error, Result};

/// A step in shrinking the VRAM tier. All evictions come first, and must finish before any move starts; within each
/// kind the order is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// An expert leaves the table.
    Evict {
        /// The expert.
        expert: ExpertId,
        /// Its slot.
        slot: usize,
        /// The host offset to copy it to first, if RAM lacks it and has room.
        write_back: Option<usize>,
    },
    /// An expert is copied from a slot that goes to one that stays, and its entry in the table follows.
    Move {
        /// The expert.
        expert: ExpertId,
        /// The slot that goes.
        from: usize,
        /// The slot that stays.
        to: usize,
    },
}

impl Store {
    /// Makes the VRAM tier its first `slots` slots, and keeps the hottest experts in them. Slots that are added start
    /// empty, and later misses and promotions fill them first. No promotion may be under way.
    pub fn resize_vram(&mut self, slots: usize) -> Result<Vec<Change>> {
        if !self.transfers.is_empty() {
            return Err(Error::Refused("the VRAM tier cannot be resized while promotions are under way".into()));
        }
        self.end_stream();
        let Self { layout, heat, places, counters, .. } = self;
        let slots = slots.min(layout.total());
        let mut displaced: Vec<(Key, usize)> =
            (slots..places.vram.len()).filter_map(|slot| Some((places.clear_vram(slot)?, slot))).collect();
        places.vram.resize(slots);
        let hottest_first = |a: &(Key, usize), b: &(Key, usize)| heat.of(b.0).total_cmp(&heat.of(a.0));
        displaced.sort_by(hottest_first);

        let (mut evicted, mut moves) = (Vec::new(), Vec::new());
        for (key, from) in displaced {
            let victim = places.vram.victim(layout.pool_of(key), heat, Search::Quick);
            // The hottest moved first, so none that has moved is colder than this one.
            match victim.filter(|&to| places.vram.expert_in(to).is_none_or(|other| heat.of(other) < heat.of(key))) {
                Some(to) => {
                    evicted.extend(places.clear_vram(to).map(|other| (other, to)));
                    places.fill_vram(to, key);
                    moves.push(Change::Move { expert: layout.id(key), from, to });
                }
                None => evicted.push((key, from)),
            }
        }

        evicted.sort_by(hottest_first);
        let mut changes = Vec::with_capacity(evicted.len() + moves.len());
        for (key, slot) in evicted {
            let room =
                places.ram.spare_before(layout.pool_of(key), self.pinned_slots).filter(|_| !places.ram.holds(key));
            if let Some(ram_slot) = room {
                places.fill_ram(ram_slot, key);
                counters.pcie_bytes += layout.bytes(key) as u64;
            }
            let write_back = room.map(|ram_slot| layout.offset(ram_slot));
            changes.push(Change::Evict { expert: layout.id(key), slot, write_back });
        }
        changes.extend(moves);
        Ok(changes)
    }
}
