//! The copies that outlast a call of the store.

use crate::layout::Key;
use std::collections::VecDeque;

/// A promotion under way. Both slots are locked, and the one being written is empty.
pub(crate) struct Transfer {
    pub(crate) key: Key,
    pub(crate) vram_slot: usize,
    pub(crate) ram_slot: usize,
}

/// An expert of a [`Stream`] that is in pinned memory, or on its way there.
pub(crate) struct Started {
    pub(crate) key: Key,
    pub(crate) offset: usize,
    pub(crate) in_ring: bool,
    pub(crate) ready: bool,
}

/// An expert waits, is started, is given out and is released, all in the order of the queue.
#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) waiting: VecDeque<Key>,
    pub(crate) started: VecDeque<Started>,
    /// For each expert that is given out, whether it has a ring slot.
    pub(crate) given: VecDeque<bool>,
    /// The ring's turns that are taken and not yet released.
    pub(crate) turns: std::ops::Range<usize>,
}
