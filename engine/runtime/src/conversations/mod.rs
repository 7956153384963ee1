//! Which conversation each sequence holds, and those that wait in RAM or on disk.
//!
//! A request takes up whichever of them spares it the most reading. What it displaces is parked in RAM, and what RAM
//! cannot keep goes to disk, the least recently used first.

mod disk;
mod history;
mod stops;
#[cfg(test)]
mod tests;

pub(crate) use self::disk::Disk;
pub(crate) use self::history::History;
use self::history::{Checkpoint, thin};
pub(crate) use self::stops::stops;
use crate::{Result, Token};
use std::sync::Arc;
use strata_ops::Backend;
use strata_ops::kv::PAGE_CELLS;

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

/// Where a request starts.
pub(crate) struct Start {
    pub(crate) slot: usize,
    /// The tokens that the slot holds already.
    pub(crate) position: usize,
    /// The longest start that the prompt shares with any conversation.
    shared: usize,
    last_checkpoint: usize,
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

    /// Takes an idle slot, of which there must be one, and gives it as much of `prompt` as is known. With no prompt the
    /// slot starts empty.
    pub(crate) fn begin(&mut self, backend: &mut dyn Backend, prompt: Option<&[Token]>) -> Result<Start> {
        let (found, shared) = prompt.map_or((None, 0), |prompt| self.search(prompt));
        let prompt = prompt.unwrap_or_default();
        let slot = match found {
            Some((Source::Slot(slot), _)) => slot,
            _ => {
                let spare = self.idle().min_by_key(|(_, slot)| (slot.history.outlives(prompt), slot.last_used));
                spare.expect("a request is admitted only when a slot is idle").0
            }
        };
        let restored = self.restore(backend, slot, prompt, found);
        self.slots[slot].history = History::default();
        let position = restored.inspect_err(|_| self.slots[slot] = Slot::default())?;
        let checkpoints = &mut self.slots[slot].checkpoints;
        checkpoints.retain(|checkpoint| checkpoint.position <= position && checkpoint.position % PAGE_CELLS == 0);
        let last_checkpoint = checkpoints.last().map_or(0, |checkpoint| checkpoint.position);
        self.slots[slot].busy = true;
        self.trim();
        Ok(Start { slot, position, shared, last_checkpoint })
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

    /// Parks what `slot` holds if it is worth it, fills the slot from the source, and returns how far that goes.
    fn restore(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        prompt: &[Token],
        found: Option<(Source, usize)>,
    ) -> Result<usize> {
        // The source is taken out first, so that making room for the displaced conversation cannot evict it.
        let source = found.map(|(source, _)| source);
        let parked = if let Some(Source::Parked(index)) = source { Some(self.parked.remove(index)) } else { None };
        let file = match (source, &mut self.disk) {
            (Some(Source::Disk(index)), Some(disk)) => Some(disk.touch(index)),
            _ => None,
        };
        if self.slots[slot].history.outlives(prompt) {
            self.park(backend, slot, parked.as_ref().map_or(0, Parked::bytes))?;
        }

        let mut position = found.map_or(0, |(_, position)| position);
        let in_place = matches!(source, Some(Source::Slot(_)));
        backend.release(slot, if in_place { position } else { 0 })?;
        if let Some(parked) = parked {
            backend.load_pages(slot, 0, &parked.pages[..position.div_ceil(PAGE_CELLS) * self.page_bytes])?;
            self.slots[slot].checkpoints = parked.checkpoints.clone();
            self.parked.extend(parked.history.outlives(prompt).then_some(parked));
        } else if let Some((disk, file)) = self.disk.as_mut().zip(file.as_ref()) {
            let checkpoints =
                disk.read(file, position, &mut |page, bytes| Ok(backend.load_pages(slot, page, bytes)?))?;
            if checkpoints.is_none() {
                position = 0;
                backend.release(slot, 0)?;
            }
            self.slots[slot].checkpoints = checkpoints.unwrap_or_default();
        }
        let Slot { history, checkpoints, .. } = &self.slots[slot];
        let live = in_place && position == history.tokens.len();
        if let Some(checkpoint) = checkpoints.iter().find(|checkpoint| !live && checkpoint.position == position) {
            match (backend.load_state(slot, position, &checkpoint.state), self.disk.as_mut().zip(file)) {
                // A build that lays out its states otherwise may have written the file. If it stayed, every request
                // that starts like it would fail.
                (Err(strata_ops::Error::Refused(cause)), Some((disk, file))) => {
                    disk.drop_damaged(&file.path, &cause);
                    backend.release(slot, 0)?;
                    self.slots[slot].checkpoints.clear();
                    position = 0;
                }
                (loaded, _) => loaded?,
            }
        }
        Ok(position)
    }

    fn parking_bytes(&self, history: &History) -> usize {
        history.pages() * self.page_bytes + self.state_bytes + size_of_val(&*history.tokens)
    }

    /// Copies a slot's conversation to RAM, where `held` bytes are in other hands, or else to disk.
    fn park(&mut self, backend: &mut dyn Backend, slot: usize, held: usize) -> Result<()> {
        let others = self.slots.iter().enumerate().filter(|(index, _)| *index != slot);
        let pinned = held + others.map(|(_, slot)| bytes_of(&slot.checkpoints)).sum::<usize>();
        let fits = |this: &Self| pinned + this.parking_bytes(&this.slots[slot].history) <= this.budget;
        if !fits(self) && self.disk.is_none() {
            return Ok(());
        }
        let (history, mut checkpoints) = (self.slots[slot].history.clone(), self.slots[slot].checkpoints.clone());
        checkpoints.retain(|checkpoint| checkpoint.position < history.tokens.len());
        let last = self.stateful.then(|| self.save_state(backend, slot, history.tokens.len())).transpose()?;
        if !fits(self) {
            checkpoints.extend(last);
            if let Some(disk) = &mut self.disk {
                disk.write(&history, &checkpoints, &mut |page, bytes| Ok(backend.save_pages(slot, page, bytes)?));
            }
            return Ok(());
        }
        while pinned + self.parking_bytes(&history) + bytes_of(&checkpoints) > self.budget {
            thin(&mut checkpoints);
        }
        // The slot's own checkpoints are the same ones, and are counted already.
        self.evict(held + self.parking_bytes(&history));
        let mut pages = strata_system::zeroed_bytes(history.pages() * self.page_bytes);
        backend.save_pages(slot, 0, &mut pages)?;
        checkpoints.extend(last);
        self.parked.push(Parked { history, checkpoints, pages });
        Ok(())
    }

    fn save_state(&mut self, backend: &mut dyn Backend, slot: usize, position: usize) -> Result<Checkpoint> {
        let state = backend.save_state(slot)?;
        self.state_bytes = state.len();
        Ok(Checkpoint { position, state: Arc::new(state) })
    }

    /// Sends parked conversations to disk, or drops them, until `bytes` more fit or none is left.
    fn evict(&mut self, bytes: usize) {
        while !self.parked.is_empty() && self.bytes().saturating_add(bytes) > self.budget {
            let Parked { history, checkpoints, pages } = self.parked.remove(0);
            if let Some(disk) = &mut self.disk {
                disk.write(&history, &checkpoints, &mut |page, bytes| {
                    bytes.copy_from_slice(&pages[page * bytes.len()..][..bytes.len()]);
                    Ok(())
                });
            }
        }
    }

    /// Gets back within the budget. Parked conversations go before checkpoints do.
    fn trim(&mut self) {
        self.evict(0);
        while self.bytes() > self.budget {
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
        let mut slots: Vec<_> = self.idle().filter(|(_, slot)| slot.history.outlives(&[])).collect();
        slots.sort_by_key(|(_, slot)| slot.last_used);
        let slots: Vec<_> = slots.into_iter().map(|(index, _)| index).collect();
        slots.into_iter().try_for_each(|slot| self.park(backend, slot, 0))
    }
}
