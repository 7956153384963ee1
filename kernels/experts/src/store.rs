//! The store: loading it, and what it tells of itself.

use crate::heat::Heat;
use crate::layout::{Key, Layout, PAGE};
use crate::memory::Memory;
use crate::places::Places;
use crate::profile::{Profile, ProfileFile};
use crate::readers::{self, Readers};
use crate::source::{self, Source};
use crate::underway::{Stream, Transfer};
use std::ops::Range;
use std::sync::Arc;
use strata_ops::experts::{ExpertId, ExpertTable};
use strata_ops::{Error, ExpertCounters, Result};
use strata_system::HUGE_PAGE;

/// The size that a piece of the RAM slots is kept under, if one slot for each layer is. A driver that refuses a large
/// piece may refuse small ones afterwards.
const PIECE_BYTES: usize = 512 << 20;

/// Fewer slots are cut into about this many pieces, so that a refusal costs little of them too.
const LEAST_PIECES: usize = 8;

/// An upper bound on the heat, tables and sets of one expert.
const BOOKKEEPING_BYTES: usize = 256;

/// An upper bound on the stack that a reading thread touches.
const STACK_BYTES: usize = 64 << 10;

/// The sizes of a [`Store`]. Slots beyond one for each expert are not used.
#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    /// Slots in RAM. [`Store::acquire`] needs at least one for each layer.
    pub ram_slots: usize,
    /// Slots in VRAM at first.
    pub vram_slots: usize,
    /// Slots in the ring, through which a device gets the experts that pinned RAM lacks: at least the most distinct
    /// experts that a layer uses in a decode batch. It may be 0 without a device, or if VRAM always holds all.
    pub ring_slots: usize,
    /// Threads that fill RAM at load; at least one does.
    pub threads: usize,
    /// The file that usage is loaded from, if it exists, and saved to.
    pub profile: Option<ProfileFile>,
}

impl StoreOptions {
    fn readers(&self, table: &ExpertTable) -> usize {
        let needed = (self.ring_slots > 0 && table.total() > 0) || (1..table.total()).contains(&self.ram_slots);
        if needed { readers::THREADS } else { 0 }
    }
}

/// The most RAM that a store takes besides its RAM slots: the ring, buffers for reading, and its books. It does not
/// depend on the number of RAM or VRAM slots.
pub fn overhead_bytes(table: &ExpertTable, options: &StoreOptions) -> usize {
    if table.total() == 0 {
        return 0;
    }
    let scratch = source::scratch_bytes(table);
    let ring = options.ring_slots * table.largest() + 2 * PAGE + HUGE_PAGE;
    let buffers = (readers::THREADS * scratch).next_multiple_of(HUGE_PAGE) + options.threads.max(1) * scratch;
    ring + table.per_layer * Layout::new(table).padding()
        + buffers
        + readers::THREADS * STACK_BYTES
        + table.total() * BOOKKEEPING_BYTES
}

/// Slots of the largest size at the end of the host memory, which hold experts only in passing.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    start: usize,
    stride: usize,
    pub(crate) slots: usize,
}

impl Ring {
    pub(crate) fn offset(self, turn: usize) -> usize {
        self.start + turn % self.slots * self.stride
    }
}

/// The experts of one model, over all tiers.
pub struct Store {
    pub(crate) layout: Layout,
    pub(crate) heat: Heat,
    pub(crate) places: Places,
    pub(crate) memory: Arc<Memory>,
    pub(crate) ring: Ring,
    pub(crate) readers: Readers,
    /// How many of the first RAM slots a device can reach.
    pub(crate) pinned_slots: usize,
    pub(crate) stream: Stream,
    pub(crate) transfers: Vec<Transfer>,
    pub(crate) counters: ExpertCounters,
    source: Arc<Source>,
    profile: Option<Profile>,
    used_by_row: usize,
}

impl Store {
    /// Places every expert, and fills the RAM tier. The threads that read from disk start here, with the caller's
    /// affinity.
    pub fn open(table: &ExpertTable, options: &StoreOptions) -> Result<Self> {
        let (layout, source) = (Layout::new(table), Arc::new(Source::open(table)?));
        let profile = match &options.profile {
            Some(ProfileFile { path, .. }) if table.total() == 0 => {
                tracing::warn!("the expert profile {} is not used: the model has no routed experts", path.display());
                None
            }
            file => file.as_ref().map(|file| Profile::new(file, table, &source)).transpose()?,
        };
        let mut rates = profile.as_ref().map_or(Ok(Vec::new()), Profile::load)?;
        rates.resize(table.total(), 0.0);
        let heat = Heat::new(&layout, rates);
        let [vram_slots, ram_slots] = [options.vram_slots, options.ram_slots].map(|slots| slots.min(table.total()));
        let places = Places::new(&layout, &heat, vram_slots, ram_slots);

        let start = layout.offset(ram_slots).next_multiple_of(PAGE);
        let ring = Ring { start, stride: table.largest(), slots: options.ring_slots };
        let mut memory = Memory::new(start + (ring.slots * ring.stride).next_multiple_of(PAGE))?;
        let range = |slot, key| layout.offset(slot)..layout.offset(slot) + layout.bytes(key);
        let slots: Vec<_> = places.ram.contents().map(|(slot, key)| (layout.id(key), range(slot, key))).collect();
        source.load(&mut memory, &slots, options.threads.max(1))?;

        let memory = Arc::new(memory);
        Ok(Self {
            readers: Readers::new(source.clone(), memory.clone(), options.readers(table))?,
            layout,
            heat,
            places,
            memory,
            ring,
            pinned_slots: ram_slots,
            stream: Stream::default(),
            transfers: Vec::new(),
            counters: ExpertCounters::default(),
            source,
            profile,
            used_by_row: table.used.max(1),
        })
    }

    /// The RAM slots and the ring. Every host offset counts from this address, which is valid until the store is
    /// dropped. The length is 0 when there is neither.
    pub fn host_memory(&self) -> (*mut u8, usize) {
        (self.memory.pointer(0, self.memory.len()), self.memory.len())
    }

    /// The offsets of the ring, in whole pages. A device must be able to reach it.
    pub fn ring_memory(&self) -> Range<usize> {
        self.ring.start..self.memory.len()
    }

    /// The offsets of the RAM slots, in pieces that can be pinned apart: each is whole pages and whole slots.
    pub fn slot_pieces(&self) -> Vec<Range<usize>> {
        let round = self.layout.offset(self.layout.layers()).max(1);
        let step = round * (PIECE_BYTES.min(self.ring.start / LEAST_PIECES) / round).max(1);
        (0..self.ring.start).step_by(step).map(|start| start..self.ring.start.min(start + step)).collect()
    }

    /// Says that only the ring and the slots before this offset are pinned. Experts in the others reach a device through
    /// the ring, and nothing is swapped with them or written back to them. No order may be under way.
    pub fn set_pinned(&mut self, end: usize) {
        self.end_stream();
        self.pinned_slots = (0..self.places.ram.len()).take_while(|&slot| self.layout.offset(slot) < end).count();
    }

    /// Releases everything and forgets the [stream](Self::stream), as after a prompt that was given up.
    pub fn end_stream(&mut self) {
        if !self.stream.started.is_empty() {
            // Nobody will use these experts, so a failure to read them is of no account.
            self.readers.finish().ok();
        }
        self.stream = Stream::default();
    }

    /// The expert of each VRAM slot that has one. After [`open`](Self::open), this is what to upload.
    pub fn vram_contents(&self) -> impl Iterator<Item = (usize, ExpertId)> {
        self.places.vram.contents().map(|(slot, key)| (slot, self.layout.id(key)))
    }

    /// Reads an expert from the model's file into the start of `out`, for uploading. Many threads may do so at once.
    /// The padding after each matrix is left as it is.
    pub fn read_expert(&self, id: ExpertId, out: &mut [u8]) -> Result<()> {
        self.layout.key(id)?;
        self.source.read_expert(id, &mut vec![0; self.source.scratch_bytes], out)
    }

    /// An expert's slot in VRAM, if it has one.
    pub fn vram_slot(&self, id: ExpertId) -> Option<usize> {
        self.places.vram.slot_of(self.layout.key(id).ok()?)
    }

    /// The offset of an expert's pinned copy, if it has one.
    pub fn host_offset(&self, id: ExpertId) -> Option<usize> {
        self.pinned_slot(self.layout.key(id).ok()?).map(|slot| self.layout.offset(slot))
    }

    pub(crate) fn pinned_slot(&self, key: Key) -> Option<usize> {
        self.places.ram.slot_of(key).filter(|&slot| slot < self.pinned_slots)
    }

    pub(crate) fn ram_offset(&self, key: Key) -> Option<usize> {
        self.places.ram.slot_of(key).map(|slot| self.layout.offset(slot))
    }

    /// Learns from a batch of a prompt, in which `counts[i]` rows took expert `i` of a layer. Nothing moves.
    pub fn note_prompt(&mut self, layer: usize, counts: &[u32]) -> Result<()> {
        self.layout.key(ExpertId { layer, index: 0 })?;
        if counts.len() != self.layout.per_layer {
            let (given, experts) = (counts.len(), self.layout.per_layer);
            return Err(Error::Refused(format!("{given} counts were given for a layer of {experts} experts")));
        }
        let rows = counts.iter().map(|&count| count as f32).sum::<f32>() / self.used_by_row as f32;
        if rows > 0.0 {
            self.heat.blend(layer, counts, rows);
        }
        Ok(())
    }

    /// Records one layer of a decode batch, of whose experts `misses` were not in the fastest tier.
    pub(crate) fn note_decode(&mut self, used: &[Key], misses: usize) {
        self.heat.touch(used);
        self.counters.lookups += used.len() as u64;
        self.counters.hits += (used.len() - misses) as u64;
    }

    /// What the tiers have done since loading. The CPU's time is for the backend to fill in.
    pub fn counters(&self) -> ExpertCounters {
        let (disk_bytes, disk_time) = self.readers.disk_use();
        let (vram_slots, ram_slots) = (self.places.vram.len(), self.places.ram.len());
        ExpertCounters { disk_bytes, disk_time, vram_slots, ram_slots, ..self.counters }
    }

    /// Writes the experts' usage to the profile, if there is one. A file that is damaged, of a later version or
    /// another model's is left as it is, with a warning.
    pub fn save_profile(&self) -> Result<()> {
        self.profile.as_ref().map_or(Ok(()), |profile| profile.save(self.heat.lasting()))
    }
}
