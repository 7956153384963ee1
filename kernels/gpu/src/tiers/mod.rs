//! Carries out the expert store's orders on the device.

mod decode;
mod pinning;
mod prompt;
mod share;

use crate::layout::Layout;
use crate::memory::Pinned;
use crate::space::Space;
use crate::upload::upload;
use crate::{Address, Device, Handle, Options, Queue};
use pinning::Pinning;
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_experts::{Change, Promotion, Split, Store, StoreOptions};
use strata_ops::experts::{ExpertId, ExpertTable, stale_misses};
use strata_ops::{Error, ExpertCounters, Limits, Result};

pub use prompt::Staging;

/// The most experts that are promoted at a time, for each row of the last step. A step with drafts is longer and misses
/// more, so a fixed number would let the cache go stale.
const PROMOTIONS_FOR_A_ROW: usize = 64;

/// Room in pinned RAM for the distinct experts of a layer of a decode batch.
pub fn ring_slots(table: &ExpertTable, limits: &Limits) -> usize {
    table.per_layer.min(limits.decode_rows * table.used)
}

pub struct Tiers {
    /// For copies beside the main queue.
    side: Arc<dyn Queue>,
    /// Declared before the store, whose memory it pins, so that it is dropped first.
    pinning: Option<Pinning>,
    store: Store,
    table: ExpertTable,
    /// Where the slots lie, their number, and the most there may be.
    arena: Arc<Space>,
    slots: usize,
    most_slots: usize,
    /// What the device's expert-to-slot table holds, or will once `stale` is cleared.
    mirror: Pinned,
    stale: bool,
    device_table: Address,
    promoting: bool,
    /// How many misses the CPU and PCIe have taken since the last promotions began.
    misses: (usize, usize),
    last_rows: usize,
    split: Split,
    /// That of prompts, and the CPU's experts of the layer in hand with their rows.
    prompt_split: Split,
    share: Vec<(ExpertId, usize)>,
    cpu_time: Duration,
    /// For each half of the staging area: its experts have arrived, and they have been used.
    staged: [Option<Handle>; 2],
    used: [Option<Handle>; 2],
    /// Layers whose last chunk the store has yet to hear of.
    unnoted: Vec<usize>,
}

impl Tiers {
    /// Fills the RAM tier, and the slots in `room` bytes of the arena. Unless `tiered`, they hold every expert for good.
    pub fn load(
        device: &dyn Device,
        layout: &Layout,
        limits: &Limits,
        options: &Options,
        arena: Arc<Space>,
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
        let shares = !tiered || device.has_cpu_bits()?;
        if !shares {
            tracing::warn!("the CPU computes no experts, since {} does not round as it does", device.gpu().name);
        }
        let split = |share: Option<f32>| match shares {
            true => share.map_or_else(Split::measured, |share| Split::fixed(share.into())),
            false => Split::fixed(0.0),
        };
        let mut tiers = Self {
            side: device.queue()?.into(),
            pinning: None,
            store: Store::open(&table, &store_options)?,
            arena,
            slots,
            most_slots: options.vram_slots,
            mirror: Pinned::new(device, 8 * table.total())?,
            stale: true,
            device_table: layout.expert_slots,
            promoting: false,
            misses: (0, 0),
            last_rows: 0,
            split: split(options.cpu_share),
            prompt_split: split(options.prompt_share),
            share: Vec::new(),
            cpu_time: Duration::ZERO,
            staged: [None, None],
            used: [None, None],
            unnoted: Vec::new(),
            table,
        };
        let contents: Vec<_> = tiers.store.vram_contents().collect();
        contents.iter().for_each(|&(slot, id)| tiers.enter(id, Some(slot)));
        let items: Vec<_> = contents.iter().map(|&(slot, id)| (tiers.slot(slot), tiers.bytes(id), id)).collect();
        upload(device, &items, options.threads, |&id, _, out| tiers.store.read_expert(id, out))?;
        if tiered {
            // SAFETY: the pinning is dropped before the store.
            tiers.pinning = Some(unsafe { Pinning::new(device, &mut tiers.store) }?);
            tiers.time_pcie()?;
        }
        Ok(tiers)
    }

    /// Pins as many of the slots in RAM as the driver allows.
    pub fn pin_experts(&mut self, device: &dyn Device) {
        if let Some(pinning) = &mut self.pinning {
            // SAFETY: the pinning is dropped before the store.
            unsafe { pinning.add_slots(device, &mut self.store) };
        }
    }

    /// Gives the split a first figure for PCIe, by copies to the ring. Experts that are read in place never give it
    /// another.
    fn time_pcie(&mut self) -> Result<()> {
        let (bytes, ring) = (self.table.largest(), self.pinning().ring());
        let copy = || {
            let start = Instant::now();
            self.side.copy(ring, self.slot(0), bytes)?;
            self.side.finish().map(|()| start.elapsed())
        };
        let time = copy().and_then(|_| copy())?;
        [&mut self.split, &mut self.prompt_split].into_iter().for_each(|split| split.record_pcie(1, time));
        Ok(())
    }

    /// Pinned RAM, for which the experts give way if the driver has no more. The main queue must be idle.
    pub fn pin(&mut self, device: &dyn Device, bytes: usize) -> Result<Pinned> {
        self.giving_way(|| Pinned::new(device, bytes))
    }

    /// The same for anything that pins RAM.
    pub fn giving_way<T>(&mut self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(refusal @ Error::OutOfMemory(_)) => {
                    self.end_promotions()?;
                    let Some(pinning) = &mut self.pinning else { return Err(refusal) };
                    pinning.give_way(&mut self.store, refusal)?;
                }
                other => return other,
            }
        }
    }

    fn pinning(&self) -> &Pinning {
        self.pinning.as_ref().expect("only a pinned store gives offsets")
    }

    fn slot(&self, slot: usize) -> Address {
        self.arena.at(self.table.bytes_of(slot))
    }

    fn bytes(&self, id: ExpertId) -> usize {
        self.table.layers[id.layer].bytes
    }

    fn entry_offset(&self, id: ExpertId) -> usize {
        8 * (id.layer * self.table.per_layer + id.index)
    }

    fn pinned(&self, offset: usize) -> Address {
        self.pinning().address(offset)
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

    /// Makes the slots fit in `room` bytes. The main queue must be idle, and may use the rest when this returns.
    pub fn fit(&mut self, room: usize, queue: &dyn Queue) -> Result<()> {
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
                        queue.copy(self.pinned(offset), self.slot(slot), self.bytes(expert))?;
                    }
                }
                Change::Move { expert, from, to } => {
                    self.enter(expert, Some(to));
                    queue.copy(self.slot(to), self.slot(from), self.bytes(expert))?;
                }
            }
        }
        (self.slots, self.stale) = (slots, true);
        queue.finish()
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
    pub fn begin_step(&mut self, queue: &dyn Queue) -> Result<()> {
        if self.pinning.is_none() || (self.promoting && !self.side.flush()?) {
            return self.publish(queue);
        }
        self.end_promotions()?;
        let (on_cpu, on_pcie) = std::mem::take(&mut self.misses);
        let stale = stale_misses(on_cpu as f64, on_pcie as f64) as usize;
        let promotions = self.store.promotions(stale.min(PROMOTIONS_FOR_A_ROW * self.last_rows));
        self.promoting = !promotions.is_empty();
        for promotion in &promotions {
            if let Promotion::Load { evicted: Some(evicted), .. } = *promotion {
                self.enter(evicted, None);
                self.stale = true;
            }
        }
        // The table goes first, or the step would wait behind the experts for the copy engine.
        self.publish(queue)?;
        promotions.into_iter().try_for_each(|promotion| match promotion {
            Promotion::Load { expert, host_offset, slot, .. } => {
                self.side.upload(self.slot(slot), self.host_bytes(host_offset, expert))
            }
            Promotion::Save { expert, slot, host_offset } => {
                self.side.copy(self.pinned(host_offset), self.slot(slot), self.bytes(expert))
            }
        })?;
        if self.promoting { self.side.flush().map(drop) } else { Ok(()) }
    }

    /// Brings the device's table up to date, before a batch.
    pub fn publish(&mut self, queue: &dyn Queue) -> Result<()> {
        if std::mem::take(&mut self.stale) && self.table.total() > 0 {
            queue.copy(self.device_table, self.mirror.address(), 8 * self.table.total())?;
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
