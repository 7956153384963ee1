//! Finding a GPU. This is the one place that knows which drivers there are.

use crate::Device;
use std::sync::Arc;
use strata_cuda::KernelCache;

/// A GPU, or why there is none to use.
pub(crate) type Found = Result<Arc<dyn strata_gpu::Device>, String>;

/// The GPU that `--device` allows. It takes nothing on the card.
pub(crate) fn find(device: Device) -> Found {
    match device {
        Device::Cpu => Err("--device is cpu".into()),
        Device::Auto | Device::Cuda => strata_cuda::open(0, KernelCache::On),
    }
}

/// As [`find`] by default, but every kernel is compiled anew.
pub(crate) fn find_uncached() -> Found {
    strata_cuda::open(0, KernelCache::Off)
}
