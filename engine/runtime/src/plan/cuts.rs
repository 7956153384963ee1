//! The stages of a plan: each one's device, its VRAM and its blocks.

use super::encoder::EncoderNeeds;
use super::planner::Planner;
use super::{MIB, mib, weight_bytes_per_token};
use crate::error::refuse;
use crate::{Device, ExpertCache, PerStage, Percent, Result};
use std::collections::HashMap;
use std::ops::Range;
use strata_gpu::Gpu;
use strata_ops::Slice;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};

const DEFAULT_RESERVE_MIB: usize = 512;

/// Bytes a second: of a desktop's RAM, and of the misses that PCIe and the CPU resolve together.
const RAM_RATE: f64 = 50e9;
const MISS_RATE: f64 = 30e9;

/// The share of its bandwidth that a GPU reaches in decode.
const EFFICIENCY: f64 = 0.6;

/// With the share `r` of its experts in VRAM, a trained model misses about `(1 − r)` to this power.
const MISS_POWER: f64 = 2.5;

/// The time from the end of a step on one stage to its start on the next.
pub(super) const CUT_SECONDS: f64 = 50e-6;

/// The tokens of the conversation for which cuts are weighed.
const USUAL_CONTEXT: usize = 16384;

/// A device, with what a stage may take of it.
#[derive(Clone)]
pub(super) struct Seat {
    pub(super) device: Device,
    pub(super) gpu: Option<Gpu>,
    pub(super) vram: usize,
    /// What the encoder of images takes here.
    pub(super) encoder: EncoderNeeds,
}

/// A stage.
pub(super) struct Part {
    pub(super) seat: Seat,
    pub(super) blocks: Range<usize>,
    pub(super) slice: Slice,
    pub(super) experts: ExpertTable,
    /// Its share of `--expert-cache`.
    pub(super) given_slots: Option<usize>,
}

impl Part {
    pub(super) fn most_slots(&self) -> usize {
        self.given_slots.unwrap_or(self.experts.total())
    }
}

/// What is wrong with some stages, the worst first: the VRAM that they lack to run at all and to read prompts briskly,
/// and a token's time. The lacks are squared, so that sharing one among the cards counts as a gain.
type Cost = [f64; 3];

impl Planner<'_> {
    pub(super) fn seats(&mut self, devices: &[Device]) -> Result<Vec<Seat>> {
        let options = self.options;
        for (name, given) in [("layers", &options.layers), ("stage-vram-mib", &options.stage_vram_mib)] {
            if let Some(given) = given.as_ref().filter(|given| given.0.len() != devices.len()) {
                refuse!("--{name} {given} is not for {} devices", devices.len());
            }
        }
        let asked = |stage: usize| options.stage_vram_mib.as_ref().map(|mib| mib.0[stage]);
        let mut seats: Vec<_> = devices.iter().map(|&device| Seat::of_cpu(device)).collect();
        for (first, &device) in devices.iter().enumerate().filter(|&(_, &device)| device != Device::Cpu) {
            let stages: Vec<_> = (0..devices.len()).filter(|&stage| devices[stage].is(device)).collect();
            if stages[0] != first {
                continue;
            }
            let of_stages: Option<usize> = stages.iter().map(|&stage| asked(stage)).sum();
            let budgets = [("--vram-budget-mib", options.vram_budget_mib), ("--stage-vram-mib", of_stages)];
            let budget = budgets.into_iter().filter_map(|(name, mib)| Some((mib?, name))).min();
            let gpu = self.gpu(device, budget.map(|(mib, _)| mib))?;
            let of_card = if devices.len() > 1 { format!(" of {device}") } else { String::new() };
            let vram = self.vram_budget(&gpu, budget, &of_card);
            for &stage in &stages {
                let (own, all) = asked(stage).zip(of_stages).unwrap_or((1, stages.len()));
                (seats[stage].gpu, seats[stage].vram) = (Some(gpu.clone()), share(vram, own, all));
            }
        }
        Ok(seats)
    }

    fn gpu(&mut self, device: Device, budget: Option<usize>) -> Result<Gpu> {
        let found = self.machine.gpus.iter().find(|(name, _)| name.is(device)).map(|(_, gpu)| gpu.clone());
        match (found.unwrap_or_else(|| Err("there is no such GPU".into())), budget) {
            // Its driver offers RAM whether or not that is free, and the rest of the process needs some too.
            (Ok(gpu), _) if gpu.integrated => {
                Ok(Gpu { free_bytes: gpu.free_bytes.min(self.machine.available / 4 * 3), ..gpu })
            }
            (Ok(gpu), _) => Ok(gpu),
            (Err(why), Some(budget)) => {
                self.warnings.push(format!("this plan assumes a GPU of {budget} MiB, and cannot run here: {why}"));
                Ok(Gpu::assumed(budget * MIB))
            }
            (Err(why), None) => refuse!("--device {device} cannot be used: {why}"),
        }
    }

    /// What the process may take of a card, given the MiB that an option allows.
    fn vram_budget(&mut self, gpu: &Gpu, budget: Option<(usize, &str)>, of_card: &str) -> usize {
        let reserve = self.options.vram_reserve_mib.unwrap_or(if budget.is_some() { 0 } else { DEFAULT_RESERVE_MIB });
        let free = gpu.free_bytes.saturating_sub(reserve * MIB);
        let why = format!("{:.0} MiB are free, and {reserve} are left to other programs", mib(gpu.free_bytes));
        match budget {
            Some((budget, _)) if budget * MIB <= free => return budget * MIB,
            Some((budget, name)) => {
                self.warnings.push(format!("not all of {name} {budget}{of_card} can be had: {why}"))
            }
            None => self.notes.push(format!("the VRAM budget{of_card} is {:.0} MiB: {why}", mib(free))),
        }
        free
    }

    /// Gives each seat its blocks.
    pub(super) fn cut(&mut self, seats: &[Seat]) -> Result<Vec<Part>> {
        let blocks = self.blocks.len();
        let counts = match &self.options.layers {
            Some(layers @ PerStage(counts)) => match counts.iter().sum::<usize>() {
                sum if sum == blocks => counts.clone(),
                sum => refuse!("--layers {layers} makes {sum} blocks, but there are {blocks}"),
            },
            None if seats.len() > blocks => refuse!("{} devices are too many for {blocks} blocks", seats.len()),
            None if seats.len() == 1 => vec![blocks],
            None => self.best_counts(seats)?,
        };
        let parts = seats.iter().zip(self.ranges(&counts)).map(|(seat, blocks)| self.part(seat, blocks));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let total: usize = parts.iter().filter(|part| part.seat.gpu.is_some()).map(|part| part.experts.total()).sum();
        if let Some(mut slots) = self.given_vram_slots(total).filter(|_| seats.iter().any(|seat| seat.gpu.is_some())) {
            if slots > total {
                let whose = if total == self.experts.total() { "model's" } else { "GPUs'" };
                self.warnings.push(format!("--expert-cache {slots} is more than the {whose} {total} routed experts"));
            }
            let mut left = total;
            for part in parts.iter_mut().filter(|part| part.seat.gpu.is_some()) {
                let own = share(slots.min(left), part.experts.total(), left);
                (part.given_slots, slots, left) = (Some(own), slots - own, left - part.experts.total());
            }
        }
        Ok(parts)
    }

    fn given_vram_slots(&self, total: usize) -> Option<usize> {
        self.options.expert_cache.given().map(|cache| match *cache {
            ExpertCache::Slots(slots) => slots,
            ExpertCache::Share(Percent(share)) => (total as f64 * share / 100.0).round() as usize,
        })
    }

    fn ranges(&self, counts: &[usize]) -> Vec<Range<usize>> {
        let mut end = self.blocks.start;
        let range = |&count: &usize| {
            end += count;
            end - count..end
        };
        counts.iter().map(range).collect()
    }

    fn part(&self, seat: &Seat, blocks: Range<usize>) -> Result<Part> {
        let slice = slice_of(self.model, &blocks)?;
        let (experts, all) = (ExpertTable::new(&slice.program), self.experts.total());
        let given_slots = self.given_vram_slots(all).map(|slots| share(slots.min(all), experts.total(), all));
        Ok(Part { seat: seat.clone(), blocks, slice, experts, given_slots })
    }

    /// Starts with blocks in proportion to VRAM, and moves some from one stage to another for as long as that helps.
    fn best_counts(&self, seats: &[Seat]) -> Result<Vec<usize>> {
        let (mut spare, mut weight) = (self.blocks.len() - seats.len(), seats.iter().map(|seat| seat.vram + 1).sum());
        let in_proportion = |seat: &Seat| {
            let own = share(spare, seat.vram + 1, weight);
            (spare, weight) = (spare - own, weight - seat.vram - 1);
            1 + own
        };
        let mut counts: Vec<_> = seats.iter().map(in_proportion).collect();
        let mut known = HashMap::new();
        let mut cost = |counts: &[usize]| -> Result<Cost> {
            let mut all = [0.0; 3];
            for (stage, blocks) in self.ranges(counts).into_iter().enumerate() {
                let key = (stage, blocks.clone());
                let own = known
                    .get(&key)
                    .map_or_else(|| self.part(&seats[stage], blocks).map(|it| self.cost(&it)), |&it| Ok(it))?;
                known.insert(key, own);
                all.iter_mut().zip(own).for_each(|(all, own)| *all += own);
            }
            Ok(all)
        };
        let mut best = cost(&counts)?;
        let pairs = || (0..seats.len()).flat_map(|from| (0..seats.len()).map(move |to| (from, to)));
        loop {
            let before = best;
            for moved in [8, 4, 2, 1] {
                for (from, to) in pairs().filter(|(from, to)| from != to) {
                    while counts[from] > moved {
                        let mut other = counts.clone();
                        (other[from], other[to]) = (other[from] - moved, other[to] + moved);
                        let [lack, slack, seconds] = cost(&other)?;
                        // Sums in another order differ a little.
                        if [lack, slack, seconds * (1.0 + 1e-6)] >= best {
                            break;
                        }
                        (counts, best) = (other, [lack, slack, seconds]);
                    }
                }
            }
            if best == before {
                return Ok(counts);
            }
        }
    }

    fn cost(&self, part: &Part) -> Cost {
        let [lack, slack] = self.vram_lacks(part).map(|bytes| mib(bytes).powi(2));
        [lack, slack, self.seconds(part)]
    }

    /// A guess at the time that a stage takes for a token, by the bytes that it reads and where they lie.
    pub(super) fn seconds(&self, part: &Part) -> f64 {
        let (program, kv) = (&part.slice.program, self.options.kv);
        let context = self.given_context().unwrap_or(self.model.context);
        let [dense, routed] = weight_bytes_per_token(program).map(|bytes| bytes as f64);
        let cells = (context.min(USUAL_CONTEXT).div_ceil(PAGE_CELLS) * PageLayout::new(program, kv).bytes) as f64;
        let Some(gpu) = &part.seat.gpu else { return (dense + routed + cells) / RAM_RATE };
        let held =
            self.vram_slots_beside(part, if self.options.kv_whole { context } else { context.min(USUAL_CONTEXT) });
        let misses = (1.0 - held as f64 / part.experts.total().max(1) as f64).powf(MISS_POWER);
        (dense + routed + cells) / (EFFICIENCY * gpu.bandwidth) + routed * misses / MISS_RATE
    }
}

impl Seat {
    fn of_cpu(device: Device) -> Self {
        Self { device, gpu: None, vram: 0, encoder: EncoderNeeds::default() }
    }
}

/// Some of a model's blocks. What follows the last goes with it.
pub(super) fn slice_of(model: &strata_models::Model, blocks: &Range<usize>) -> Result<Slice> {
    let all = model.program[model.passes.main].layers.len();
    Ok(model.program.slice(blocks.start..if blocks.end == model.passes.blocks { all } else { blocks.end })?)
}

/// The share `own / all` of an amount, rounded down.
pub(super) fn share(amount: usize, own: usize, all: usize) -> usize {
    (amount as u128 * own as u128).checked_div(all as u128).unwrap_or(0) as usize
}
