//! The plan as a function of the model, the options and the machine.

use super::encoder::EncoderLayout;
use super::{Drafting, Machine, MemoryPart, Plan, mib};
use crate::error::refuse;
use crate::{Count, Device, Error, KvFormat, Options, Result};
use strata_gpu::Gpu;
use strata_models::Model;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{PAGE_CELLS, PageLayout};
use strata_ops::{Limits, MAX_DECODE_ROWS, MAX_WINDOW, Op};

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
    pub(crate) target: Target,
    pub(crate) encoder: Option<EncoderLayout>,
    pub(crate) drafting: Drafting,
    pub(crate) park_bytes: usize,
    /// Whether some experts come over PCIe or from disk.
    pub(crate) streams: bool,
    /// The least distance between two checkpoints.
    pub(crate) checkpoint_spacing: usize,
}

/// The backend, and what only it is told.
pub(crate) enum Target {
    Cpu,
    Gpu { arena_bytes: usize, most_slots: usize, kv_vram_pages: usize },
}

/// The inputs of a plan, and what has been said about it so far.
pub(super) struct Planner<'a> {
    pub(super) model: &'a Model,
    pub(super) options: &'a Options,
    pub(super) machine: &'a Machine,
    pub(super) experts: ExpertTable,
    pub(super) sequences: usize,
    pub(super) threads: usize,
    drafting: Drafting,
    /// What the encoder of images takes.
    pub(super) encoder: MemoryPart,
    pub(super) notes: Vec<String>,
    pub(super) warnings: Vec<String>,
}

/// What a device's part of the plan settles.
pub(super) struct Placement {
    pub(super) limits: Limits,
    pub(super) target: Target,
    pub(super) memory: Vec<MemoryPart>,
    /// Experts in VRAM when the context is full.
    pub(super) vram_slots: usize,
    /// Whether no expert ever needs a slot in RAM.
    pub(super) all_in_vram: bool,
}

impl MemoryPart {
    pub(super) fn new(name: &str, vram_bytes: usize, ram_bytes: usize) -> Self {
        Self { name: name.into(), vram_bytes, ram_bytes }
    }
}

impl Layout {
    pub(crate) fn new(model: &Model, options: &Options, machine: &Machine) -> Result<Self> {
        let sequences = options.parallel.unwrap_or(1);
        let mut planner = Planner {
            model,
            options,
            machine,
            experts: ExpertTable::new(&model.program),
            sequences,
            threads: options.threads.unwrap_or(machine.cores),
            drafting: Drafting::new(model, options, sequences)?,
            encoder: MemoryPart::new("image encoder, with its workspace", 0, 0),
            notes: Vec::new(),
            warnings: model
                .unread_keys
                .iter()
                .map(|key| format!("the key `{key}` has no effect in this architecture"))
                .collect(),
        };
        let (device, gpu) = planner.choose_gpu()?;
        let encoder = model.vision.as_ref().map(|it| EncoderLayout::new(it, gpu.as_ref(), planner.threads, sequences));
        if let Some(encoder) = &encoder {
            (planner.encoder.vram_bytes, planner.encoder.ram_bytes) = (encoder.vram_bytes, encoder.ram_bytes);
        }
        let budget = planner.ram_budget()?;
        let mut placement = match &gpu {
            Some(gpu) => planner.on_gpu(gpu, budget)?,
            None => planner.on_cpu(budget)?,
        };
        let (ram_expert_slots, park_bytes) = planner.share_ram(&mut placement, budget)?;
        planner.remark_on_context(placement.limits.context);
        planner.remark_on_dense_model();

        let Placement { limits, target, mut memory, vram_slots, .. } = placement;
        memory.retain(|part| part.vram_bytes + part.ram_bytes > 0);
        let page = planner.page_bytes(limits.kv);
        let streams = planner.experts.total() > if gpu.is_some() { vram_slots } else { ram_expert_slots };
        let checkpoint_spacing = match (streams, &gpu) {
            (true, Some(_)) => STREAMING_SPACING,
            // A CPU reads tokens slowly enough that a batch's fixed cost is only that of the experts on disk.
            (true, None) => {
                PAGE_CELLS.max(STREAMING_SPACING - STREAMING_SPACING * ram_expert_slots / planner.experts.total())
            }
            (false, Some(_)) => PAGE_CELLS.max(planner.state_bytes() / STATE_BYTES_FOR_A_TOKEN),
            (false, None) => PAGE_CELLS,
        };
        let plan = Plan {
            format: "strata-plan/1",
            architecture: model.architecture.clone(),
            device,
            device_name: gpu.map_or_else(|| machine.cpu.clone(), |gpu| gpu.name),
            threads: planner.threads,
            parallel: sequences,
            max_context: limits.context,
            kv: limits.kv,
            prefill: limits.chunk,
            prefill_span: limits.span,
            max_drafts: planner.drafting.most,
            mtp: model.passes.draft.is_some(),
            image_max_tokens: model.vision.as_ref().map(|vision| *vision.tokens.end()),
            vram_mib: mib(memory.iter().map(|part| part.vram_bytes).sum()),
            ram_mib: mib(memory.iter().map(|part| part.ram_bytes).sum()),
            kv_mib: mib(limits.kv_pages * page + sequences * planner.window_bytes()),
            experts: planner.experts.total(),
            vram_expert_slots: vram_slots,
            ram_expert_slots,
            kv_bytes_per_token: page / PAGE_CELLS,
            weight_bytes_per_token: weight_bytes_per_token(model),
            memory,
            notes: planner.notes,
            warnings: planner.warnings,
            ram_budget_bytes: budget.bytes,
        };
        Ok(Self { plan, limits, target, encoder, drafting: planner.drafting, park_bytes, streams, checkpoint_spacing })
    }
}

impl Planner<'_> {
    fn choose_gpu(&mut self) -> Result<(Device, Option<Gpu>)> {
        let why = self.machine.why_no_gpu();
        match (self.options.device, self.machine.usable().next(), self.options.vram_budget_mib) {
            (Device::Cpu, ..) => Ok((Device::Cpu, None)),
            (Device::Auto, Some((name, gpu)), _) => {
                let name = if name.index() == 0 { name.kind() } else { name };
                self.notes.push(format!("the device is {name}, as {} is there", gpu.name));
                Ok((name, Some(gpu.clone())))
            }
            (Device::Auto, None, _) => {
                self.notes.push(format!("the device is cpu: {why}"));
                Ok((Device::Cpu, None))
            }
            (name, Some((_, gpu)), _) => Ok((name, Some(gpu.clone()))),
            (name, None, Some(budget)) => {
                self.warnings.push(format!("this plan assumes a GPU of {budget} MiB, and cannot run here: {why}"));
                Ok((name, Some(Gpu::assumed(budget * super::MIB))))
            }
            (name, None, None) => refuse!("--device {name} cannot be used: {why}"),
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
        PageLayout::new(&self.model.program, kv).bytes
    }

    /// No batch is longer than the context, so `chunk` is cut to it.
    pub(super) fn limits(&self, context: usize, kv: KvFormat, chunk: usize) -> Limits {
        let chunk = chunk.min(context.next_multiple_of(PAGE_CELLS));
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

fn weight_bytes_per_token(model: &Model) -> usize {
    let stage = &model.program[model.passes.main];
    let always = stage.ops().flat_map(Op::matrices).chain(stage.head.iter().map(|head| &head.matrix));
    let routed = stage.ops().filter_map(|op| match op {
        Op::Experts(op) => {
            Some(op.router.used * [&op.gate, &op.up, &op.down].map(|s| s.matrix(0).bytes()).iter().sum::<usize>())
        }
        _ => None,
    });
    always.map(|matrix| matrix.bytes()).chain(routed).sum()
}
