//! The plan as a function of the model, the options and the machine.

use super::cuts::{CUT_SECONDS, Part, slice_of};
use super::encoder::EncoderLayout;
use super::overlap::Overlap;
use super::{Drafting, Machine, MemoryPart, Plan, StagePlan, mib};
use crate::{Count, Device, Error, KvFormat, Options, Result};
use std::ops::Range;
use strata_models::Model;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{Limits, MAX_DECODE_ROWS, MAX_WINDOW, Op, Program, Slice};

/// A derived context is not cut below this for the sake of speed.
pub(super) const USEFUL_CONTEXT: usize = 4096;

/// The distance between checkpoints where every batch, however short, fetches most experts again.
const STREAMING_SPACING: usize = 1024;

/// The bytes of state that come off a GPU in about the time that it reads one token.
const STATE_BYTES_FOR_A_TOKEN: usize = 256 << 10;

/// A plan, with the same sizes as the backend and the scheduler take them.
pub(crate) struct Layout {
    pub(crate) plan: Plan,
    pub(crate) limits: Limits,
    pub(crate) stages: Vec<StageLayout>,
    pub(crate) overlap: Overlap,
    pub(crate) encoder: Option<EncoderLayout>,
    pub(crate) drafting: Drafting,
    pub(crate) park_bytes: usize,
    /// Whether some experts come over PCIe or from disk.
    pub(crate) streams: bool,
    /// The least distance between two checkpoints.
    pub(crate) checkpoint_spacing: usize,
    /// A guess at the time of a token, to weigh one choice of devices against another.
    pub(super) seconds: f64,
}

/// What one backend loads.
pub(crate) struct StageLayout {
    pub(crate) device: Device,
    /// What errors call it.
    pub(crate) name: String,
    pub(crate) slice: Slice,
    pub(crate) target: Target,
    pub(crate) ram_slots: usize,
}

/// The backend, and what only it is told.
pub(crate) enum Target {
    Cpu,
    Gpu { arena_bytes: usize, guest_bytes: usize, most_slots: usize, kv_vram_pages: usize },
}

/// The inputs of a plan, and what has been said about it so far.
pub(super) struct Planner<'a> {
    pub(super) model: &'a Model,
    /// The blocks to plan for, their program and their experts.
    pub(super) blocks: Range<usize>,
    pub(super) program: Program,
    pub(super) experts: ExpertTable,
    pub(super) options: &'a Options,
    pub(super) machine: &'a Machine,
    pub(super) sequences: usize,
    pub(super) threads: usize,
    drafting: Drafting,
    pub(super) notes: Vec<String>,
    pub(super) warnings: Vec<String>,
}

/// What the devices' part of the plan settles.
pub(super) struct Placement {
    pub(super) limits: Limits,
    pub(super) stages: Vec<Placed>,
    /// What integrated GPUs take of RAM.
    pub(super) as_vram: usize,
}

/// What is settled for one stage.
pub(super) struct Placed {
    pub(super) target: Target,
    pub(super) memory: Vec<MemoryPart>,
    /// Experts in VRAM when the context is full.
    pub(super) vram_slots: usize,
    /// Those that stay there while a prompt runs, or `None` if no expert ever needs a slot in RAM.
    pub(super) least_slots: Option<usize>,
    pub(super) ram_slots: usize,
}

impl Placed {
    pub(super) fn on_cpu(memory: Vec<MemoryPart>) -> Self {
        Self { target: Target::Cpu, memory, vram_slots: 0, least_slots: Some(0), ram_slots: 0 }
    }
}

impl MemoryPart {
    pub(super) fn new(name: &str, vram_bytes: usize, ram_bytes: usize) -> Self {
        Self { name: name.into(), vram_bytes, ram_bytes, stage_vram_bytes: Vec::new() }
    }
}

/// One row for each name among the stages' rows, with those of GPUs in their order, and then those of no stage.
fn join_rows(stages: &[Placed], shared: Vec<MemoryPart>) -> Vec<MemoryPart> {
    let mut order: Vec<_> = stages.iter().enumerate().collect();
    order.sort_by_key(|(_, stage)| matches!(stage.target, Target::Cpu));
    let own = order.into_iter().flat_map(|(index, stage)| stage.memory.iter().map(move |part| (index, part)));
    let mut rows = Vec::<MemoryPart>::new();
    for (stage, part) in own.chain(shared.iter().map(|part| (0, part))) {
        let index = rows.iter().position(|row| row.name == part.name).unwrap_or_else(|| {
            rows.push(MemoryPart { stage_vram_bytes: vec![0; stages.len()], ..MemoryPart::new(&part.name, 0, 0) });
            rows.len() - 1
        });
        rows[index].vram_bytes += part.vram_bytes;
        rows[index].ram_bytes += part.ram_bytes;
        rows[index].stage_vram_bytes[stage] += part.vram_bytes;
    }
    rows.retain(|row| row.vram_bytes + row.ram_bytes > 0);
    rows
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        model: &'a Model,
        blocks: Range<usize>,
        options: &'a Options,
        machine: &'a Machine,
    ) -> Result<Self> {
        let (sequences, program) = (options.parallel.unwrap_or(1), slice_of(model, &blocks)?.program);
        let unread = model.unread_keys.iter().map(|key| format!("the key `{key}` has no effect in this architecture"));
        Ok(Self {
            model,
            blocks,
            experts: ExpertTable::new(&program),
            program,
            options,
            machine,
            sequences,
            threads: options.threads.unwrap_or(machine.cores),
            drafting: Drafting::new(model, options, sequences)?,
            notes: Vec::new(),
            warnings: unread.collect(),
        })
    }

    /// The plan with a stage on each of these devices.
    pub(super) fn lay_out(mut self, devices: &[Device]) -> Result<Layout> {
        let (model, device, mut seats) = (self.model, Device::staged(devices)?, self.seats(devices)?);
        let encoder = model.vision.as_ref().map(|it| EncoderLayout::new(it, &mut seats, self.threads, self.sequences));
        if let Some(bytes) = seats.iter().map(|seat| seat.encoder.borrowed).find(|&bytes| bytes > 0) {
            self.notes.push(format!("the image encoder takes {:.0} MiB of VRAM, and only while it runs", mib(bytes)));
        }
        let (parts, (alone, _)) = (self.cut(&seats)?, self.ram_budget(0)?);
        let (has_gpu, earlier_notes) = (seats.iter().any(|seat| seat.gpu.is_some()), self.notes.len());
        let mut placement = if has_gpu { self.on_gpus(&parts)? } else { self.on_cpu(&parts, alone)? };
        let (budget, [notes, warnings]) = self.ram_budget(placement.as_vram)?;
        self.notes.splice(earlier_notes..earlier_notes, notes);
        self.warnings.extend(warnings);
        let (shared, park_bytes) = self.share_ram(&parts, &mut placement, budget)?;
        self.remark_on_context(placement.limits.context);
        self.remark_on_dense_model();

        let Placement { limits, stages: placed, .. } = placement;
        let (memory, page) = (join_rows(&placed, shared), self.page_bytes(limits.kv));
        let stages: Vec<_> = parts.iter().zip(&placed).map(|(part, placed)| self.stage_plan(part, placed)).collect();
        let sum = |of: fn(&StagePlan) -> usize| stages.iter().map(of).sum::<usize>();
        let (vram_slots, ram_slots) = (sum(|stage| stage.vram_expert_slots), sum(|stage| stage.ram_expert_slots));
        let streams = stages.iter().any(|stage| {
            stage.experts > if stage.device == Device::Cpu { stage.ram_expert_slots } else { stage.vram_expert_slots }
        });
        let checkpoint_spacing = match (streams, has_gpu) {
            (true, true) => STREAMING_SPACING,
            // A CPU reads tokens slowly enough that a batch's fixed cost is only that of the experts on disk.
            (true, false) => PAGE_CELLS.max(STREAMING_SPACING - STREAMING_SPACING * ram_slots / self.experts.total()),
            (false, true) => PAGE_CELLS.max(self.state_bytes() / STATE_BYTES_FOR_A_TOKEN),
            (false, false) => PAGE_CELLS,
        };
        let seconds: Vec<_> = parts.iter().map(|part| self.seconds(part)).collect();
        let cards: Vec<_> = devices.iter().filter(|&&device| device != Device::Cpu).collect();
        let share_a_card = (1..cards.len()).any(|card| cards[..card].iter().any(|other| other.is(*cards[card])));
        let overlap = Overlap::new(&seconds, limits.span, streams, share_a_card);
        let layouts = parts.into_iter().zip(placed).map(|(part, Placed { target, ram_slots, .. })| StageLayout {
            device: part.seat.device,
            name: self.name(&part),
            slice: part.slice,
            target,
            ram_slots,
        });
        let layouts = layouts.collect();
        let plan = Plan {
            format: "strata-plan/1",
            architecture: model.architecture.clone(),
            device,
            device_name: stages.iter().map(|stage| &*stage.device_name).collect::<Vec<_>>().join(", "),
            threads: self.threads,
            parallel: self.sequences,
            max_context: limits.context,
            kv: limits.kv,
            prefill: limits.chunk,
            prefill_span: limits.span,
            max_drafts: self.drafting.most,
            mtp: model.passes.draft.is_some(),
            image_max_tokens: model.vision.as_ref().map(|vision| *vision.tokens.end()),
            vram_mib: mib(memory.iter().map(|part| part.vram_bytes).sum()),
            ram_mib: mib(memory.iter().map(|part| part.ram_bytes).sum()),
            kv_mib: mib(limits.kv_pages * page + self.sequences * self.window_bytes()),
            experts: self.experts.total(),
            vram_expert_slots: vram_slots,
            ram_expert_slots: ram_slots,
            kv_bytes_per_token: page / PAGE_CELLS,
            weight_bytes_per_token: weight_bytes_per_token(&self.program).iter().sum(),
            stages,
            memory,
            notes: self.notes,
            warnings: self.warnings,
            ram_budget_bytes: budget.bytes,
        };
        let seconds = seconds.iter().sum::<f64>() + CUT_SECONDS * (devices.len() - 1) as f64;
        let (stages, drafting) = (layouts, self.drafting);
        Ok(Layout {
            plan,
            limits,
            stages,
            overlap,
            encoder,
            drafting,
            park_bytes,
            streams,
            checkpoint_spacing,
            seconds,
        })
    }

    fn device_name(&self, part: &Part) -> String {
        part.seat.gpu.as_ref().map_or(&self.machine.cpu, |gpu| &gpu.name).clone()
    }

    /// What errors call a stage.
    pub(super) fn name(&self, part: &Part) -> String {
        let Range { start, end } = part.blocks;
        format!("{} ({}, blocks {start} to {})", part.seat.device, self.device_name(part), end - 1)
    }

    fn stage_plan(&self, part: &Part, placed: &Placed) -> StagePlan {
        StagePlan {
            device: part.seat.device,
            device_name: self.device_name(part),
            first_block: part.blocks.start,
            blocks: part.blocks.len(),
            vram_mib: mib(placed.memory.iter().map(|part| part.vram_bytes).sum()),
            experts: part.experts.total(),
            vram_expert_slots: placed.vram_slots,
            ram_expert_slots: placed.ram_slots,
        }
    }

    fn remark_on_context(&mut self, context: usize) {
        let own = self.model.context;
        if context > own {
            self.warnings
                .push(format!("--max-context {context} exceeds the {own} tokens that the model was trained for"));
        } else if context < own && self.given_context().is_none() {
            self.notes.push(format!(
                "the context is {context} of the model's {own} tokens, to fit the memory; --max-context changes that, \
                 and a smaller --kv makes room"
            ));
        }
    }

    fn remark_on_dense_model(&mut self) {
        let options = self.options;
        let given = [
            ("--cap", options.slots_per_layer().is_some()),
            ("--resident-budget-gib", options.resident_budget_gib.is_some()),
            ("--cpu-share", options.cpu_share.given().is_some()),
            ("--decode-step", options.decode_step.given().is_some()),
            ("--expert-profile", options.expert_profile.is_some()),
        ];
        for (name, _) in given.into_iter().filter(|&(_, given)| given && self.experts.total() == 0) {
            self.warnings.push(format!("{name} has no effect, as the model has no routed experts"));
        }
    }

    pub(super) fn given_context(&self) -> Option<usize> {
        self.options.max_context.given().map(|&Count(tokens)| tokens)
    }

    pub(super) fn given_chunk(&self) -> Option<usize> {
        self.options.prefill.given().map(|&Count(rows)| rows)
    }

    pub(super) fn page_bytes(&self, kv: KvFormat) -> usize {
        PageLayout::new(&self.program, kv).bytes
    }

    /// No batch is longer than the context, so `chunk` is cut to it. Rows that see each other must fit one.
    pub(super) fn limits(&self, context: usize, kv: KvFormat, chunk: usize) -> Limits {
        let mutual = self.model.vision.as_ref().filter(|vision| vision.is_mutual());
        let least = mutual.map_or(0, |vision| vision.tile_tokens.next_multiple_of(PAGE_CELLS));
        let chunk = chunk.max(least).min(context.next_multiple_of(PAGE_CELLS));
        Limits {
            sequences: self.sequences,
            context,
            kv,
            kv_pages: self.sequences * context.div_ceil(PAGE_CELLS),
            chunk,
            span: chunk,
            decode_rows: (self.sequences * (self.drafting.most + 1)).clamp(MAX_WINDOW, MAX_DECODE_ROWS),
        }
    }

    /// The refusal of `context`, given why, and a test of what fits.
    pub(super) fn does_not_fit(&self, context: usize, why: String, fits: impl Fn(usize, KvFormat) -> bool) -> Error {
        let kv = self.options.kv;
        let Some(largest) = largest_context(context, |context| fits(context, kv)) else {
            return Error::DoesNotFit(format!("the model does not fit with any context: {why}"));
        };
        let formats = KvFormat::ALL.into_iter().filter(|&kv| fits(context, kv)).map(KvFormat::name);
        let formats = match formats.collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => format!("no KV format holds {context}"),
            names => format!("{context} fits with --kv {names}"),
        };
        Error::DoesNotFit(format!(
            "a context of {context} with --kv {kv} does not fit: {why}. The largest that fits is --max-context \
             {largest}; {formats}"
        ))
    }
}

/// The largest context up to `most` that fits: `most` itself, or whole pages.
pub(super) fn largest_context(most: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    if fits(most) {
        return Some(most);
    }
    let (mut fitting, mut too_many) = (0, most.div_ceil(PAGE_CELLS));
    while too_many - fitting > 1 {
        let pages = fitting.midpoint(too_many);
        *(if fits(pages * PAGE_CELLS) { &mut fitting } else { &mut too_many }) = pages;
    }
    (fitting > 0).then_some(fitting * PAGE_CELLS)
}

/// What a token reads without drafts: of the weights that every token does, and of routed experts.
pub(crate) fn weight_bytes_per_token(program: &Program) -> [usize; 2] {
    let stage = &program.stages[0];
    let always = stage.ops().flat_map(Op::matrices).chain(stage.head.iter().map(|head| &head.matrix));
    let routed = stage.ops().filter_map(|op| match op {
        Op::Experts(op) => Some(op.router.used * op.stacks().map(|stack| stack.matrix(0).bytes()).sum::<usize>()),
        _ => None,
    });
    [always.map(|matrix| matrix.bytes()).sum(), routed.sum()]
}
