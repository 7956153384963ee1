//! Copying the start of a prompt from a slot that is still answering, as the several answers to one prompt need.

use super::{Conversations, Start};
use crate::Result;
use strata_ops::Backend;
use strata_ops::kv::PAGE_CELLS;

/// The pages that pass through RAM at once.
const PAGES_AT_ONCE: usize = 16;

impl Conversations {
    /// Moves `start` on by what it can copy from a busy slot, which has read the first `shared` tokens of its prompt.
    pub(crate) fn fork(
        &mut self,
        backend: &mut dyn Backend,
        start: Start,
        donor: usize,
        shared: usize,
    ) -> Result<Start> {
        let checkpoint = self.slots[donor].checkpoints.iter().rfind(|saved| saved.position <= shared).cloned();
        let position = if self.stateful { checkpoint.as_ref().map_or(0, |it| it.position) } else { shared };
        if position <= start.position {
            return Ok(start);
        }
        let (pages, mut bytes) = (start.position / PAGE_CELLS..position.div_ceil(PAGE_CELLS), Vec::new());
        for first in pages.clone().step_by(PAGES_AT_ONCE) {
            bytes.resize(PAGES_AT_ONCE.min(pages.end - first) * self.page_bytes, 0);
            backend.save_pages(donor, first, &mut bytes)?;
            backend.load_pages(start.slot, first, &bytes)?;
        }
        if let Some(checkpoint) = checkpoint {
            backend.load_state(start.slot, position, &checkpoint.state)?;
            self.slots[start.slot].checkpoints.push(checkpoint);
            self.trim();
        }
        Ok(Start { position, prompt: position, last_checkpoint: position, ..start })
    }
}
