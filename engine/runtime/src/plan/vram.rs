//! The plan with GPUs.
//!
//! Beside a fixed part, a stage's VRAM is one arena. KV pages take it over as they are used, a prompt borrows its
//! workspace from it, and the rest holds experts. All stages have the same context, chunk and span.

use super::cuts::Part;
use super::planner::{Placed, Placement, Planner, Target, USEFUL_CONTEXT, largest_context};
use super::ram::{Budget, ram_bytes};
use super::{MemoryPart, mib};
use crate::{Error, KvFormat, Result};
use strata_gpu::{Footprint, Gpu};
use strata_ops::Limits;
use strata_ops::kv::{PAGE_CELLS, PageLayout};

const CHUNKS: [usize; 7] = [4096, 2048, 1024, 512, 256, 128, 64];
const MAX_SPAN: usize = 32768;

/// A derived context leaves room for the largest chunk and, where experts cross PCIe, for this span. Otherwise all
/// prompts would be slow for the sake of tokens that few use. Several stages take no longer span, so that they overlap.
const BRISK_SPAN: usize = 16384;

/// Cuts leave room for this context, unless one is given, and for this chunk if they can.
const AMPLE_CONTEXT: usize = 32768;
const AMPLE_CHUNK: usize = 1024;

/// What a stage on a GPU takes with one choice of limits.
struct Card<'a> {
    part: &'a Part,
    gpu: &'a Gpu,
    footprint: Footprint,
    kv_vram_pages: usize,
    kv_vram: usize,
    kv_ram: usize,
}

impl Card<'_> {
    fn fixed(&self) -> usize {
        let Footprint { context, weights, state, scratch, graphs, .. } = self.footprint;
        context + weights + state + scratch + graphs + self.part.seat.encoder.vram
    }

    fn ram(&self) -> usize {
        self.footprint.host + self.kv_ram + self.part.seat.encoder.ram
    }

    fn holds_all(&self) -> bool {
        let experts = &self.part.experts;
        let borrowed = self.footprint.workspace.max(self.part.seat.encoder.borrowed);
        let all = self.fixed() + self.kv_vram + borrowed + experts.bytes_of(experts.total());
        self.part.most_slots() == experts.total() && all <= self.part.seat.vram
    }

    /// What a prompt borrows.
    fn of_prompt(&self) -> usize {
        self.footprint.workspace + if self.holds_all() { 0 } else { self.footprint.staging }
    }

    /// The encoder borrows the same room, at other times.
    fn borrowed(&self) -> usize {
        self.of_prompt().max(self.part.seat.encoder.borrowed)
    }

    fn needs(&self) -> usize {
        self.fixed() + self.kv_vram + self.borrowed()
    }

    /// All that it takes, with its experts.
    fn takes(&self) -> usize {
        self.part.seat.vram.min(self.needs() + self.part.experts.bytes_of(self.part.most_slots()))
    }

    /// What it must allocate at once and what the driver allows, if that is less.
    fn beyond_the_driver(&self) -> Option<[usize; 2]> {
        let needs = self.footprint.largest_allocation(self.part.seat.encoder.borrowed, self.holds_all());
        (needs > self.gpu.largest_allocation).then_some([needs, self.gpu.largest_allocation])
    }

    /// The experts that it holds when this much is taken.
    fn slots_beside(&self, taken: usize) -> usize {
        self.part.experts.slots_in(self.part.seat.vram.saturating_sub(taken)).min(self.part.most_slots())
    }

    /// The experts that it holds while a prompt runs, however full the context is. `None` says all, for good.
    fn least_slots(&self) -> Option<usize> {
        (!self.holds_all()).then(|| self.slots_beside(self.needs()))
    }
}

/// What all stages take with one choice of limits.
struct Sizes<'a> {
    limits: Limits,
    /// For each stage, unless it is on the CPU.
    cards: Vec<Option<Card<'a>>>,
    /// All RAM but that of experts and parked conversations.
    ram: usize,
}

impl Sizes<'_> {
    fn holds_all(&self) -> bool {
        self.cards.iter().flatten().all(Card::holds_all)
    }

    /// What integrated GPUs take of RAM.
    fn as_vram(&self) -> usize {
        self.cards.iter().flatten().filter(|card| card.gpu.integrated).map(Card::takes).sum()
    }

    fn least_slots(&self) -> Vec<Option<usize>> {
        self.cards.iter().map(|card| card.as_ref().map_or(Some(0), Card::least_slots)).collect()
    }
}

/// The stages.
#[derive(Clone, Copy)]
struct Cards<'a> {
    planner: &'a Planner<'a>,
    parts: &'a [Part],
}

impl<'a> Cards<'a> {
    fn sizes(self, limits: Limits) -> Sizes<'a> {
        let cards: Vec<_> = self.parts.iter().map(|part| self.planner.card(part, &limits)).collect();
        let ram = |(part, card): (_, &Option<Card>)| {
            card.as_ref().map_or_else(|| ram_bytes(&self.planner.cpu_memory(part, &limits)), Card::ram)
        };
        let ram =
            self.parts.iter().zip(&cards).map(ram).sum::<usize>() + self.planner.relay(self.parts, &limits).ram_bytes;
        Sizes { limits, cards, ram }
    }

    /// The RAM that the process may take beside these sizes.
    fn budget(self, sizes: &Sizes) -> Budget {
        self.planner.ram_budget(sizes.as_vram()).map(|(budget, _)| budget).unwrap_or_default()
    }

    fn has_room(self, sizes: &Sizes) -> bool {
        let has_kv_in_ram = sizes.cards.iter().any(|card| card.as_ref().is_none_or(|card| card.kv_ram > 0));
        sizes.cards.iter().flatten().all(|card| card.needs() <= card.part.seat.vram)
            && (!has_kv_in_ram || sizes.ram <= self.budget(sizes).bytes)
    }

    fn fits(self, sizes: &Sizes) -> bool {
        self.has_room(sizes) && sizes.cards.iter().flatten().all(|card| card.beyond_the_driver().is_none())
    }

    /// Whether RAM has room for all that VRAM lacks while a prompt runs, however full the context is.
    fn spares_disk(self, sizes: &Sizes) -> bool {
        let in_vram = sizes.least_slots();
        let in_ram = self.planner.ram_slots(self.parts, &in_vram, sizes.ram, self.budget(sizes));
        self.parts.iter().zip(in_vram).zip(in_ram).all(|((part, in_vram), in_ram)| in_ram >= part.lacks(in_vram))
    }

    fn with_chunk(self, context: usize, kv: KvFormat, chunk: usize) -> Sizes<'a> {
        self.sizes(self.planner.limits(context, kv, self.planner.given_chunk().unwrap_or(chunk)))
    }

    /// The largest chunk that fits, with the longest span if experts must cross PCIe.
    fn best(self, context: usize) -> Option<Sizes<'a>> {
        let chunks = CHUNKS.into_iter().map(|chunk| self.with_chunk(context, self.planner.options.kv, chunk));
        let mut best = chunks.into_iter().find(|sizes| self.fits(sizes))?;
        let most = if self.parts.len() > 1 { BRISK_SPAN } else { MAX_SPAN };
        while !best.holds_all() && best.limits.span < context {
            let Limits { span, chunk, .. } = best.limits;
            let longer = self.sizes(Limits { span: span + chunk.max(span / 8 / chunk * chunk), ..best.limits.clone() });
            let spills = self.spares_disk(&best) && !self.spares_disk(&longer);
            if longer.limits.span > most || !self.fits(&longer) || spills {
                break;
            }
            best = longer;
        }
        Some(best)
    }

    fn derive_context(self) -> usize {
        let (own, kv) = (self.planner.model.context, self.planner.options.kv);
        let fits_at_all = |context| self.fits(&self.with_chunk(context, kv, PAGE_CELLS));
        // A driver may allow no such chunk or span, but a shorter context would not change that.
        let brisk = largest_context(own, |context| {
            let sizes = self.with_chunk(context, kv, CHUNKS[0]);
            let span = BRISK_SPAN.min(context).next_multiple_of(sizes.limits.chunk);
            self.has_room(&if sizes.holds_all() { sizes } else { self.sizes(Limits { span, ..sizes.limits }) })
        });
        let brisk = brisk.and_then(|context| largest_context(context, fits_at_all));
        // The cuts have left room for an ample context if they could.
        let is_ample = |context| self.parts.len() > 1 && self.fits(&self.with_chunk(context, kv, AMPLE_CHUNK));
        let least =
            [largest_context(own.min(USEFUL_CONTEXT), fits_at_all), largest_context(own.min(AMPLE_CONTEXT), is_ample)];
        least.into_iter().fold(brisk, Option::max).unwrap_or(own.min(PAGE_CELLS))
    }

    fn refusal(self, context: usize) -> Error {
        let least = self.with_chunk(context, self.planner.options.kv, PAGE_CELLS);
        if let Some([needs, most]) = least.cards.iter().flatten().find_map(Card::beyond_the_driver) {
            return Error::DoesNotFit(format!(
                "it needs {:.0} MiB in one allocation, and the GPU's driver gives at most {:.0}; lower --parallel, --prefill or \
                 --image-max-tokens, or take a smaller quantization",
                mib(needs),
                mib(most)
            ));
        }
        let has = mib(self.budget(&least).bytes);
        let why = match least.cards.iter().flatten().find(|card| card.needs() > card.part.seat.vram) {
            Some(card) => {
                let [needs, kv, has] = [card.needs(), card.kv_vram, card.part.seat.vram].map(mib);
                let who = if self.parts.len() > 1 { self.planner.name(card.part) } else { "it".into() };
                format!("{who} needs {needs:.0} MiB of VRAM, {kv:.0} of them for KV, and may take {has:.0}")
            }
            None if least.cards.iter().any(Option::is_none) => {
                format!("it needs {:.0} MiB of RAM, and may take {has:.0}", mib(least.ram))
            }
            None => {
                let kv = mib(least.cards.iter().flatten().map(|card| card.kv_ram).sum());
                format!("--kv-resident leaves {kv:.0} MiB of KV to RAM, where the process may take {has:.0} in all")
            }
        };
        self.planner.does_not_fit(context, why, |context, kv| self.fits(&self.with_chunk(context, kv, PAGE_CELLS)))
    }
}

impl Planner<'_> {
    fn card<'p>(&self, part: &'p Part, limits: &Limits) -> Option<Card<'p>> {
        let (program, gpu) = (&part.slice.program, part.seat.gpu.as_ref()?);
        let resident = self.options.kv_resident.map(|cells| cells.0.div_ceil(PAGE_CELLS));
        let kv_vram_pages = limits.kv_pages.min(resident.unwrap_or(usize::MAX));
        let page = PageLayout::new(program, limits.kv);
        // Every step scores the whole of an index, so that stays in VRAM.
        let kv_ram = (limits.kv_pages - kv_vram_pages) * (page.bytes - page.index_bytes);
        let (footprint, kv_vram) = (strata_gpu::footprint(program, limits, gpu), limits.kv_pages * page.bytes - kv_ram);
        Some(Card { part, gpu, footprint, kv_vram_pages, kv_vram, kv_ram })
    }

    /// The VRAM that a stage lacks to run at all, and to have an ample context and chunk.
    pub(super) fn vram_lacks(&self, part: &Part) -> [usize; 2] {
        let cache = part.given_slots.map_or(0, |slots| part.experts.bytes_of(slots));
        [(USEFUL_CONTEXT, PAGE_CELLS), (AMPLE_CONTEXT, AMPLE_CHUNK)].map(|(context, chunk)| {
            let context = self.given_context().unwrap_or(self.model.context.min(context));
            let card = self.card(part, &self.limits(context, self.options.kv, self.given_chunk().unwrap_or(chunk)));
            card.map_or(0, |card| card.needs().max(card.fixed() + cache).saturating_sub(part.seat.vram))
        })
    }

    /// The experts that a stage holds while it decodes with this much KV.
    pub(super) fn vram_slots_beside(&self, part: &Part, context: usize) -> usize {
        let card = self.card(part, &self.limits(context, self.options.kv, PAGE_CELLS));
        card.map_or(0, |card| card.slots_beside(card.fixed() + card.kv_vram))
    }

    pub(super) fn on_gpus(&mut self, parts: &[Part]) -> Result<Placement> {
        let cards = Cards { planner: self, parts };
        let context = self.given_context().unwrap_or_else(|| cards.derive_context());
        let sizes = cards.best(context).ok_or_else(|| cards.refusal(context))?;
        let (mut stages, mut at_load) = (Vec::new(), 0);
        for (part, card) in parts.iter().zip(&sizes.cards) {
            let Some(card) = card else {
                stages.push(Placed::on_cpu(self.cpu_memory(part, &sizes.limits)));
                continue;
            };
            let slots = card.slots_beside(card.fixed() + if self.options.kv_whole { card.kv_vram } else { 0 });
            if part.given_slots.is_some_and(|given| given > slots) {
                return Err(self.cache_refusal(parts, part, slots));
            }
            at_load += slots;
            stages.push(self.placed(card));
        }

        let in_ram = self.ram_slots(parts, &sizes.least_slots(), sizes.ram, cards.budget(&sizes));
        let borrows_from_disk = parts.iter().zip(&stages).zip(in_ram).any(|((part, stage), in_ram)| {
            let total = part.experts.total();
            stage.least_slots.is_some_and(|least| (least + in_ram + 1..=stage.vram_slots + in_ram).contains(&total))
        });
        let as_vram = sizes.as_vram();
        let (limits, vram_slots) = (sizes.limits, stages.iter().map(|stage| stage.vram_slots).sum::<usize>());
        if at_load > vram_slots {
            self.notes
                .push(format!("VRAM holds {at_load} experts at first, and {vram_slots} when the context is full"));
        }
        if borrows_from_disk {
            self.notes.push("a long prompt borrows slots whose experts must then come from disk".into());
        }
        Ok(Placement { limits, stages, as_vram })
    }

    fn placed(&self, card: &Card) -> Placed {
        let (part, most_slots) = (card.part, card.part.most_slots());
        let arena_bytes = card.takes() - card.fixed();
        let vram_slots = card.slots_beside(card.fixed() + card.kv_vram);
        let workspace = arena_bytes - card.kv_vram - part.experts.bytes_of(vram_slots);
        let Footprint { context, weights, state, scratch, graphs, host, .. } = card.footprint;
        let (encoder, its_own) = (part.seat.encoder, workspace.saturating_sub(card.of_prompt()));
        let its_own = its_own.min(card.borrowed() - card.of_prompt());
        let memory = vec![
            MemoryPart::new("driver's context, host buffers", context, host),
            MemoryPart::new(self.weights_name(), weights, 0),
            MemoryPart::new(self.state_name(), state, 0),
            MemoryPart::new("scratch", scratch, 0),
            MemoryPart::new("graphs", graphs, 0),
            MemoryPart::new("image encoder, beyond what it borrows", encoder.vram + its_own, encoder.ram),
            MemoryPart::new("KV cache", card.kv_vram, card.kv_ram),
            MemoryPart::new("prompt workspace, beyond what it borrows", workspace - its_own, 0),
        ];
        let target =
            Target::Gpu { arena_bytes, guest_bytes: encoder.borrowed, most_slots, kv_vram_pages: card.kv_vram_pages };
        Placed { target, memory, vram_slots, least_slots: card.least_slots(), ram_slots: 0 }
    }

    /// For a stage that has room for only so many of its share of `--expert-cache`.
    fn cache_refusal(&self, parts: &[Part], part: &Part, room: usize) -> Error {
        let on_gpus = || parts.iter().filter(|part| part.seat.gpu.is_some());
        let (slots, total) = (on_gpus().map(Part::most_slots), on_gpus().map(|part| part.experts.total()));
        let most = super::cuts::share(total.sum(), room, part.experts.total());
        let place = if parts.len() > 1 { format!(" on {}", self.name(part)) } else { String::new() };
        Error::DoesNotFit(format!(
            "--expert-cache {} is {} slots, and does not fit {:.0} MiB of VRAM{place}; at most --expert-cache {most} \
             does, which is {}%",
            self.options.expert_cache,
            slots.sum::<usize>(),
            mib(part.seat.vram),
            100 * room / part.experts.total()
        ))
    }
}
