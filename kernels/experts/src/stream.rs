//! Experts for a prompt on a device, which pass through pinned memory in order and change no tier.

use crate::Store;
use crate::layout::Key;
use crate::underway::{Started, Stream};
use strata_ops::experts::ExpertId;
use strata_ops::{Error, Result};

/// An expert that is ready in pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staged {
    /// The expert.
    pub expert: ExpertId,
    /// Where its bytes are in the [host memory](Store::host_memory), until it is [released](Store::release).
    pub host_offset: usize,
}

impl Store {
    /// Queues experts for [`next_wave`](Self::next_wave). Those without a pinned copy start for the ring at once, as
    /// far as it has room, so queue the next layer's before computing this one.
    ///
    /// The stream ends with a failed read, [`end_stream`](Self::end_stream), a miss in [`resolve_misses`](Self::resolve_misses),
    /// [`promotions`](Self::promotions) or [`resize_vram`](Self::resize_vram).
    pub fn stream(&mut self, experts: &[ExpertId]) -> Result<()> {
        let keys: Vec<Key> = experts.iter().map(|&id| self.layout.key(id)).collect::<Result<_>>()?;
        self.stream.waiting.extend(keys);
        self.start_waiting();
        Ok(())
    }

    /// Waits for the next experts of the queue, and gives them in order: `max` of them, or fewer if the queue or the
    /// ring's room ends first, but never none. With `max` at half the ring, the other half is read meanwhile. It is an
    /// error if nothing is queued, or if the next expert needs a ring slot and none has been released.
    pub fn next_wave(&mut self, max: usize) -> Result<Vec<Staged>> {
        let count = self.stream.started.len().min(max.max(1));
        if count == 0 {
            return Err(Error::Refused(match self.stream.waiting.len() {
                0 => "no expert is queued for streaming".into(),
                waiting => format!("{waiting} experts wait for a ring whose {} slots are all taken", self.ring.slots),
            }));
        }
        while self.stream.started.iter().take(count).any(|started| !started.ready) {
            let (offset, result) = self.readers.wait().expect("an expert that is not ready is being read");
            result.inspect_err(|_| self.end_stream())?;
            let started = self.stream.started.iter_mut().find(|started| started.offset == offset);
            started.expect("only the stream's reads are under way").ready = true;
        }
        let mut wave = Vec::with_capacity(count);
        for Started { key, offset, in_ring, .. } in self.stream.started.drain(..count) {
            self.stream.given.push_back(in_ring);
            self.counters.pcie_bytes += self.layout.bytes(key) as u64;
            wave.push(Staged { expert: self.layout.id(key), host_offset: offset });
        }
        Ok(wave)
    }

    /// Says that the device has copied the oldest `count` experts that were given out and not yet released.
    pub fn release(&mut self, count: usize) {
        let Stream { given, turns, .. } = &mut self.stream;
        turns.start += given.drain(..count.min(given.len())).filter(|&in_ring| in_ring).count();
        self.start_waiting();
    }

    fn start_waiting(&mut self) {
        while let Some(&key) = self.stream.waiting.front() {
            let in_ram = self.ram_offset(key);
            let started = if let Some(offset) = in_ram.filter(|_| self.pinned_slot(key).is_some()) {
                Started { key, offset, in_ring: false, ready: true }
            } else if self.stream.turns.len() < self.ring.slots {
                let offset = self.ring.offset(self.stream.turns.end);
                self.stream.turns.end += 1;
                // SAFETY: the ring slot is released, and is given out only once it is reported. Whatever writes a RAM
                // slot ends the stream first.
                unsafe {
                    match in_ram {
                        Some(from) => self.readers.copy(from, offset, self.layout.bytes(key)),
                        None => self.readers.read(self.layout.id(key), offset),
                    }
                }
                Started { key, offset, in_ring: true, ready: false }
            } else {
                return;
            };
            self.stream.started.push_back(started);
            self.stream.waiting.pop_front();
        }
    }
}
