//! The plan with a GPU.
//!
//! Beside a fixed part, VRAM is one arena. KV pages take it over as they are used, a prompt borrows its workspace
//! from it, and the rest holds experts.

use super::planner::{Placement, Planner, Target, USEFUL_CONTEXT, largest_context};
use super::ram::Budget;
use super::{MIB, MemoryPart, mib};
use crate::{Error, ExpertCache, KvFormat, Percent, Result};
use strata_gpu::{Footprint, Gpu};
use strata_ops::Limits;
use strata_ops::kv::{PAGE_CELLS, PageLayout};

const DEFAULT_RESERVE_MIB: usize = 512;
const CHUNKS: [usize; 7] = [4096, 2048, 1024, 512, 256, 128, 64];
const MAX_SPAN: usize = 32768;

/// A derived context leaves room for the largest chunk and, where experts cross PCIe, for this span. Otherwise all
/// prompts would be slow for the sake of tokens that few use.
const BRISK_SPAN: usize = 16384;

/// What one choice of limits takes.
struct Sizes {
    limits: Limits,
    footprint: Footprint,
    encoder: MemoryPart,
    kv_vram_pages: usize,
    kv_vram: usize,
    kv_ram: usize,
}

impl Sizes {
    fn fixed(&self) -> usize {
        let Footprint { context, weights, state, scratch, graphs, .. } = self.footprint;
        context + weights + state + scratch + graphs + self.encoder.vram_bytes
    }

    fn ram(&self) -> usize {
        self.footprint.host + self.kv_ram + self.encoder.ram_bytes
    }
}

/// The VRAM that the process may take, and the experts that it may keep there.
struct Card<'a> {
    planner: &'a Planner<'a>,
    gpu: &'a Gpu,
    bytes: usize,
    most_slots: usize,
    ram: Budget,
}

impl Card<'_> {
    fn sizes(&self, limits: Limits) -> Sizes {
        let resident = self.planner.options.kv_resident.map(|cells| cells.0.div_ceil(PAGE_CELLS));
        let kv_vram_pages = limits.kv_pages.min(resident.unwrap_or(usize::MAX));
        let page = PageLayout::new(&self.planner.model.program, limits.kv);
        // Every step scores the whole of an index, so that stays in VRAM.
        let kv_ram = (limits.kv_pages - kv_vram_pages) * (page.bytes - page.index_bytes);
        Sizes {
            footprint: strata_gpu::footprint(&self.planner.model.program, &limits, self.gpu),
            encoder: self.planner.encoder.clone(),
            kv_vram_pages,
            kv_vram: limits.kv_pages * page.bytes - kv_ram,
            kv_ram,
            limits,
        }
    }

    fn holds_all(&self, sizes: &Sizes) -> bool {
        let experts = &self.planner.experts;
        let all = sizes.fixed() + sizes.kv_vram + sizes.footprint.workspace + experts.bytes_of(experts.total());
        self.most_slots == experts.total() && all <= self.bytes
    }

    /// What a prompt borrows.
    fn borrowed(&self, sizes: &Sizes) -> usize {
        sizes.footprint.workspace + if self.holds_all(sizes) { 0 } else { sizes.footprint.staging }
    }

    fn needs(&self, sizes: &Sizes) -> usize {
        sizes.fixed() + sizes.kv_vram + self.borrowed(sizes)
    }

    fn fits(&self, sizes: &Sizes) -> bool {
        self.needs(sizes) <= self.bytes && (sizes.kv_ram == 0 || sizes.ram() <= self.ram.bytes)
    }

    /// Whether RAM has room for all that VRAM lacks while a prompt runs, however full the context is.
    fn spares_disk(&self, sizes: &Sizes) -> bool {
        let experts = &self.planner.experts;
        let in_vram = experts.slots_in(self.bytes.saturating_sub(self.needs(sizes))).min(self.most_slots);
        let in_ram = self.planner.ram_slots(sizes.ram(), self.ram);
        in_ram >= experts.total() || in_vram + in_ram >= experts.total() + 2 * experts.layers.len()
    }

    fn with_chunk(&self, context: usize, kv: KvFormat, chunk: usize) -> Sizes {
        self.sizes(self.planner.limits(context, kv, self.planner.given_chunk().unwrap_or(chunk)))
    }

    /// The largest chunk that fits, with the longest span if experts must cross PCIe.
    fn best(&self, context: usize) -> Option<Sizes> {
        let chunks = CHUNKS.into_iter().map(|chunk| self.with_chunk(context, self.planner.options.kv, chunk));
        let mut best = chunks.into_iter().find(|sizes| self.fits(sizes))?;
        while !self.holds_all(&best) && best.limits.span < context {
            let Limits { span, chunk, .. } = best.limits;
            let longer = self.sizes(Limits { span: span + chunk.max(span / 8 / chunk * chunk), ..best.limits.clone() });
            let spills = self.spares_disk(&best) && !self.spares_disk(&longer);
            if longer.limits.span > MAX_SPAN || !self.fits(&longer) || spills {
                break;
            }
            best = longer;
        }
        Some(best)
    }

    fn derive_context(&self) -> usize {
        let (own, kv) = (self.planner.model.context, self.planner.options.kv);
        let brisk = largest_context(own, |context| {
            let sizes = self.with_chunk(context, kv, CHUNKS[0]);
            let span = BRISK_SPAN.min(context).next_multiple_of(sizes.limits.chunk);
            self.fits(&if self.holds_all(&sizes) { sizes } else { self.sizes(Limits { span, ..sizes.limits }) })
        });
        let fits_at_all = |context| self.fits(&self.with_chunk(context, kv, PAGE_CELLS));
        brisk.max(largest_context(own.min(USEFUL_CONTEXT), fits_at_all)).unwrap_or(own.min(PAGE_CELLS))
    }

    fn refusal(&self, context: usize) -> Error {
        let least = self.with_chunk(context, self.planner.options.kv, PAGE_CELLS);
        let why = if self.needs(&least) > self.bytes {
            let [needs, kv, has] = [self.needs(&least), least.kv_vram, self.bytes].map(mib);
            format!("it needs {needs:.0} MiB of VRAM, {kv:.0} of them for KV, and may take {has:.0}")
        } else {
            let [kv, has] = [least.kv_ram, self.ram.bytes].map(mib);
            format!("--kv-resident leaves {kv:.0} MiB of KV to RAM, where the process may take {has:.0} in all")
        };
        self.planner.does_not_fit(context, why, |context, kv| self.fits(&self.with_chunk(context, kv, PAGE_CELLS)))
    }
}

impl Planner<'_> {
    pub(super) fn on_gpu(&mut self, gpu: &Gpu, ram: Budget) -> Result<Placement> {
        let (bytes, given_slots) = (self.vram_budget(gpu), self.given_vram_slots());
        let card = Card { planner: self, gpu, bytes, most_slots: given_slots.unwrap_or(self.experts.total()), ram };
        let context = self.given_context().unwrap_or_else(|| card.derive_context());
        let sizes = card.best(context).ok_or_else(|| card.refusal(context))?;

        let (all_in_vram, borrowed) = (card.holds_all(&sizes), card.borrowed(&sizes));
        let arena_bytes =
            (bytes - sizes.fixed()).min(sizes.kv_vram + borrowed + self.experts.bytes_of(card.most_slots));
        let at_load = self.experts.slots_in(arena_bytes - if self.options.kv_whole { sizes.kv_vram } else { 0 });
        if let Some(slots) = given_slots.filter(|&slots| slots > at_load) {
            return Err(Error::DoesNotFit(format!(
                "--expert-cache {} is {slots} slots, and does not fit {:.0} MiB of VRAM; at most --expert-cache \
                 {at_load} does, which is {}%",
                self.options.expert_cache,
                mib(bytes),
                100 * at_load / self.experts.total()
            )));
        }
        let most_slots = card.most_slots;
        let vram_slots = self.experts.slots_in(arena_bytes - sizes.kv_vram).min(most_slots);
        if at_load.min(most_slots) > vram_slots {
            let at_load = at_load.min(most_slots);
            self.notes
                .push(format!("VRAM holds {at_load} experts at first, and {vram_slots} when the context is full"));
        }

        let least = self.experts.slots_in(arena_bytes - sizes.kv_vram - borrowed).min(most_slots);
        let in_ram = self.ram_slots(sizes.ram(), ram);
        if !all_in_vram && (least + in_ram + 1..=vram_slots + in_ram).contains(&self.experts.total()) {
            self.notes.push("a long prompt borrows slots whose experts must then come from disk".into());
        }

        let slots = self.experts.bytes_of(vram_slots);
        let Footprint { context, weights, state, scratch, graphs, host, .. } = sizes.footprint;
        let memory = vec![
            MemoryPart::new("driver's context, host buffers", context, host),
            MemoryPart::new(self.weights_name(), weights, 0),
            MemoryPart::new(self.state_name(), state, 0),
            MemoryPart::new("scratch", scratch, 0),
            MemoryPart::new("graphs", graphs, 0),
            sizes.encoder,
            MemoryPart::new("KV cache", sizes.kv_vram, sizes.kv_ram),
            MemoryPart::new("prompt workspace, beyond what it borrows", arena_bytes - sizes.kv_vram - slots, 0),
        ];
        let target = Target::Gpu { arena_bytes, most_slots, kv_vram_pages: sizes.kv_vram_pages };
        Ok(Placement { limits: sizes.limits, target, memory, vram_slots, all_in_vram })
    }

    fn vram_budget(&mut self, gpu: &Gpu) -> usize {
        let budget = self.options.vram_budget_mib;
        let reserve = self.options.vram_reserve_mib.unwrap_or(if budget.is_some() { 0 } else { DEFAULT_RESERVE_MIB });
        let free = gpu.free_bytes.saturating_sub(reserve * MIB);
        let why = format!("{:.0} MiB are free, and {reserve} are left to other programs", mib(gpu.free_bytes));
        match budget {
            Some(budget) if budget * MIB <= free => return budget * MIB,
            Some(budget) => self.warnings.push(format!("not all of --vram-budget-mib {budget} can be had: {why}")),
            None => self.notes.push(format!("the VRAM budget is {:.0} MiB: {why}", mib(free))),
        }
        free
    }

    fn given_vram_slots(&mut self) -> Option<usize> {
        let total = self.experts.total();
        let slots = match *self.options.expert_cache.given()? {
            ExpertCache::Slots(slots) => slots,
            ExpertCache::Share(Percent(share)) => (total as f64 * share / 100.0).round() as usize,
        };
        if slots > total {
            self.warnings.push(format!("--expert-cache {slots} is more than the model's {total} routed experts"));
        }
        Some(slots.min(total))
    }
}
