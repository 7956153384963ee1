//! Opening the backends that a plan names.

use crate::devices::Found;
use crate::pipeline::{Pipeline, Stage, blame};
use crate::plan::{Layout, StageLayout, Target};
use crate::{DecodeStep, Options, Result};
use std::sync::Arc;
use strata_cpu::{Cores, Isa};
use strata_experts::ProfileFile;
use strata_gpu::StepForm;
use strata_models::Model;
use strata_ops::{Backend, Error};

fn gpu<'a>(found: &'a Found, stage: &StageLayout) -> strata_ops::Result<&'a Arc<dyn strata_gpu::Device>> {
    let mut named = found.iter().filter(|(name, _)| name.is(stage.device));
    named.find_map(|(_, gpu)| gpu.as_ref().ok()).ok_or_else(|| Error::Refused(format!("{} is not there", stage.device)))
}

/// A backend that starts once all have been loaded.
type Loaded = Box<dyn FnOnce() -> Box<dyn Backend>>;

/// The backend of the model's blocks.
pub(crate) fn open(model: &Model, layout: &Layout, options: &Options, found: &Found) -> Result<Box<dyn Backend>> {
    let cores = Cores::new(layout.plan.threads, Isa::detect()?)?;
    let load = |stage| load(stage, layout, options, cores.clone(), found);
    if let [only] = &layout.stages[..] {
        return Ok(load(only)?());
    }
    let loaded = layout.stages.iter().map(|stage| load(stage).map_err(blame(&stage.name)));
    let loaded = loaded.collect::<strata_ops::Result<Vec<_>>>()?;
    let stages = layout
        .stages
        .iter()
        .zip(loaded)
        .zip(1..)
        .map(|((stage, start), number)| Stage::new(stage, &layout.limits, start(), number < layout.stages.len()));
    Ok(Box::new(Pipeline::new(stages.collect(), model.passes.main)?))
}

fn load(
    stage: &StageLayout,
    layout: &Layout,
    options: &Options,
    cores: Cores,
    found: &Found,
) -> strata_ops::Result<Loaded> {
    let (program, limits, ram_slots) = (&stage.slice.program, &layout.limits, stage.ram_slots);
    let (threads, isa, kv_whole) = (layout.plan.threads, Isa::detect()?, options.kv_whole);
    let profile = options.expert_profile.as_ref().filter(|_| program.ops().any(|op| op.experts().is_some()));
    let expert_profile = profile.map(|path| ProfileFile {
        path: strata_system::expand_home(path),
        earlier_layers: stage.slice.earlier_experts,
    });
    Ok(match stage.target {
        Target::Cpu => {
            let options = strata_cpu::Options { threads, isa, ram_slots, kv_whole, expert_profile };
            let backend = strata_cpu::open_on(cores, program, limits, &options)?;
            Box::new(|| backend)
        }
        Target::Gpu { arena_bytes, guest_bytes, most_slots, kv_vram_pages } => {
            let options = strata_gpu::Options {
                arena_bytes,
                guest_bytes,
                vram_slots: most_slots,
                ram_slots,
                pin_experts: std::env::var_os("STRATA_NO_PINNING").is_none(),
                kv_vram_pages,
                kv_whole,
                cpu_share: options.cpu_share.given().map(|share| (share.0 / 100.0) as f32),
                // A share that suits one row would give the CPU far too many of a prompt's.
                prompt_share: options.cpu_share.given().filter(|share| share.0 == 0.0).map(|_| 0.0),
                step_form: options.decode_step.given().map(|form| match form {
                    DecodeStep::Whole => StepForm::Whole,
                    DecodeStep::Cut => StepForm::Cut,
                }),
                threads,
                isa,
                expert_profile,
            };
            let loaded = strata_gpu::load(gpu(found, stage)?, cores, program, limits, &options)?;
            Box::new(|| loaded.start())
        }
    })
}
