//! The part of the expert store's RAM that the device can reach.
//!
//! A driver may pin only so much: about half of RAM under Windows. So the slots are pinned in pieces, what was had is
//! used, and pieces are given back when something that cannot do without is refused.

use crate::memory::unpinnable;
use crate::{Address, Allocation, Device};
use std::ops::Range;
use strata_experts::Store;
use strata_ops::{Error, Result};

/// Offsets in the store's memory, and what keeps them pinned.
type Piece = (Range<usize>, Allocation);

/// It must be dropped before the store.
pub struct Pinning {
    ring: Piece,
    /// The first pieces of the slots.
    slots: Vec<Piece>,
}

/// # Safety
/// The store must outlive the piece.
unsafe fn pin(device: &dyn Device, store: &Store, range: Range<usize>) -> Result<Piece> {
    let (start, _) = store.host_memory();
    // SAFETY: the store gives whole pages of its own memory, and the caller keeps the store.
    unsafe { device.pin(start.add(range.start), range.len()) }.map(|allocation| (range, allocation))
}

impl Pinning {
    /// Pins the ring.
    ///
    /// # Safety
    /// The store must outlive it.
    pub unsafe fn new(device: &dyn Device, store: &mut Store) -> Result<Self> {
        let ring = store.ring_memory();
        store.set_pinned(0);
        // SAFETY: the caller keeps the store.
        let ring = unsafe { pin(device, store, ring.clone()) }.map_err(unpinnable(ring.len()))?;
        Ok(Self { ring, slots: Vec::new() })
    }

    /// Pins as many slots as the driver allows.
    ///
    /// # Safety
    /// The store must outlive it.
    pub unsafe fn add_slots(&mut self, device: &dyn Device, store: &mut Store) {
        for piece in store.slot_pieces() {
            // SAFETY: the caller keeps the store.
            match unsafe { pin(device, store, piece) } {
                Ok(piece) => self.slots.push(piece),
                Err(why) => {
                    // The driver and other programs need some too.
                    self.slots.pop();
                    let [had, all] = [self.end(), self.ring.0.start].map(|bytes| bytes >> 20);
                    tracing::warn!(
                        "{had} of the {all} MiB of experts in RAM are pinned, and a miss among the others takes an extra copy: {why}"
                    );
                    break;
                }
            }
        }
        store.set_pinned(self.end());
    }

    fn end(&self) -> usize {
        self.slots.last().map_or(0, |(range, _)| range.end)
    }

    /// Unpins a piece because of a refusal, or else gives that back. No copy may be under way.
    pub fn give_way(&mut self, store: &mut Store, refusal: Error) -> Result<()> {
        self.slots.pop().ok_or(refusal)?;
        store.set_pinned(self.end());
        Ok(())
    }

    /// Where the device has an offset that the store gave it.
    pub fn address(&self, offset: usize) -> Address {
        let piece = self.slots.get(self.slots.partition_point(|(range, _)| range.end <= offset));
        let (range, allocation) = piece.unwrap_or(&self.ring);
        assert!(range.contains(&offset), "offset {offset} of the store is not pinned");
        allocation.address + (offset - range.start)
    }

    /// The start of the ring.
    pub fn ring(&self) -> Address {
        self.ring.1.address
    }
}
