//! Finding GPUs. This is the one place that knows which drivers there are.

use crate::Device;
use std::sync::Arc;
pub(crate) use strata_gpu::KernelCache;
use strata_vulkan::{Card, Kind};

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
            Ok(cards) => found.extend(
                (0..=u8::MAX).map(Device::VulkanAt).zip(cards).map(|(name, card)| (name, unasked(name, &card))),
            ),
            Err(why) => found.push((Device::Vulkan, Err(why))),
        }
    }
    found
}

/// A Vulkan device that `--device` has not named.
fn unasked(device: Device, Card { name, kind, is_nvidia, .. }: &Card) -> Opened {
    match kind {
        // Vulkan numbers the cards otherwise, so it cannot tell which of them the variable hides.
        Kind::Discrete if *is_nvidia && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() => {
            Err(format!("CUDA_VISIBLE_DEVICES is set, so {name} is used only with --device {device}"))
        }
        Kind::Discrete => open(device, KernelCache::On),
        Kind::Integrated => Err(format!("{name} shares the CPU's RAM, and is used only with --device {device}")),
        Kind::Software => Err(format!("{name} is a software driver")),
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
