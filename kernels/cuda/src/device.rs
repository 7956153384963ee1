//! The device.

use crate::card::Card;
use crate::compiler::{Compiler, KernelCache};
use crate::driver::{Context, DeviceMemory, Function, HostMemory, Registration, Stream};
use crate::nvrtc;
use std::sync::Arc;
use strata_gpu::kernel::Launch;
use strata_gpu::{Allocation, Device, Gpu, Handle, Queue};
use strata_ops::Result;

struct Cuda {
    gpu: Gpu,
    index: usize,
    compiler: Compiler,
}

/// The visible GPU of this index, or why it cannot be used and how to mend that. It takes nothing on the GPU yet.
pub fn open(index: usize, cache: KernelCache) -> std::result::Result<Arc<dyn Device>, String> {
    let card = Card::find(index)?;
    let mut gpu = card.gpu();
    let nvrtc = nvrtc::find(&nvrtc::Needs::of(&card))
        .map_err(|why| format!("{} needs NVRTC to compile its kernels, but {why}", gpu.name))?;
    gpu.toolchain = format!(
        "sm_{}, CUDA {} driver, NVRTC {} ({})",
        card.arch,
        card.properties.driver,
        nvrtc.version,
        nvrtc.path.display()
    );
    gpu.free_bytes = match card.free_bytes_by_nvml() {
        Some(bytes) => bytes,
        None => {
            Context::of(index).and_then(Context::free_bytes).map_err(|error| error.to_string())? + gpu.context_bytes
        }
    };
    Ok(Arc::new(Cuda { gpu, index, compiler: Compiler::new(nvrtc, card.arch, card.emulates(), cache) }))
}

impl Cuda {
    fn context(&self) -> Result<Context> {
        Context::of(self.index)
    }
}

impl Device for Cuda {
    fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        DeviceMemory::allocate(self.context()?, bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Allocation, *mut u8)> {
        HostMemory::allocate(self.context()?, bytes)
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Allocation> {
        // SAFETY: the caller keeps the range mapped.
        unsafe { Registration::pin(self.context()?, start, bytes) }
    }

    fn load(&self, launch: &Launch) -> Result<Handle> {
        let image = self.compiler.image(launch)?;
        Function::load(self.context()?, &image, launch, self.gpu.shared_bytes).map(Handle::new)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Stream::new(self.context()?)?))
    }
}
