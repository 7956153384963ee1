//! The plan of RAM: the process's budget, all of a run on the CPU, and the experts and conversations that RAM holds.

use super::cuts::{Part, share};
use super::planner::{Placed, Placement, Planner, USEFUL_CONTEXT, largest_context};
use super::{MIB, MemoryPart, mib};
use crate::error::refuse;
use crate::{Error, ExpertCache, KvFormat, Percent, PleIo, Result};
use strata_experts::StoreOptions;
use strata_models::Ngrams;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{Cells, DELTA_HEAD, DELTA_TAPS, Lifetime, Limits, MAX_WINDOW, Op, RingSpec};

const GB: f64 = 1e9;
const CPU_CHUNK: usize = 512;
const DEFAULT_PARK: usize = 4096 * MIB;

/// The share of available RAM that is taken unasked.
const AVAILABLE_SHARE: f64 = 0.88;

/// What the process may take of RAM.
#[derive(Clone, Copy, Default)]
pub(super) struct Budget {
    /// What it should stay within, besides the program itself and a loaded n-gram table.
    pub(super) bytes: usize,
    /// What the machine can give at all, besides that table.
    ceiling: usize,
}

impl Part {
    /// The slots in RAM that keep its experts off the disk, if VRAM holds at least so many, or with `None` all.
    pub(super) fn lacks(&self, in_vram: Option<usize>) -> usize {
        let (total, spare) = (self.experts.total(), 2 * self.experts.layers.len());
        in_vram.map_or(0, |in_vram| total.min(total + spare - in_vram))
    }
}

impl Planner<'_> {
    /// The budget, with notes and warnings about it. `as_vram` is what integrated GPUs take of RAM.
    pub(super) fn ram_budget(&self, as_vram: usize) -> Result<(Budget, [Vec<String>; 2])> {
        let [mut notes, mut warnings] = [Vec::new(), Vec::new()];
        let (ceiling, limit) = match self.machine.room {
            Some(room) if room < self.machine.available => {
                (room, format!("that {} leaves", strata_system::MEMORY_LIMIT))
            }
            _ => (self.machine.available, "available".into()),
        };
        let limit = if as_vram > 0 { format!("{limit} beside the GPU's share") } else { limit };
        let ceiling = ceiling.saturating_sub(as_vram);
        let given = match (self.options.ram_gb, self.machine.ram_gb.as_deref().map(str::trim)) {
            (Some(gb), _) => Some((format!("--ram-gb {gb}"), Some(gb))),
            (None, Some(text)) if !text.is_empty() => Some((format!("RAM_GB={text}"), text.parse().ok())),
            _ => None,
        };
        let bytes = match given {
            Some((name, Some(gb))) if gb.is_finite() && gb > 0.0 => {
                if gb * GB > ceiling as f64 {
                    warnings.push(format!("{name} is more than the {:.1} GB {limit}", ceiling as f64 / GB));
                }
                (gb * GB) as usize
            }
            given => {
                if let Some((name, _)) = given {
                    warnings.push(format!("{name} is not a positive number, so the RAM budget is automatic"));
                }
                let bytes = self.program_bytes() + (ceiling as f64 * AVAILABLE_SHARE) as usize;
                notes.push(format!(
                    "the RAM budget is {:.1} GB: the program, and {:.0}% of the {:.1} GB {limit}",
                    bytes as f64 / GB,
                    100.0 * AVAILABLE_SHARE,
                    ceiling as f64 / GB
                ));
                bytes
            }
        };
        let table = self.table_bytes();
        if table > ceiling {
            return Err(Error::DoesNotFit(format!(
                "--ple-io ram does not fit: the n-gram table is {:.1} GB, and there are {:.1} GB {limit}; leave it out",
                table as f64 / GB,
                ceiling as f64 / GB
            )));
        }
        if let (Some(ngrams), 0) = (self.ngrams(), table) {
            let (size, mode) = (mib(ngrams.table.bytes()), self.options.ple_io.unwrap_or_default());
            notes.push(format!("the n-gram table of {size:.0} MiB stays in the file, with --ple-io {mode}"));
        }
        let budget = Budget { bytes: bytes.saturating_sub(self.program_bytes() + table), ceiling: ceiling - table };
        Ok((budget, [notes, warnings]))
    }

    /// The model's n-grams, if these blocks read them.
    fn ngrams(&self) -> Option<&Ngrams> {
        let is_fed = |op: &Op| matches!(*op, Op::Feed { out } if self.program[out].lifetime == Lifetime::Local);
        self.model.ngrams.as_ref().filter(|_| self.program.ops().any(is_fed))
    }

    /// The n-gram table, if it was asked for in RAM.
    fn table_bytes(&self) -> usize {
        let loaded = self.ngrams().filter(|_| self.options.ple_io == Some(PleIo::Ram));
        loaded.map_or(0, |ngrams| ngrams.table.bytes())
    }

    /// Code, stacks, the header, the tokenizer, rows of logits, and a state on its way to a checkpoint.
    fn program_bytes(&self) -> usize {
        24 * MIB + 160 * self.model.vocabulary + self.state_bytes()
    }

    /// About the size of a saved state: with its convolution's rows, the log of its drafts, and the windows of KV.
    pub(super) fn state_bytes(&self) -> usize {
        let program = &self.program;
        let states = program.states.iter().map(|state| {
            state.value_heads * DELTA_HEAD * DELTA_HEAD + (DELTA_TAPS + 2 * MAX_WINDOW) * state.channels()
        });
        size_of::<f32>() * states.chain(program.rings.iter().map(|ring| ring.rows() * ring.width)).sum::<usize>()
            + self.window_bytes()
    }

    /// The KV of one sequence that is in no page.
    pub(super) fn window_bytes(&self) -> usize {
        let windows = self.program.caches.iter().map(|cache| match cache.cells {
            Cells::Window(cells) => {
                (cells + RingSpec::SPARE).div_ceil(PAGE_CELLS) * cache.page_bytes(self.options.kv).iter().sum::<usize>()
            }
            Cells::Every | Cells::Pooled(_) => 0,
        });
        windows.sum()
    }

    pub(super) fn state_name(&self) -> &'static str {
        if self.window_bytes() > 0 { "KV windows and recurrent state" } else { "recurrent state" }
    }

    pub(super) fn weights_name(&self) -> &'static str {
        if self.model.passes.draft.is_some() { "weights, with the draft block's" } else { "weights" }
    }

    pub(super) fn cpu_memory(&self, part: &Part, limits: &Limits) -> Vec<MemoryPart> {
        let program = &part.slice.program;
        let footprint = strata_cpu::footprint(program, limits, self.threads);
        let store = StoreOptions { threads: self.threads, ..StoreOptions::default() };
        vec![
            MemoryPart::new(self.weights_name(), 0, footprint.weights),
            MemoryPart::new(self.state_name(), 0, footprint.state),
            MemoryPart::new("scratch", 0, footprint.scratch + strata_experts::overhead_bytes(&part.experts, &store)),
            MemoryPart::new("KV cache", 0, limits.kv_pages * PageLayout::new(program, limits.kv).bytes),
            MemoryPart::new("image encoder, with its workspace", 0, part.seat.encoder.ram),
        ]
    }

    /// What passes between stages: a batch's streams into and out of each, and a state in its pieces.
    pub(super) fn relay(&self, parts: &[Part], limits: &Limits) -> MemoryPart {
        let inputs =
            parts[1..].iter().flat_map(|part| part.slice.inputs.iter().map(|&it| part.slice.program[it].width));
        let bytes = 2 * size_of::<f32>() * limits.span * inputs.sum::<usize>() + self.state_bytes();
        MemoryPart::new("hidden states between stages", 0, if parts.len() > 1 { bytes } else { 0 })
    }

    pub(super) fn on_cpu(&mut self, parts: &[Part], budget: Budget) -> Result<Placement> {
        self.refuse_gpu_options()?;
        let (own, kv) = (self.model.context, self.options.kv);
        let limits = |context, kv| self.limits(context, kv, self.given_chunk().unwrap_or(CPU_CHUNK));
        let needs = |context, kv: KvFormat| {
            let limits = limits(context, kv);
            let own = parts.iter().map(|part| ram_bytes(&self.cpu_memory(part, &limits)));
            own.sum::<usize>() + self.relay(parts, &limits).ram_bytes
        };
        let context = self.given_context().unwrap_or_else(|| {
            // KV takes what the experts leave. Where they do not all fit, it takes an eighth of their room.
            let experts = self.experts.bytes_of(self.given_ram_slots().unwrap_or(self.experts.total()));
            let base = needs(own.min(USEFUL_CONTEXT), kv);
            let room = budget.bytes.saturating_sub(base + self.least_park(budget.bytes));
            let most = base + room.saturating_sub(experts).max(room / 8);
            let most = most.min(budget.ceiling.saturating_sub(self.floor_bytes()));
            largest_context(own, |context| needs(context, kv) <= most).unwrap_or(own.min(PAGE_CELLS))
        });
        let fits = |context, kv| needs(context, kv) + self.floor_bytes() <= budget.ceiling;
        if !fits(context, kv) {
            let [needs, has] = [needs(context, kv) + self.floor_bytes(), budget.ceiling].map(mib);
            let why = format!("it needs {needs:.0} MiB of RAM, and {has:.0} are available");
            return Err(self.does_not_fit(context, why, fits));
        }
        let limits = limits(context, kv);
        let stages = parts.iter().map(|part| Placed::on_cpu(self.cpu_memory(part, &limits))).collect();
        Ok(Placement { limits, stages, as_vram: 0 })
    }

    /// Caps on VRAM hold without a GPU. These options ask for more than that.
    fn refuse_gpu_options(&self) -> Result<()> {
        let options = self.options;
        let cache = options.expert_cache.given();
        let asked = [
            cache
                .filter(|cache| !matches!(cache, ExpertCache::Slots(0) | ExpertCache::Share(Percent(0.0))))
                .map(|cache| format!("--expert-cache {cache}")),
            options.cpu_share.given().filter(|share| share.0 < 100.0).map(|share| format!("--cpu-share {share}")),
            options.kv_resident.filter(|cells| cells.0 > 0).map(|cells| format!("--kv-resident {cells}")),
            options.decode_step.given().map(|form| format!("--decode-step {form}")),
        ];
        if let Some(option) = asked.into_iter().flatten().next() {
            let why = self.machine.why_no_gpu();
            refuse!("{option} needs a GPU, and none is used: {why}");
        }
        Ok(())
    }

    /// One slot for each layer.
    fn floor_bytes(&self) -> usize {
        self.experts.bytes_of(self.experts.layers.len())
    }

    fn given_ram_slots(&self) -> Option<usize> {
        let by_size =
            self.options.resident_budget_gib.map(|gib| self.experts.slots_in((gib * (1u64 << 30) as f64) as usize));
        let by_cap =
            self.options.slots_per_layer().map(|cap| cap.min(self.experts.per_layer) * self.experts.layers.len());
        by_size.or(by_cap)
    }

    /// What checkpoints get even when experts are short of room: without a few, each turn is read from its start.
    fn least_park(&self, budget: usize) -> usize {
        self.options.park_mib.map_or((4 * self.state_bytes()).min(budget / 16), |mib| mib * MIB)
    }

    /// Each stage's expert slots: those that were asked for, or its share of what a budget leaves beside what is fixed.
    /// `in_vram` is as [`Placed::least_slots`]. What VRAM lacks comes first, and only then copies of what it holds.
    pub(super) fn ram_slots(
        &self,
        parts: &[Part],
        in_vram: &[Option<usize>],
        fixed: usize,
        budget: Budget,
    ) -> Vec<usize> {
        if let Some(cap) = self.options.slots_per_layer() {
            return parts
                .iter()
                .map(|Part { experts, .. }| cap.min(experts.per_layer) * experts.layers.len())
                .collect();
        }
        let given = self.options.resident_budget_gib.map(|gib| (gib * (1u64 << 30) as f64) as usize);
        let room = given.unwrap_or(budget.bytes.saturating_sub(fixed + self.least_park(budget.bytes)));
        let wants = |(part, &in_vram): (&Part, &Option<usize>)| {
            let [lacking, all] = [in_vram, in_vram.map(|_| 0)].map(|held| part.experts.bytes_of(part.lacks(held)));
            [lacking, all - lacking]
        };
        let wants: Vec<_> = parts.iter().zip(in_vram).map(wants).collect();
        let [lacking, copies] = [0, 1].map(|which| wants.iter().map(|own| own[which]).sum::<usize>());
        let bytes = |own: [usize; 2]| {
            share(room.min(lacking), own[0], lacking) + share(room.saturating_sub(lacking).min(copies), own[1], copies)
        };
        parts.iter().zip(wants).map(|(part, own)| part.experts.slots_in(bytes(own))).collect()
    }

    /// Shares what is left of the budget between expert slots and parked conversations. It gives the rows of the plan
    /// that belong to no stage, and the bytes for parking.
    pub(super) fn share_ram(
        &mut self,
        parts: &[Part],
        placement: &mut Placement,
        budget: Budget,
    ) -> Result<(Vec<MemoryPart>, usize)> {
        let relay = self.relay(parts, &placement.limits);
        let fixed = placement.stages.iter().map(|stage| ram_bytes(&stage.memory)).sum::<usize>() + relay.ram_bytes;
        let room = budget.bytes.saturating_sub(fixed);
        let (layers, total) = (self.experts.layers.len(), self.experts.total());
        let in_vram: Vec<_> = placement.stages.iter().map(|stage| stage.least_slots).collect();
        let (given, wanted) = (self.given_ram_slots(), self.ram_slots(parts, &in_vram, fixed, budget));
        let (mut slots, mut experts, mut on_disk, mut is_below_floor) = (0, 0, 0, false);
        for ((part, stage), wanted) in parts.iter().zip(&mut placement.stages).zip(wanted) {
            stage.ram_slots = stage.least_slots.map_or(0, |_| wanted.max(part.experts.layers.len()));
            let [in_vram, in_ram] = [stage.vram_slots, stage.ram_slots].map(|slots| part.experts.bytes_of(slots));
            stage.memory.push(MemoryPart::new("expert slots", in_vram, in_ram));
            (slots, experts) = (slots + stage.ram_slots, experts + in_ram);
            on_disk += part.experts.total().saturating_sub(stage.ram_slots + stage.vram_slots);
            is_below_floor |= wanted < stage.ram_slots;
        }

        let conversation = placement.limits.kv_pages * self.page_bytes(placement.limits.kv) + 8 * self.state_bytes();
        let derived = room.saturating_sub(experts).min(DEFAULT_PARK).min(4 * conversation);
        let park = self.options.park_mib.map_or(derived, |mib| mib * MIB);
        let [needs, has] =
            [fixed + experts + park, budget.bytes].map(|bytes| mib(bytes + self.program_bytes() + self.table_bytes()));
        let experts_given = given.is_some() && slots > layers;
        if (experts_given || self.options.park_mib.is_some()) && fixed + experts + park > budget.ceiling {
            let advice = if experts_given && fixed + self.floor_bytes() + park <= budget.ceiling {
                let most = self.experts.slots_in(budget.ceiling - fixed - park) / layers;
                format!("lower --resident-budget-gib or --cap (at most --cap {most} fits)")
            } else {
                let most = budget.ceiling.saturating_sub(fixed + experts) / MIB;
                format!("lower --park-mib (at most {most} fits)")
            };
            return Err(Error::DoesNotFit(format!(
                "{:.0} MiB of experts and {:.0} of parked conversations bring RAM to {needs:.0} MiB, and {:.0} are \
                 available; {advice}",
                mib(experts),
                mib(park),
                mib(budget.ceiling)
            )));
        }
        if is_below_floor {
            self.warnings.push(format!(
                "the RAM budget is below the floor of one expert slot a layer, so that is what RAM holds; the process \
                 needs {needs:.0} MiB"
            ));
        } else if needs > has {
            self.warnings.push(format!("the options need {needs:.0} MiB of RAM, beyond the budget of {has:.0}"));
        }
        if on_disk > 0 {
            self.notes.push(format!("{on_disk} of {total} experts stream from disk when the context is full"));
        }
        let shared = vec![
            relay,
            MemoryPart::new("n-gram table", 0, self.table_bytes()),
            MemoryPart::new("checkpoints and parked conversations", 0, park),
            MemoryPart::new("program and tokenizer", 0, self.program_bytes()),
        ];
        Ok((shared, park))
    }
}

pub(super) fn ram_bytes(memory: &[MemoryPart]) -> usize {
    memory.iter().map(|part| part.ram_bytes).sum()
}
