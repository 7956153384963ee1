//! Opening the backends that a plan names.

use crate::devices::Found;
use crate::images::Encoder;
use crate::plan::{Layout, Target};
use crate::{DecodeStep, Error, Options, Result};
use std::sync::Arc;
use strata_cpu::Isa;
use strata_gpu::StepForm;
use strata_models::Model;
use strata_ops::{Backend, Program};

fn device<'a>(found: &'a Found, layout: &Layout) -> Result<&'a Arc<dyn strata_gpu::Device>> {
    let name = layout.plan.device;
    let mut named = found.iter().filter(|(own, _)| (own.kind(), own.index()) == (name.kind(), name.index()));
    named.find_map(|(_, gpu)| gpu.as_ref().ok()).ok_or_else(|| Error::Refused(format!("{name} was not found")))
}

pub(crate) fn open(program: &Program, layout: &Layout, options: &Options, gpu: &Found) -> Result<Box<dyn Backend>> {
    let (threads, ram_slots, isa) = (layout.plan.threads, layout.plan.ram_expert_slots, Isa::detect()?);
    let (kv_whole, expert_profile) =
        (options.kv_whole, options.expert_profile.as_ref().map(strata_system::expand_home));
    Ok(match layout.target {
        Target::Cpu => {
            let options = strata_cpu::Options { threads, isa, ram_slots, kv_whole, expert_profile };
            strata_cpu::open(program, &layout.limits, &options)?
        }
        Target::Gpu { arena_bytes, most_slots, kv_vram_pages } => {
            let options = strata_gpu::Options {
                arena_bytes,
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
            strata_gpu::open(device(gpu, layout)?, program, &layout.limits, &options)?
        }
    })
}

/// The model's encoder of images, if it has one, on the same device.
pub(crate) fn open_encoder(model: &Model, layout: &Layout, gpu: &Found) -> Result<Option<Encoder>> {
    let Some((vision, encoder)) = model.vision.as_ref().zip(layout.encoder.as_ref()) else { return Ok(None) };
    let (program, limits, threads, isa) = (&vision.program, &encoder.limits, layout.plan.threads, Isa::detect()?);
    let backend = match layout.target {
        Target::Cpu => {
            let options = strata_cpu::Options { threads, isa, ram_slots: 0, kv_whole: false, expert_profile: None };
            strata_cpu::open(program, limits, &options)?
        }
        Target::Gpu { .. } => {
            let options = strata_gpu::Options::resident(encoder.arena_bytes, threads, isa);
            strata_gpu::open(device(gpu, layout)?, program, limits, &options)?
        }
    };
    Ok(Some(Encoder::new(vision.clone(), backend)))
}
