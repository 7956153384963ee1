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

impl Pinning {
    /// Pins the ring, and with `slots` as many of those as the driver allows.
    ///
    /// # Safety
    /// The store must outlive it.
    pub unsafe fn new(device: &dyn Device, store: &mut Store, slots: bool) -> Result<Self> {
        let (start, _) = store.host_memory();
        // SAFETY: the store gives whole pages of its own memory, and the caller keeps the store.
        let pin =
            |range: Range<usize>| unsafe { device.pin(start.add(range.start), range.len()) }.map(|it| (range, it));
        let (ring, pieces) = (store.ring_memory(), store.slot_pieces());
        let mut pinning = Self { ring: pin(ring.clone()).map_err(unpinnable(ring.len()))?, slots: Vec::new() };
        for piece in pieces.into_iter().filter(|_| slots) {
            match pin(piece) {
                Ok(piece) => pinning.slots.push(piece),
                Err(why) => {
                    // The driver and other programs need some too.
                    pinning.slots.pop();
                    let [had, all] = [pinning.end(), ring.start].map(|bytes| bytes >> 20);
                    tracing::warn!(
                        "{had} of the {all} MiB of experts in RAM are pinned, and a miss among the others takes an extra copy: {why}"
                    );
                    break;
                }
            }
        }
        store.set_pinned(pinning.end());
        Ok(pinning)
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
