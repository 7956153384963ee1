//! Which conversation each sequence holds, and those that wait in RAM or on disk.
//!
//! A request takes up whichever of them spares it the most reading. What it displaces is parked in RAM, and what RAM
//! cannot keep goes to disk, the least recently used first. Files are written and read a record at a time, and the
//! scheduler decodes in between.

mod catalogue;
mod checkpoints;
mod disk;
mod file;
mod fork;
mod history;
mod restore;
#[cfg(test)]
mod tests;

pub(crate) use self::checkpoints::checkpoint_positions;
pub(crate) use self::disk::Disk;
use self::disk::Leaving;
pub(crate) use self::history::History;
use self::history::{Checkpoint, thin};
pub(crate) use self::restore::{Restore, Start};
use crate::{Result, Token};
use std::sync::Arc;
use strata_ops::Backend;

const MAX_CHECKPOINTS: usize = 8;

#[derive(Default)]
struct Slot {
    history: History,
    checkpoints: Vec<Checkpoint>,
    busy: bool,
    last_used: u64,
}

/// A conversation in RAM. With recurrent state, its last checkpoint is at its end.
struct Parked {
    history: History,
    checkpoints: Vec<Checkpoint>,
    pages: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Source {
    Slot(usize),
    Parked(usize),
    Disk(usize),
}

pub(crate) struct Conversations {
    slots: Vec<Slot>,
    /// The least recently used first.
    parked: Vec<Parked>,
    disk: Option<Disk>,
    budget: usize,
    page_bytes: usize,
    stateful: bool,
    /// The size of the last state that was saved.
    state_bytes: usize,
    clock: u64,
}

fn bytes_of(checkpoints: &[Checkpoint]) -> usize {
    checkpoints.iter().map(|checkpoint| checkpoint.state.len()).sum()
}

impl Parked {
    fn bytes(&self) -> usize {
        self.pages.len() + bytes_of(&self.checkpoints) + size_of_val(&*self.history.tokens)
    }
}

impl Conversations {
    pub(crate) fn new(slots: usize, budget: usize, page_bytes: usize, stateful: bool, disk: Option<Disk>) -> Self {
        let slots = std::iter::repeat_with(Slot::default).take(slots).collect();
        Self { slots, parked: Vec::new(), disk, budget, page_bytes, stateful, state_bytes: 0, clock: 0 }
    }

    /// The RAM that checkpoints and parked conversations take.
    pub(crate) fn bytes(&self) -> usize {
        self.staying_bytes() + self.disk.as_ref().map_or(0, Disk::held_bytes)
    }

    /// The same, without those that are on their way to disk.
    fn staying_bytes(&self) -> usize {
        self.slots.iter().map(|slot| bytes_of(&slot.checkpoints)).chain(self.parked.iter().map(Parked::bytes)).sum()
    }

    /// The pages that idle slots hold.
    pub(crate) fn idle_pages(&self) -> usize {
        self.idle().map(|(_, slot)| slot.history.pages()).sum()
    }

    /// Whether stopping for a checkpoint is of any use.
    pub(crate) fn takes_checkpoints(&self) -> bool {
        self.stateful && self.budget > 0 && self.state_bytes <= self.budget
    }

    fn idle(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(|(_, slot)| !slot.busy)
    }

    /// Whether some conversations wait for [`write_next`](Self::write_next).
    pub(crate) fn is_writing(&self) -> bool {
        self.disk.as_ref().is_some_and(Disk::is_writing)
    }

    /// Whether they hold RAM beyond the budget until then.
    pub(crate) fn is_overfull(&self) -> bool {
        self.is_writing() && self.bytes() > self.budget
    }

    /// Writes one record of a conversation that is on its way to disk, if there is one.
    pub(crate) fn write_next(&mut self, backend: &mut dyn Backend) {
        self.disk.iter_mut().for_each(|disk| disk.write_next(backend));
    }

    /// The best source with the position that it gives, and the longest shared start.
    fn search(&self, prompt: &[Token]) -> (Option<(Source, usize)>, usize) {
        let (mut best, mut shared) = (None, 0);
        let mut consider = |source, history: &History, states: &mut dyn Iterator<Item = usize>| {
            let position = history.resume(prompt, self.stateful.then_some(states));
            shared = history.shared(prompt).max(shared);
            if position > best.map_or(0, |(_, position)| position) {
                best = Some((source, position));
            }
        };
        let position = |checkpoint: &Checkpoint| checkpoint.position;
        let has_empty = self.idle().any(|(_, slot)| slot.history.tokens.is_empty());
        for (index, Slot { history, checkpoints, .. }) in self.idle() {
            // A shared start is not worth losing a conversation for, while a slot stands empty.
            let would_be_lost = self.disk.is_none() && self.parking_bytes(history) > self.budget;
            if !(has_empty && would_be_lost && history.outlives(prompt)) {
                let mut states = checkpoints.iter().map(position).chain([history.tokens.len()]);
                consider(Source::Slot(index), history, &mut states);
            }
        }
        for (index, parked) in self.parked.iter().enumerate() {
            consider(Source::Parked(index), &parked.history, &mut parked.checkpoints.iter().map(position));
        }
        for (index, file) in self.disk.iter().flat_map(Disk::files).enumerate() {
            consider(Source::Disk(index), &file.history, &mut file.positions());
        }
        (best, shared)
    }

    fn parking_bytes(&self, history: &History) -> usize {
        history.pages() * self.page_bytes + self.state_bytes + size_of_val(&*history.tokens)
    }

    /// Makes room in RAM for a slot's conversation, where `held` bytes are in other hands, and returns it without its
    /// pages. If RAM cannot keep it, it is sent to disk.
    fn displace(&mut self, backend: &mut dyn Backend, slot: usize, held: usize) -> Result<Option<Parked>> {
        let others = self.slots.iter().enumerate().filter(|(index, _)| *index != slot);
        let pinned = held + others.map(|(_, slot)| bytes_of(&slot.checkpoints)).sum::<usize>();
        let fits = |this: &Self| pinned + this.parking_bytes(&this.slots[slot].history) <= this.budget;
        if !fits(self) && self.disk.is_none() {
            return Ok(None);
        }
        let (history, mut checkpoints) = (self.slots[slot].history.clone(), self.slots[slot].checkpoints.clone());
        checkpoints.retain(|checkpoint| checkpoint.position < history.tokens.len());
        let last = self.stateful.then(|| self.save_state(backend, slot, history.tokens.len())).transpose()?;
        if !fits(self) {
            checkpoints.extend(last);
            if let Some(disk) = &mut self.disk {
                disk.send(Leaving::Slot(slot, history, checkpoints));
            }
            return Ok(None);
        }
        while pinned + self.parking_bytes(&history) + bytes_of(&checkpoints) > self.budget {
            thin(&mut checkpoints);
        }
        // The slot's own checkpoints are the same ones, and are counted already.
        self.evict(held + self.parking_bytes(&history));
        checkpoints.extend(last);
        Ok(Some(Parked { history, checkpoints, pages: Vec::new() }))
    }

    fn save_state(&mut self, backend: &mut dyn Backend, slot: usize, position: usize) -> Result<Checkpoint> {
        let state = backend.save_state(slot)?;
        self.state_bytes = state.len();
        Ok(Checkpoint { position, state: Arc::new(state) })
    }

    /// Sends parked conversations to disk, or drops them, until `bytes` more fit or none is left.
    fn evict(&mut self, bytes: usize) {
        let mut staying = self.staying_bytes();
        let must_go = |parked: &&Parked| {
            staying -= parked.bytes();
            (staying + parked.bytes()).saturating_add(bytes) > self.budget
        };
        let count = self.parked.iter().take_while(must_go).count();
        for oldest in self.parked.drain(..count) {
            if let Some(disk) = &mut self.disk {
                disk.send(Leaving::Ram(oldest));
            }
        }
    }

    /// Gets back within the budget. Parked conversations go before checkpoints do.
    fn trim(&mut self) {
        self.evict(0);
        while self.staying_bytes() > self.budget {
            let fullest = self.slots.iter_mut().max_by_key(|slot| (slot.checkpoints.len(), !slot.busy));
            thin(&mut fullest.expect("there is a slot").checkpoints);
        }
    }

    /// Saves the state of a busy slot, which has read up to `position`.
    pub(crate) fn checkpoint(&mut self, backend: &mut dyn Backend, slot: usize, position: usize) -> Result<()> {
        let checkpoint = self.save_state(backend, slot, position)?;
        let checkpoints = &mut self.slots[slot].checkpoints;
        checkpoints.push(checkpoint);
        if checkpoints.len() > MAX_CHECKPOINTS {
            thin(checkpoints);
        }
        self.trim();
        Ok(())
    }

    /// Makes a slot idle, with what it now holds, or empty.
    pub(crate) fn end(&mut self, backend: &mut dyn Backend, slot: usize, history: Option<History>) -> Result<()> {
        self.clock += 1;
        let checkpoints = std::mem::take(&mut self.slots[slot]).checkpoints;
        backend.release(slot, history.as_ref().map_or(0, |history| history.tokens.len()))?;
        if let Some(history) = history {
            self.slots[slot] = Slot { history, checkpoints, busy: false, last_used: self.clock };
        }
        Ok(())
    }

    /// Moves every conversation to disk, if there is a folder for them.
    pub(crate) fn close(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.disk.is_none() {
            return Ok(());
        }
        self.budget = 0;
        self.evict(0);
        self.write_all(backend);
        let mut slots: Vec<_> = self.idle().filter(|(_, slot)| slot.history.outlives(&[])).collect();
        slots.sort_by_key(|(_, slot)| slot.last_used);
        let slots: Vec<_> = slots.into_iter().map(|(index, _)| index).collect();
        slots.into_iter().try_for_each(|slot| self.displace(backend, slot, 0).map(|_| self.write_all(backend)))
    }

    fn write_all(&mut self, backend: &mut dyn Backend) {
        while self.is_writing() {
            self.write_next(backend);
        }
    }
}
