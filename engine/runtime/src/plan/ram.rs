//! The plan of RAM: the process's budget, all of a run on the CPU, and the experts and conversations that RAM holds.

use super::planner::{Placement, Planner, Target, USEFUL_CONTEXT, largest_context};
use super::{MIB, MemoryPart, mib};
use crate::error::refuse;
use crate::{Error, ExpertCache, KvFormat, Percent, PleIo, Result};
use strata_experts::StoreOptions;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Cells, DELTA_HEAD, DELTA_TAPS, Limits, MAX_WINDOW, RingSpec};

const GB: f64 = 1e9;
const CPU_CHUNK: usize = 512;
const DEFAULT_PARK: usize = 4096 * MIB;

/// The share of available RAM that is taken unasked.
const AVAILABLE_SHARE: f64 = 0.88;

/// What the process may take of RAM.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// What it should stay within, besides the program itself and a loaded n-gram table.
    pub(super) bytes: usize,
    /// What the machine can give at all, besides that table.
    ceiling: usize,
}

impl Planner<'_> {
    pub(super) fn ram_budget(&mut self) -> Result<Budget> {
        let (ceiling, limit) = match self.machine.room {
            Some(room) if room < self.machine.available => {
                (room, format!("that {} leaves", strata_system::MEMORY_LIMIT))
            }
            _ => (self.machine.available, "available".into()),
        };
        let given = match (self.options.ram_gb, self.machine.ram_gb.as_deref().map(str::trim)) {
            (Some(gb), _) => Some((format!("--ram-gb {gb}"), Some(gb))),
            (None, Some(text)) if !text.is_empty() => Some((format!("RAM_GB={text}"), text.parse().ok())),
            _ => None,
        };
        let bytes = match given {
            Some((name, Some(gb))) if gb.is_finite() && gb > 0.0 => {
                if gb * GB > ceiling as f64 {
                    self.warnings.push(format!("{name} is more than the {:.1} GB {limit}", ceiling as f64 / GB));
                }
                (gb * GB) as usize
            }
            given => {
                if let Some((name, _)) = given {
                    self.warnings.push(format!("{name} is not a positive number, so the RAM budget is automatic"));
                }
                let bytes = self.program_bytes() + (ceiling as f64 * AVAILABLE_SHARE) as usize;
                self.notes.push(format!(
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
        if let (Some(ngrams), 0) = (&self.model.ngrams, table) {
            let (size, mode) = (mib(ngrams.table.bytes()), self.options.ple_io.unwrap_or_default());
            self.notes.push(format!("the n-gram table of {size:.0} MiB stays in the file, with --ple-io {mode}"));
        }
        Ok(Budget { bytes: bytes.saturating_sub(self.program_bytes() + table), ceiling: ceiling - table })
    }

    /// The n-gram table, if it was asked for in RAM.
    fn table_bytes(&self) -> usize {
        let loaded = self.model.ngrams.as_ref().filter(|_| self.options.ple_io == Some(PleIo::Ram));
        loaded.map_or(0, |ngrams| ngrams.table.bytes())
    }

    /// Code, stacks, the header, the tokenizer, rows of logits, and a state on its way to a checkpoint.
    fn program_bytes(&self) -> usize {
        24 * MIB + 160 * self.model.vocabulary + self.state_bytes()
    }

    /// About the size of a saved state: with its convolution's rows, the log of its drafts, and the windows of KV.
    pub(super) fn state_bytes(&self) -> usize {
        let program = &self.model.program;
        let states = program.states.iter().map(|state| {
            state.value_heads * DELTA_HEAD * DELTA_HEAD + (DELTA_TAPS + 2 * MAX_WINDOW) * state.channels()
        });
        size_of::<f32>() * states.chain(program.rings.iter().map(|ring| ring.rows() * ring.width)).sum::<usize>()
            + self.window_bytes()
    }

    /// The KV of one sequence that is in no page.
    pub(super) fn window_bytes(&self) -> usize {
        let windows = self.model.program.caches.iter().map(|cache| match cache.cells {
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

    fn cpu_memory(&self, limits: &Limits) -> Vec<MemoryPart> {
        let footprint = strata_cpu::footprint(&self.model.program, limits, self.threads);
        let store = StoreOptions { threads: self.threads, ..StoreOptions::default() };
        vec![
            MemoryPart::new(self.weights_name(), 0, footprint.weights),
            MemoryPart::new(self.state_name(), 0, footprint.state),
            MemoryPart::new("scratch", 0, footprint.scratch + strata_experts::overhead_bytes(&self.experts, &store)),
            MemoryPart::new("KV cache", 0, limits.kv_pages * self.page_bytes(limits.kv)),
            self.encoder.clone(),
        ]
    }

    pub(super) fn on_cpu(&mut self, budget: Budget) -> Result<Placement> {
        self.refuse_gpu_options()?;
        let (own, kv) = (self.model.context, self.options.kv);
        let limits = |context, kv| self.limits(context, kv, self.given_chunk().unwrap_or(CPU_CHUNK));
        let needs = |context, kv: KvFormat| ram_bytes(&self.cpu_memory(&limits(context, kv)));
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
        Ok(Placement {
            memory: self.cpu_memory(&limits),
            limits,
            target: Target::Cpu,
            vram_slots: 0,
            all_in_vram: false,
        })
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

    /// The expert slots that were asked for, or that a budget leaves beside what is fixed.
    pub(super) fn ram_slots(&self, fixed: usize, budget: Budget) -> usize {
        let room = budget.bytes.saturating_sub(fixed + self.least_park(budget.bytes));
        self.given_ram_slots().unwrap_or(self.experts.slots_in(room))
    }

    /// Shares what is left of the budget between expert slots and parked conversations, and returns how much each has.
    pub(super) fn share_ram(&mut self, placement: &mut Placement, budget: Budget) -> Result<(usize, usize)> {
        let fixed = ram_bytes(&placement.memory);
        let room = budget.bytes.saturating_sub(fixed);
        let (layers, total) = (self.experts.layers.len(), self.experts.total());
        let given = self.given_ram_slots();
        let wanted = self.ram_slots(fixed, budget);
        let slots = if placement.all_in_vram { 0 } else { wanted.max(layers) };
        let experts = self.experts.bytes_of(slots);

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
        if wanted < slots {
            self.warnings.push(format!(
                "the RAM budget is below the floor of one expert slot a layer, so that is what RAM holds; the process \
                 needs {needs:.0} MiB"
            ));
        } else if needs > has {
            self.warnings.push(format!("the options need {needs:.0} MiB of RAM, beyond the budget of {has:.0}"));
        }
        if let Some(on_disk @ 1..) = total.checked_sub(slots + placement.vram_slots) {
            self.notes.push(format!("{on_disk} of {total} experts stream from disk when the context is full"));
        }
        placement.memory.extend([
            MemoryPart::new("expert slots", self.experts.bytes_of(placement.vram_slots), experts),
            MemoryPart::new("n-gram table", 0, self.table_bytes()),
            MemoryPart::new("checkpoints and parked conversations", 0, park),
            MemoryPart::new("program and tokenizer", 0, self.program_bytes()),
        ]);
        Ok((slots, park))
    }
}

fn ram_bytes(memory: &[MemoryPart]) -> usize {
    memory.iter().map(|part| part.ram_bytes).sum()
}
