//! Carries out the expert store's orders on the device.

mod decode;
mod mailbox;
mod prompt;

use crate::Options;
use crate::driver::{Address, Event, PinnedMemory, Pinning, Stream};
use crate::layout::Layout;
use crate::upload::upload;
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_experts::{Change, Promotion, Split, Store, StoreOptions};
use strata_ops::experts::{ExpertId, ExpertTable, stale_misses};
use strata_ops::{ExpertCounters, Limits, Result};

pub use mailbox::{Mailbox, SETTLED_BYTES};
pub use prompt::Staging;

/// The most experts that are promoted at a time, for each row of the last step. A step with drafts is longer and misses
/// more, so a fixed number would let the cache go stale.
const PROMOTIONS_FOR_A_ROW: usize = 64;

/// Room in pinned RAM for the distinct experts of a layer of a decode batch.
pub fn ring_slots(table: &ExpertTable, limits: &Limits) -> usize {
    table.per_layer.min(limits.decode_rows * table.used)
}

pub struct Tiers {
    /// For copies beside the main stream.
    side: Arc<Stream>,
    /// Declared before the store, whose memory it pins, so that it is dropped first.
    pinning: Option<Pinning>,
    /// The host offset at which the pinning starts.
    pinned_from: usize,
    store: Store,
    table: ExpertTable,
    /// The address of the first slot, their number, and the most there may be.
    base: Address,
    slots: usize,
    most_slots: usize,
    /// What the device's expert-to-slot table holds, or will once `stale` is cleared.
    mirror: PinnedMemory,
    stale: bool,
    device_table: Address,
    promoting: bool,
    /// How many misses the CPU and the bus have taken since the last promotions began.
    misses: (usize, usize),
    last_rows: usize,
    split: Split,
    cpu_time: Duration,
    /// For each half of the staging area: its experts have arrived, and they have been used.
    staged: [Event; 2],
    used: [Event; 2],
    /// Layers whose last chunk the store has yet to hear of.
    unnoted: Vec<usize>,
}

impl Tiers {
    /// Fills the RAM tier, and the slots in `room` bytes from `base`. Unless `tiered`, they hold every expert for good.
    pub fn load(
        layout: &Layout,
        limits: &Limits,
        options: &Options,
        base: Address,
        room: usize,
        tiered: bool,
    ) -> Result<Self> {
        let table = layout.experts.clone();
        let slots = table.slots_in(room).min(options.vram_slots);
        let store_options = StoreOptions {
            ram_slots: if tiered { options.ram_slots } else { 0 },
            vram_slots: slots,
            ring_slots: if tiered { ring_slots(&table, limits) } else { 0 },
            threads: options.threads.min(crate::upload::MAX_THREADS),
            profile: options.expert_profile.clone(),
        };
        let mut tiers = Self {
            side: Stream::new()?.into(),
            pinning: None,
            pinned_from: 0,
            store: Store::open(&table, &store_options)?,
            base,
            slots,
            most_slots: options.vram_slots,
            mirror: PinnedMemory::new(8 * table.total())?,
            stale: true,
            device_table: layout.expert_slots,
            promoting: false,
            misses: (0, 0),
            last_rows: 0,
            split: options.cpu_share.map_or_else(Split::measured, |share| Split::fixed(share.into())),
            cpu_time: Duration::ZERO,
            staged: [Event::new()?, Event::new()?],
            used: [Event::new()?, Event::new()?],
            unnoted: Vec::new(),
            table,
        };
        if tiered {
            tiers.pin()?;
            tiers.time_bus()?;
        }
        let contents: Vec<_> = tiers.store.vram_contents().collect();
        contents.iter().for_each(|&(slot, id)| tiers.enter(id, Some(slot)));
        let items: Vec<_> = contents.iter().map(|&(slot, id)| (tiers.slot(slot), tiers.bytes(id), id)).collect();
        upload(&items, options.threads, |&id, _, out| tiers.store.read_expert(id, out))?;
        Ok(tiers)
    }

    fn pin(&mut self) -> Result<()> {
        let ((all, all_bytes), (ring, ring_bytes)) = (self.store.host_memory(), self.store.ring_memory());
        let pinning = match std::env::var_os("STRATA_NO_PINNING") {
            // SAFETY: the store outlives the pinning.
            None => unsafe { Pinning::new(all, all_bytes) }.map_err(|error| error.to_string()),
            Some(_) => Err("STRATA_NO_PINNING is set".into()),
        };
        self.pinning = Some(pinning.or_else(|why| {
            tracing::warn!("the experts in RAM are not pinned ({why}), so each miss takes an extra copy");
            self.store.set_unpinned();
            self.pinned_from = all_bytes - ring_bytes;
            // SAFETY: as above.
            unsafe { Pinning::new(ring, ring_bytes) }
        })?);
        Ok(())
    }

    /// Gives the split a first figure for the bus. Experts that are read in place never give it another.
    fn time_bus(&mut self) -> Result<()> {
        let copy = || {
            let start = Instant::now();
            self.side.copy(self.base, self.pinned(self.pinned_from), self.table.largest())?;
            self.side.finish().map(|()| start.elapsed())
        };
        let time = copy().and_then(|_| copy())?;
        self.split.record_bus(1, time);
        Ok(())
    }

    fn slot(&self, slot: usize) -> Address {
        self.base + self.table.bytes_of(slot)
    }

    fn bytes(&self, id: ExpertId) -> usize {
        self.table.layers[id.layer].bytes
    }

    fn entry_offset(&self, id: ExpertId) -> usize {
        8 * (id.layer * self.table.per_layer + id.index)
    }

    fn pinned(&self, offset: usize) -> Address {
        self.pinning.as_ref().expect("only a pinned store gives offsets").address + (offset - self.pinned_from)
    }

    /// An expert in host memory. The store writes there only during its own calls.
    fn host_bytes(&self, offset: usize, id: ExpertId) -> &[u8] {
        let (memory, len) = self.store.host_memory();
        assert!(offset + self.bytes(id) <= len);
        // SAFETY: the range is within the store's memory, which is not written while the store is borrowed.
        unsafe { std::slice::from_raw_parts(memory.add(offset), self.bytes(id)) }
    }

    fn enter(&mut self, id: ExpertId, slot: Option<usize>) {
        let (entry, slot) = (self.mirror.address() + self.entry_offset(id), slot.map(|slot| self.slot(slot)));
        self.mirror.slice(entry, 1)[0] = slot.unwrap_or_default();
    }

    /// Makes the slots fit in `room` bytes. The main stream must be idle, and may use the rest when this returns.
    pub fn fit(&mut self, room: usize, stream: &Stream) -> Result<()> {
        let slots = self.table.slots_in(room).min(self.most_slots);
        if slots == self.slots {
            return Ok(());
        }
        self.end_promotions()?;
        for change in self.store.resize_vram(slots)? {
            match change {
                Change::Evict { expert, slot, write_back } => {
                    self.enter(expert, None);
                    if let Some(offset) = write_back {
                        stream.copy(self.pinned(offset), self.slot(slot), self.bytes(expert))?;
                    }
                }
                Change::Move { expert, from, to } => {
                    self.enter(expert, Some(to));
                    stream.copy(self.slot(to), self.slot(from), self.bytes(expert))?;
                }
            }
        }
        (self.slots, self.stale) = (slots, true);
        stream.finish()
    }

    fn end_promotions(&mut self) -> Result<()> {
        if std::mem::take(&mut self.promoting) {
            self.side.finish()?;
            self.store.promoted().into_iter().for_each(|(slot, id)| self.enter(id, Some(slot)));
            self.stale = true;
        }
        Ok(())
    }

    /// Between decode steps: enters the experts that have arrived in the background, and sends for more.
    pub fn begin_step(&mut self, stream: &Stream) -> Result<()> {
        if self.pinning.is_none() || (self.promoting && !self.side.is_idle()?) {
            return self.publish(stream);
        }
        self.end_promotions()?;
        let (on_cpu, on_bus) = std::mem::take(&mut self.misses);
        let stale = stale_misses(on_cpu as f64, on_bus as f64) as usize;
        let promotions = self.store.promotions(stale.min(PROMOTIONS_FOR_A_ROW * self.last_rows));
        self.promoting = !promotions.is_empty();
        for promotion in &promotions {
            if let Promotion::Load { evicted: Some(evicted), .. } = *promotion {
                self.enter(evicted, None);
                self.stale = true;
            }
        }
        // The table goes first, or the step would wait behind the experts for the copy engine.
        self.publish(stream)?;
        promotions.into_iter().try_for_each(|promotion| match promotion {
            Promotion::Load { expert, host_offset, slot, .. } => {
                self.side.upload(self.slot(slot), self.host_bytes(host_offset, expert))
            }
            Promotion::Save { expert, slot, host_offset } => {
                self.side.copy(self.pinned(host_offset), self.slot(slot), self.bytes(expert))
            }
        })
    }

    /// Brings the device's table up to date, before a batch.
    pub fn publish(&mut self, stream: &Stream) -> Result<()> {
        if std::mem::take(&mut self.stale) && self.table.total() > 0 {
            stream.copy(self.device_table, self.mirror.address(), 8 * self.table.total())?;
        }
        Ok(())
    }

    pub fn counters(&self) -> ExpertCounters {
        ExpertCounters { cpu_time: self.cpu_time, ..self.store.counters() }
    }

    pub fn save_profile(&self) -> Result<()> {
        self.store.save_profile()
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        // Copies may still read the store's memory. If the device has failed, there are none.
        self.side.finish().ok();
    }
}
