//! Finding GPUs. This is the one place that knows which drivers there are.

use crate::Device;
use std::sync::Arc;
pub(crate) use strata_gpu::KernelCache;
use strata_vulkan::{Card, Form, Kind};

/// A GPU, or why it cannot be used.
pub(crate) type Opened = Result<Arc<dyn strata_gpu::Device>, String>;

/// The GPUs that were looked for, each under the name that `--device` has for it.
pub(crate) type Found = Vec<(Device, Opened)>;

/// The GPUs that `--device` names, each once. It takes nothing on the cards.
pub(crate) fn find(device: Device) -> Found {
    match device {
        Device::Auto => all(),
        named => {
            named.stages().into_iter().filter(|&stage| stage != Device::Cpu).fold(Vec::new(), |mut found, stage| {
                if !found.iter().any(|(name, _): &(Device, _)| name.is(stage)) {
                    found.push((stage, open(stage, KernelCache::On)));
                }
                found
            })
        }
    }
}

/// What `auto` chooses among, the best card first: those of CUDA if any works, and else those of Vulkan. A card that
/// cannot be used is listed with the reason, and so is a driver that has none.
fn all() -> Found {
    let numbered = (0..=u8::MAX).take(strata_cuda::count().max(1)).map(Device::CudaAt);
    let mut found: Found = numbered.map(|device| (device, open(device, KernelCache::On))).collect();
    if found.iter().all(|(_, gpu)| gpu.is_err()) {
        match strata_vulkan::cards() {
            Ok(cards) => {
                for (device, card) in (0..=u8::MAX).map(Device::VulkanAt).zip(cards) {
                    let has_better = found.iter().any(|(_, gpu)| gpu.is_ok());
                    found.push((device, unasked(device, &card, has_better)));
                }
            }
            Err(why) => found.push((Device::Vulkan, Err(why))),
        }
    }
    found
}

/// A Vulkan device that `--device` has not named.
fn unasked(device: Device, card: &Card, has_better: bool) -> Opened {
    // Vulkan numbers the cards otherwise, so it cannot tell which of them the variable hides.
    let may_be_hidden = card.is_nvidia && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    match objection(card.kind, card.form()?, may_be_hidden, has_better) {
        Some(why) => Err(format!("{} {why}, and is used only with --device {device}", card.name)),
        None => open(device, KernelCache::On),
    }
}

/// Why `auto` passes over a Vulkan device.
fn objection(kind: Kind, form: Form, may_be_hidden: bool, has_better: bool) -> Option<&'static str> {
    match kind {
        Kind::Software => Some("is a software driver"),
        _ if may_be_hidden => Some("may be hidden by CUDA_VISIBLE_DEVICES"),
        Kind::Integrated if has_better => Some("shares the CPU's RAM"),
        // It reads RAM no faster than the CPU does, so only prompts can gain.
        Kind::Integrated if form < Form::Matrices => Some("shares the CPU's RAM and has no matrix units"),
        Kind::Integrated | Kind::Discrete => None,
    }
}

/// One GPU.
pub(crate) fn open(device: Device, cache: KernelCache) -> Opened {
    match device.kind() {
        Device::Cuda => strata_cuda::open(device.index(), cache),
        Device::Vulkan => strata_vulkan::open(device.index(), None, cache),
        _ => Err(format!("{device} is no GPU")),
    }
}

#[test]
fn auto_takes_any_card_and_a_strong_integrated_gpu_that_is_alone() {
    let takes = |kind, form, has_better| objection(kind, form, false, has_better).is_none();
    assert!(takes(Kind::Discrete, Form::Plain, true) && takes(Kind::Integrated, Form::Matrices, false));
    assert!(!takes(Kind::Integrated, Form::Dots, false) && !takes(Kind::Integrated, Form::Matrices, true));
    assert!(!takes(Kind::Software, Form::Matrices, false));
    assert!(objection(Kind::Discrete, Form::Matrices, true, false).is_some());
}
