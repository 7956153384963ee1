//! Which devices a plan uses, and what it suggests when they cannot hold the model.

use super::drafts::{COARSE_HEAD, shares_head, with_coarse_head};
use super::planner::{Layout, Planner};
use super::{Machine, StagePlan, mib};
use crate::{Device, Error, Options, PerStage, Result};
use std::ops::Range;
use strata_models::Model;

/// Under `auto`, a further GPU must bring a token's time down to this share.
const WORTHWHILE: f64 = 0.95;

struct Choice<'a> {
    model: &'a Model,
    blocks: Range<usize>,
    machine: &'a Machine,
}

impl Layout {
    pub(crate) fn new(model: &Model, options: &Options, machine: &Machine) -> Result<Self> {
        let whole = |model: &Model| Self::of_blocks(model, 0..model.passes.blocks, options, machine);
        let Some(coarse) = with_coarse_head(model) else { return whole(model) };
        let mut layout = if shares_head(model) {
            let exact = whole(model)?;
            match whole(&coarse) {
                Ok(layout) if layout.is_as_good_as(&exact) => layout,
                _ => return Ok(exact),
            }
        } else {
            whole(&coarse)?
        };
        layout.plan.notes.push(format!("drafts read the head in {COARSE_HEAD}, which changes no token"));
        Ok(layout)
    }

    /// Whether what it takes beyond the other is memory that would have stayed free.
    fn is_as_good_as(&self, other: &Self) -> bool {
        let sizes = |Self { plan, park_bytes, .. }: &Self| {
            let of_stage = |it: &StagePlan| (it.device, it.blocks, it.vram_expert_slots, it.ram_expert_slots);
            let stages: Vec<_> = plan.stages.iter().map(of_stage).collect();
            (stages, plan.max_context, plan.prefill, plan.prefill_span, *park_bytes)
        };
        sizes(self) == sizes(other) && self.plan.ram_mib <= other.plan.ram_mib.max(mib(self.plan.ram_budget_bytes))
    }

    /// For some of the model's blocks.
    pub(crate) fn of_blocks(model: &Model, blocks: Range<usize>, options: &Options, machine: &Machine) -> Result<Self> {
        let choice = Choice { model, blocks, machine };
        let layout = match options.device {
            Device::Auto => choice.automatic(options),
            named => choice.on(&named.stages(), options),
        };
        layout.map_err(|error| match error {
            Error::DoesNotFit(why) => Error::DoesNotFit(why + &choice.way_out(options).unwrap_or_default()),
            other => other,
        })
    }
}

impl Choice<'_> {
    fn on(&self, devices: &[Device], options: &Options) -> Result<Layout> {
        Planner::new(self.model, self.blocks.clone(), options, self.machine)?.lay_out(devices)
    }

    /// The best GPU, and then each other one that makes a token faster.
    fn automatic(&self, options: &Options) -> Result<Layout> {
        let mut usable = self.machine.usable();
        let Some((best, gpu)) = usable.next() else {
            let mut layout = self.on(&[Device::Cpu], options)?;
            layout.plan.notes.insert(0, format!("the device is cpu: {}", self.machine.why_no_gpu()));
            return Ok(layout);
        };
        let (mut devices, mut notes) = (vec![best], Vec::new());
        let mut chosen = self.on(&[if best.index() == 0 { best.kind() } else { best }], options);
        for (device, gpu) in usable {
            // The best stays last, where the head and the drafts are.
            let more = [&[device], &devices[..]].concat();
            let unused = format!("{device} ({}) is not used", gpu.name);
            match (&chosen, self.on(&more, options)) {
                (Ok(fewer), Ok(layout)) if layout.seconds > WORTHWHILE * fewer.seconds => notes.push(format!(
                    "{unused}, as a token would be no faster; --device {} uses it all the same",
                    layout.plan.device
                )),
                (Ok(_), Err(why)) | (Err(_), Err(why @ Error::Refused(_))) => notes.push(format!("{unused}: {why}")),
                // Even if it does not fit yet, the next may make it.
                (_, layout) => (chosen, devices) = (layout, more),
            }
        }
        let mut layout = chosen?;
        let why = if devices.len() == 1 { format!("{} is there", gpu.name) } else { "fewer would do worse".into() };
        notes.insert(0, format!("the device is {}, as {why}", layout.plan.device));
        let unusable = self.machine.gpus.iter().filter_map(|(device, gpu)| Some((device, gpu.as_ref().err()?)));
        notes.extend(unusable.map(|(device, why)| format!("{device} is not used: {why}")));
        layout.plan.notes.splice(..0, notes);
        Ok(layout)
    }

    /// Other cuts or devices with which the same options fit, as the end of a refusal.
    fn way_out(&self, options: &Options) -> Option<String> {
        let mut free = options.clone();
        let devices = match options.device {
            Device::Auto => vec![self.machine.usable().next()?.0],
            named => named.stages(),
        };
        if free.layers.take().is_some()
            && let Ok(layout) = self.on(&devices, &free)
        {
            let layers = layout.plan.stages.iter().map(|StagePlan { blocks, .. }| *blocks).collect();
            return Some(format!(". It fits as it is with --layers {}", PerStage(layers)));
        }
        if devices.contains(&Device::Cpu) || options.stage_vram_mib.is_some() || options.expert_cache.given().is_some()
        {
            return None;
        }
        let device = self.on(&[&[Device::Cpu], &devices[..]].concat(), &free).ok()?.plan.device;
        Some(format!(". It also fits, and is slower, with --device {device}"))
    }
}
