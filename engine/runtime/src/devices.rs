//! Finding GPUs. This is the one place that knows which drivers there are.

use crate::Device;
use std::sync::Arc;
pub(crate) use strata_cuda::KernelCache;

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

/// What `auto` chooses among: each card once, under the driver that suits it best, and the best card first. A card that
/// cannot be used is listed with the reason. With no card at all, the one entry says why.
fn all() -> Found {
    let numbered = (0..=u8::MAX).take(strata_cuda::count().max(1)).map(Device::CudaAt);
    numbered.map(|device| (device, open(device, KernelCache::On))).collect()
}

/// One GPU.
pub(crate) fn open(device: Device, cache: KernelCache) -> Opened {
    match device.kind() {
        Device::Cuda => strata_cuda::open(device.index(), cache),
        Device::Vulkan => Err("this build has no Vulkan backend".into()),
        _ => Err(format!("{device} is no GPU")),
    }
}
