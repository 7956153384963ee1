//! Restoring a slot for a request: parking what the slot held, and filling it with what is known of the prompt.

use super::file::{Found, Reader};
use super::history::History;
use super::{Conversations, Disk, Parked, Source};
use crate::{Result, Token};
use std::io;
use std::path::PathBuf;
use strata_ops::Backend;
use strata_ops::kv::PAGE_CELLS;

/// Where a request starts.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub(crate) slot: usize,
    /// The tokens that the slot holds already.
    pub(crate) position: usize,
    /// How many of those were the last prompt of their conversation.
    pub(crate) prompt: usize,
    /// The longest start that the prompt shares with any conversation.
    pub(super) shared: usize,
    pub(super) last_checkpoint: usize,
}

/// A request that has a slot, which is not ready yet. There is one at a time, and no checkpoint is saved meanwhile.
pub(crate) struct Restore {
    prompt: Vec<Token>,
    start: Start,
    origin: Origin,
    stage: Stage,
}

/// What fills the slot. It is in hand from the first, so that making room cannot evict it.
enum Origin {
    Nothing,
    /// What the slot holds already.
    InPlace,
    Ram(Parked),
    File(PathBuf, Reader),
}

enum Stage {
    Displace,
    /// The displaced conversation, if it stays in RAM, gets its pages once others have left.
    Vacate(Option<Parked>),
    Fill,
}

impl Restore {
    pub(crate) fn slot(&self) -> usize {
        self.start.slot
    }
}

impl Conversations {
    /// Takes an idle slot, of which there must be one, for as much of `prompt` as is known. With no prompt the slot
    /// starts empty. The slot is busy from now until [`end`](Self::end), even if it cannot be filled.
    pub(crate) fn begin(&mut self, prompt: Option<Vec<Token>>) -> Restore {
        let (found, shared) = prompt.as_deref().map_or((None, 0), |prompt| self.search(prompt));
        let (prompt, position) = (prompt.unwrap_or_default(), found.map_or(0, |(_, position)| position));
        let spare = self.idle().min_by_key(|(_, slot)| (slot.history.outlives(&prompt), slot.last_used));
        let spare = spare.expect("a request is admitted only when a slot is idle").0;
        let last_prompt = found.map_or(0, |(source, _)| self.history(source).prompt);
        let (slot, origin) = match found.map(|(source, _)| source) {
            None => (spare, Origin::Nothing),
            Some(Source::Slot(slot)) => (slot, Origin::InPlace),
            Some(Source::Parked(index)) => (spare, Origin::Ram(self.parked.remove(index))),
            Some(Source::Disk(index)) => {
                let opened = self.disk.as_mut().and_then(|disk| disk.read(index, position));
                (spare, opened.map_or(Origin::Nothing, |(path, reader)| Origin::File(path, reader)))
            }
        };
        self.slots[slot].busy = true;
        let position = if matches!(origin, Origin::Nothing) { 0 } else { position };
        let start = Start { slot, position, prompt: last_prompt, shared, last_checkpoint: 0 };
        Restore { prompt, start, origin, stage: Stage::Displace }
    }

    fn history(&self, source: Source) -> &History {
        match source {
            Source::Slot(slot) => &self.slots[slot].history,
            Source::Parked(index) => &self.parked[index].history,
            Source::Disk(index) => {
                &self.disk.iter().flat_map(Disk::files).nth(index).expect("a file was found").history
            }
        }
    }

    /// Takes back the conversation of a restore that has failed. Parking it on disk needs no device.
    pub(crate) fn abandon(&mut self, restore: Restore) {
        if let Origin::Ram(parked) = restore.origin {
            self.parked.push(parked);
        }
    }

    /// Goes on until the slot is ready, it has read one record of a file, or it must wait for
    /// [`write_next`](Self::write_next).
    pub(crate) fn proceed(&mut self, backend: &mut dyn Backend, restore: &mut Restore) -> Result<Option<Start>> {
        let Start { slot, position, .. } = restore.start;
        while !self.is_writing() {
            match std::mem::replace(&mut restore.stage, Stage::Fill) {
                Stage::Displace => {
                    let held = if let Origin::Ram(parked) = &restore.origin { parked.bytes() } else { 0 };
                    let displaced = self.slots[slot].history.outlives(&restore.prompt);
                    restore.stage = Stage::Vacate(if displaced { self.displace(backend, slot, held)? } else { None });
                }
                Stage::Vacate(displaced) => {
                    if let Some(mut parked) = displaced {
                        parked.pages = strata_system::zeroed_bytes(parked.history.pages() * self.page_bytes);
                        backend.save_pages(slot, 0, &mut parked.pages)?;
                        self.parked.push(parked);
                    }
                    backend.release(slot, if matches!(restore.origin, Origin::InPlace) { position } else { 0 })?;
                }
                Stage::Fill => return Ok(self.fill(backend, restore)?.then(|| self.trim_to(restore.start))),
            }
        }
        Ok(None)
    }

    /// Makes the slot ready, however long the disk takes.
    pub(crate) fn complete(&mut self, backend: &mut dyn Backend, mut restore: Restore) -> Result<Start> {
        loop {
            self.write_next(backend);
            if let Some(start) = self.proceed(backend, &mut restore)? {
                return Ok(start);
            }
        }
    }

    /// Loads the pages and the state, or the next record of their file, and says whether that was all.
    fn fill(&mut self, backend: &mut dyn Backend, restore: &mut Restore) -> Result<bool> {
        let Start { slot, position, .. } = restore.start;
        match std::mem::replace(&mut restore.origin, Origin::Nothing) {
            Origin::Nothing => {}
            Origin::InPlace if position == self.slots[slot].history.tokens.len() => {}
            Origin::InPlace => self.load_state(backend, slot, position)?,
            Origin::Ram(parked) => {
                self.slots[slot].checkpoints = parked.checkpoints.clone();
                let pages = &parked.pages[..position.div_ceil(PAGE_CELLS) * self.page_bytes];
                let loaded = backend.load_pages(slot, 0, pages).and_then(|()| self.load_state(backend, slot, position));
                self.parked.extend((loaded.is_err() || parked.history.outlives(&restore.prompt)).then_some(parked));
                loaded?;
            }
            Origin::File(path, mut reader) => match self.read_next(backend, restore.start, &mut reader)? {
                Ok(true) => {}
                Ok(false) => {
                    restore.origin = Origin::File(path, reader);
                    return Ok(false);
                }
                // If the file stayed, every request that starts like it would fail.
                Err(cause) => {
                    self.disk.iter_mut().for_each(|disk| disk.give_up(&path, &cause));
                    backend.release(slot, 0)?;
                    restore.start.position = 0;
                }
            },
        }
        Ok(true)
    }

    /// Loads a record of a file, and says whether it has ended. The inner error is the file's fault.
    fn read_next(&mut self, backend: &mut dyn Backend, start: Start, reader: &mut Reader) -> Result<io::Result<bool>> {
        Ok(match reader.read_next() {
            Err(cause) => Err(cause),
            Ok(Found::Nothing) => Ok(false),
            Ok(Found::Page(page, bytes)) => backend.load_pages(start.slot, page, &bytes).map(|()| Ok(false))?,
            Ok(Found::End(checkpoint)) => {
                self.slots[start.slot].checkpoints = checkpoint.into_iter().collect();
                match self.load_state(backend, start.slot, start.position) {
                    Err(strata_ops::Error::Refused(cause)) => Err(io::Error::new(io::ErrorKind::InvalidData, cause)),
                    loaded => loaded.map(|()| Ok(true))?,
                }
            }
        })
    }

    /// Loads the slot's checkpoint at `position`. A model without recurrent state has none.
    fn load_state(&self, backend: &mut dyn Backend, slot: usize, position: usize) -> strata_ops::Result<()> {
        let found = self.slots[slot].checkpoints.iter().find(|checkpoint| checkpoint.position == position);
        found.map_or(Ok(()), |checkpoint| backend.load_state(slot, position, &checkpoint.state))
    }

    /// Forgets what the slot held beyond the start.
    fn trim_to(&mut self, start: Start) -> Start {
        let slot = &mut self.slots[start.slot];
        slot.history = History::default();
        slot.checkpoints.retain(|saved| saved.position <= start.position);
        let last_checkpoint = slot.checkpoints.last().map_or(0, |checkpoint| checkpoint.position);
        self.trim();
        Start { prompt: start.prompt.min(start.position), last_checkpoint, ..start }
    }
}
