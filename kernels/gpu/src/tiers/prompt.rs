//! Brings a prompt's missing experts to a staging area in VRAM, a layer at a time. The cache is left as it is.

use super::{Tiers, ring_slots};
use crate::Address;
use crate::executor::Executor;
use crate::kernel::{LONGEST, Traffic};
use crate::layout::Layout;
use crate::lower::{RoutedChunk, fetch};
use crate::mailbox::copy_orders;
use crate::memory::{Pinned, bytes_of};
use strata_ops::experts::{ExpertId, ExpertTable};
use strata_ops::{BatchKind, Limits, Op, Result, Stage};

/// With this many pairs for each expert, nearly every expert is used, and it pays to send for all before routing.
const PAIRS_FOR_ALL: usize = 64;

/// What four lanes of PCIe 3 carry in the time that a launch may take.
const FETCH_BYTES: usize = 768 << 20;

/// How a prompt batch gets its experts.
pub struct Staging {
    /// The layers whose missing experts all cross PCIe while the layer before computes, in order. If there are none,
    /// each chunk waits for just those that it uses.
    ahead: Vec<usize>,
    /// How many of them are done.
    done: usize,
    half_bytes: usize,
    wave: usize,
    /// Its place in the arena.
    pub offset: usize,
}

impl Staging {
    pub fn new(table: &ExpertTable, stage: &Stage, limits: &Limits, rows: usize) -> Self {
        let routed = |ops: &[Op]| ops.iter().filter_map(Op::experts).map(|op| table.layer_of(op)).collect::<Vec<_>>();
        let layers: Vec<_> = stage.layers.iter().map(|ops| routed(ops)).collect();
        let long = rows > limits.chunk || rows * table.used >= PAIRS_FOR_ALL * table.per_layer;
        let ahead = if long && layers.iter().all(|layers| layers.len() <= 1) { layers.concat() } else { Vec::new() };
        let experts = if ahead.is_empty() { table.per_layer.min(rows * table.used) } else { table.per_layer };
        let wave = (ring_slots(table, limits) / 2).max(1);
        Self { ahead, done: 0, half_bytes: experts * table.largest(), wave, offset: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.half_bytes * if self.ahead.is_empty() { 1 } else { 2 }
    }
}

impl Tiers {
    /// Starts a prompt batch on the idle main queue.
    pub fn begin_prompt(&mut self, staging: &Staging, layout: &Layout) -> Result<()> {
        self.end_promotions()?;
        self.store.end_stream();
        self.send_ahead(staging, layout, 0)
    }

    /// After a prompt has failed, waits for the experts that are still on their way to what it borrowed.
    pub fn abandon_prompt(&mut self) {
        self.side.finish().ok();
        self.share.clear();
    }

    fn send_ahead(&mut self, staging: &Staging, layout: &Layout, turn: usize) -> Result<()> {
        let Some(&layer) = staging.ahead.get(turn) else { return Ok(()) };
        let (side, bytes) = (self.side.clone(), self.table.layers[layer].bytes);
        self.used[turn % 2].iter().try_for_each(|used| side.wait_for(used))?;
        let table = self.send(staging, layer, turn % 2, &vec![1; self.table.per_layer], |copies, wait| {
            copies.iter().try_for_each(|&(to, from)| side.copy(to, from, bytes))?;
            if wait { side.finish() } else { Ok(()) }
        })?;
        side.upload(layout.staged_slots + 8 * layer * table.len(), bytes_of(&table))?;
        self.staged[turn % 2] = Some(side.fence()?);
        side.flush().map(drop)
    }

    /// Sends a layer's missing experts that have a count to one half of the staging area, and gives the layer's table.
    /// `copy` queues copies, as `(to, from)`, and waits for them when told to.
    fn send(
        &mut self,
        staging: &Staging,
        layer: usize,
        half: usize,
        counts: &[u32],
        mut copy: impl FnMut(&[(Address, Address)], bool) -> Result<()>,
    ) -> Result<Vec<Address>> {
        let first = ExpertId { layer, index: 0 };
        let mut table = self.mirror.slice(self.mirror.address() + self.entry_offset(first), counts.len()).to_vec();
        let missing = (0..counts.len()).filter(|&index| counts[index] > 0 && table[index] == Address::NULL);
        let missing: Vec<_> = missing.map(|index| ExpertId { layer, index }).collect();
        for (place, id) in missing.iter().enumerate() {
            table[id.index] = self.arena.at(staging.offset + half * staging.half_bytes + place * self.bytes(first));
        }
        // A slot of the ring is free again only when its copy is over, so those that pass through it go in waves.
        let through_ring = missing.iter().any(|&id| self.store.host_offset(id).is_none());
        self.store.stream(&missing)?;
        let mut left = missing.len();
        while left > 0 {
            let wave = self.store.next_wave(if through_ring { staging.wave } else { left })?;
            let copies = wave.iter().map(|staged| (table[staged.expert.index], self.pinned(staged.host_offset)));
            copy(&copies.collect::<Vec<_>>(), through_ring)?;
            self.store.release(wave.len());
            left -= wave.len();
        }
        Ok(table)
    }

    /// Holds the main queue back until the experts of a chunk that it has routed are in VRAM.
    pub fn await_experts(
        &mut self,
        staging: &Staging,
        layout: &Layout,
        chunk: &RoutedChunk,
        host: &mut Pinned,
        executor: &mut Executor,
    ) -> Result<()> {
        let layer = chunk.routed.layer;
        if !self.unnoted.contains(&layer) {
            self.unnoted.push(layer);
        }
        if !staging.ahead.is_empty() {
            return self.staged[staging.done % 2].iter().try_for_each(|staged| executor.queue.wait_for(staged));
        }
        let may_share = self.offer_share(chunk, layout, executor)?;
        executor.queue.finish()?;
        let (copied, time) = layout.host.mailbox.take_pcie_time(host);
        self.prompt_split.record_pcie(copied, time);
        let mut counts = self.counts(layout, layer, host).to_vec();
        if may_share {
            self.choose_share(layer, &mut counts, layout);
        }
        // The multiprocessors have nothing else to do, and a kernel keeps PCIe fuller than the copy engine does.
        let table = self.send(staging, layer, 0, &counts, |copies, wait| {
            let bytes = layout.experts.layers[layer].bytes;
            for copies in copies.chunks((FETCH_BYTES / bytes).max(1)) {
                executor.queue.upload(layout.resolved, bytes_of(&copy_orders(copies)))?;
                let time = LONGEST.mul_f64((copies.len() * bytes) as f64 / FETCH_BYTES as f64);
                let launch = fetch(layout, layer).moving(Traffic::Fixed(copies.len() * bytes)).taking(time);
                executor.launch(&launch, BatchKind::Prompt, 0)?;
            }
            if wait { executor.queue.finish() } else { Ok(()) }
        })?;
        executor.queue.upload(layout.staged_slots + 8 * layer * table.len(), bytes_of(&table))
    }

    /// Says that all chunks of a layer with experts are queued, and sends for those of the next.
    pub fn end_layer(&mut self, staging: &mut Staging, layout: &Layout, executor: &mut Executor) -> Result<()> {
        if staging.ahead.is_empty() {
            return Ok(());
        }
        self.used[staging.done % 2] = Some(executor.queue.fence()?);
        executor.flush()?;
        staging.done += 1;
        self.send_ahead(staging, layout, staging.done)
    }

    fn counts<'a>(&self, layout: &Layout, layer: usize, host: &'a mut Pinned) -> &'a [u32] {
        host.slice(layout.host.counts + 4 * layer * self.table.per_layer, self.table.per_layer)
    }

    /// Lets the store learn from the last chunk of a prompt that has finished.
    pub fn note_prompt(&mut self, layout: &Layout, host: &mut Pinned) -> Result<()> {
        std::mem::take(&mut self.unnoted).into_iter().try_for_each(|layer| {
            let counts = self.counts(layout, layer, host);
            self.store.note_prompt(layer, counts)
        })
    }
}
