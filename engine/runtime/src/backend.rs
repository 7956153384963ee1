//! Opening the backend that a plan names.

use crate::models::Model;
use crate::pictures::Encoder;
use crate::plan::{Layout, Target};
use crate::{Options, Result};
use strata_cpu::Isa;
use strata_ops::{Backend, Program};

pub(crate) fn open(program: &Program, layout: &Layout, options: &Options) -> Result<Box<dyn Backend>> {
    let (threads, ram_slots, isa) = (layout.plan.threads, layout.plan.ram_expert_slots, Isa::detect()?);
    let (kv_whole, expert_profile) =
        (options.kv_whole, options.expert_profile.as_ref().map(strata_system::expand_home));
    Ok(match layout.target {
        Target::Cpu => {
            let options = strata_cpu::Options { threads, isa, ram_slots, kv_whole, expert_profile };
            strata_cpu::open(program, &layout.limits, &options)?
        }
        Target::Cuda { arena_bytes, most_slots, kv_vram_pages } => {
            let options = strata_cuda::Options {
                arena_bytes,
                vram_slots: most_slots,
                ram_slots,
                kv_vram_pages,
                kv_whole,
                cpu_share: options.cpu_share.given().map(|share| (share.0 / 100.0) as f32),
                threads,
                isa,
                expert_profile,
            };
            strata_cuda::open(program, &layout.limits, &options)?
        }
    })
}

/// The model's encoder of pictures, if it has one, on the same device.
pub(crate) fn open_encoder(model: &Model, layout: &Layout) -> Result<Option<Encoder>> {
    let Some((vision, encoder)) = model.vision.as_ref().zip(layout.encoder.as_ref()) else { return Ok(None) };
    let (program, limits, threads, isa) = (&vision.program, &encoder.limits, layout.plan.threads, Isa::detect()?);
    let backend = match layout.target {
        Target::Cpu => {
            let options = strata_cpu::Options { threads, isa, ram_slots: 0, kv_whole: false, expert_profile: None };
            strata_cpu::open(program, limits, &options)?
        }
        Target::Cuda { .. } => {
            let options = strata_cuda::Options {
                arena_bytes: encoder.arena_bytes,
                vram_slots: 0,
                ram_slots: 0,
                kv_vram_pages: limits.kv_pages,
                kv_whole: false,
                cpu_share: None,
                threads,
                isa,
                expert_profile: None,
            };
            strata_cuda::open(program, limits, &options)?
        }
    };
    Ok(Some(Encoder::new(vision.clone(), backend)))
}
