//! Finds the GPU.

use crate::driver;
use crate::nvrtc::nvrtc;

/// The oldest architecture that the kernels have forms for.
pub const OLDEST_ARCH: u32 = 80;

/// A GPU that the backend can use.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its name.
    pub name: String,
    /// Its VRAM.
    pub total_bytes: usize,
    /// The VRAM that was free when it was probed.
    pub free_bytes: usize,
    /// The architecture that kernels are built for, such as 86: its own, or an older one from `STRATA_CUDA_ARCH`.
    pub arch: u32,
    /// Its multiprocessors.
    pub sm_count: usize,
    /// The VRAM that CUDA's own context takes.
    pub context_bytes: usize,
    /// The version and path of NVRTC.
    pub nvrtc: String,
    pub(crate) own_arch: u32,
}

/// Why no GPU can be used, and how to mend it.
#[derive(Clone, Debug)]
pub struct Unavailable(String);

impl std::fmt::Display for Unavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

impl Gpu {
    /// A card of this much VRAM, for planning where there is none. Its context is that of the largest cards.
    pub fn assumed(total_bytes: usize) -> Self {
        Self::with_sms("an assumed GPU".into(), total_bytes, 86, 132)
    }

    fn with_sms(name: String, total_bytes: usize, arch: u32, sm_count: usize) -> Self {
        let (free_bytes, context_bytes) = (total_bytes, (180 << 20) + sm_count * (1 << 20));
        Self { name, total_bytes, free_bytes, arch, sm_count, context_bytes, nvrtc: String::new(), own_arch: arch }
    }

    /// The most shared memory that a block may have.
    pub(crate) fn shared_limit(&self) -> usize {
        let limit = |arch| match arch {
            80 | 87 => 163 << 10,
            90 | 100..=103 => 227 << 10,
            _ => 99 << 10,
        };
        usize::min(limit(self.arch), limit(self.own_arch))
    }

    /// Whether `arch` is not its own, so that the driver must finish the kernels from PTX.
    pub(crate) fn emulates(&self) -> bool {
        self.arch != self.own_arch
    }

    /// Whether a kernel may start before the last has ended.
    pub(crate) fn overlaps_launches(&self) -> bool {
        self.arch >= 90
    }
}

/// Describes the first visible NVIDIA GPU. `CUDA_VISIBLE_DEVICES` chooses among several.
pub fn probe() -> Result<Gpu, Unavailable> {
    let no_driver = "no NVIDIA driver is installed (AMD and Intel GPUs are not used)";
    let device = driver::properties().ok_or_else(|| Unavailable(no_driver.into()))?;
    let device = device.map_err(|error| Unavailable(format!("the NVIDIA driver finds no GPU: {error}")))?;
    let (name, own) = (&device.name, device.arch);
    if own < OLDEST_ARCH {
        return Err(Unavailable(format!("{name} is sm_{own}; the kernels need sm_{OLDEST_ARCH} (RTX 30) or later")));
    }
    let arch = match std::env::var("STRATA_CUDA_ARCH") {
        Err(_) => own,
        Ok(text) => {
            let arch = text.trim().trim_start_matches("sm_").parse().ok();
            let range = format!("STRATA_CUDA_ARCH={text} is not an architecture from {OLDEST_ARCH} to {own}");
            arch.filter(|arch| (OLDEST_ARCH..=own).contains(arch)).ok_or(Unavailable(range))?
        }
    };
    let needed = if arch >= 100 { (12, 8) } else { (12, 2) };
    let recent = nvrtc().and_then(|found| match found.version {
        (major, minor) if (major, minor) < needed => {
            Err(format!("{} is version {major}.{minor}, older than {}.{}", found.path.display(), needed.0, needed.1))
        }
        _ => Ok(found),
    });
    let compiler = recent.map_err(|why| {
        Unavailable(format!(
            "{name} needs NVRTC to compile its kernels, but {why}; install it with \
             `pip install --user nvidia-cuda-nvrtc`, or name the library in STRATA_NVRTC"
        ))
    })?;
    let mut gpu = Gpu::with_sms(device.name.clone(), device.total_bytes, arch, device.sm_count);
    gpu.free_bytes = match free_bytes_by_nvml(device.uuid) {
        Some(bytes) => bytes,
        None => driver::free_bytes().map_err(|error| Unavailable(error.to_string()))? + gpu.context_bytes,
    };
    gpu.nvrtc = format!("{}.{} ({})", compiler.version.0, compiler.version.1, compiler.path.display());
    gpu.own_arch = own;
    Ok(gpu)
}

/// The driver itself tells this only to a context, which takes a good part of a second to make.
fn free_bytes_by_nvml(uuid: [u8; 16]) -> Option<usize> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let uuid = [&uuid[..4], &uuid[4..6], &uuid[6..8], &uuid[8..10], &uuid[10..]].map(hex).join("-");
    let nvml = nvml_wrapper::Nvml::init().ok()?;
    Some(nvml.device_by_uuid(format!("GPU-{uuid}")).ok()?.memory_info().ok()?.free as usize)
}
