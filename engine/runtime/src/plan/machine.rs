//! What the machine has.

use super::mib;
use crate::devices::{self, Found, KernelCache};
use crate::error::refuse;
use crate::{Device, Result};
use std::fmt::{self, Display, Formatter};
use strata_cpu::Isa;
use strata_gpu::Gpu;
use strata_system::MEMORY_LIMIT;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// Stands for the available RAM on a system that does not tell.
const ASSUMED_RAM: usize = 8 << 30;

/// All that a plan knows of the machine and the environment. Displaying it describes them.
pub struct Machine {
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    /// The RAM that the host could give without swapping.
    pub(crate) available: usize,
    /// What the system's limits on the process leave of RAM.
    pub(crate) room: Option<usize>,
    /// The `RAM_GB` variable.
    pub(crate) ram_gb: Option<String>,
    /// The GPUs that were looked for, or why each cannot be used.
    pub(crate) gpus: Vec<(Device, std::result::Result<Gpu, String>)>,
}

impl Machine {
    /// Looks at this machine. It takes nothing on the GPU.
    pub fn probe() -> Self {
        Self::with(&devices::find(Device::Auto))
    }

    /// Compiles a kernel for each GPU, runs it, and checks the results. It gives `None` if there is no GPU.
    pub fn test_gpu(&self) -> Option<Result<()>> {
        let opened = self.usable().filter_map(|(name, _)| devices::open(name, KernelCache::Off).ok());
        opened.map(|device| strata_gpu::self_test(&device).map_err(Into::into)).reduce(Result::and)
    }

    /// The GPUs that can be used, the best first.
    pub(crate) fn usable(&self) -> impl Iterator<Item = (Device, &Gpu)> {
        self.gpus.iter().filter_map(|(name, gpu)| Some((*name, gpu.as_ref().ok()?)))
    }

    /// Refuses a device that was named, and cannot be used.
    pub(crate) fn require(&self, device: Device) -> Result<()> {
        match self.gpus.iter().find_map(|(name, gpu)| Some((name, gpu.as_ref().err()?))) {
            Some((name, why)) if device != Device::Auto => refuse!("--device {name} cannot be used: {why}"),
            _ => Ok(()),
        }
    }

    /// Why no GPU is used.
    pub(crate) fn why_no_gpu(&self) -> String {
        let reasons: Vec<_> = self.gpus.iter().filter_map(|(_, gpu)| gpu.clone().err()).collect();
        if reasons.is_empty() { "--device is cpu".into() } else { reasons.join("; ") }
    }

    /// This machine, with these GPUs.
    pub(crate) fn with(found: &Found) -> Self {
        let describe = |(name, gpu): &(Device, devices::Opened)| (*name, gpu.clone().map(|gpu| gpu.gpu().clone()));
        let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted.with_cpu(CpuRefreshKind::nothing())).ok();
        let cpu = system.as_ref().and_then(|system| system.cpus().first());
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            cpu: cpu.map_or("CPU", |cpu| cpu.brand().trim()).into(),
            // A core's second thread only competes with the first, unless there are very few.
            cores: System::physical_core_count().map_or(allowed, |physical| allowed.min(physical.max(4))),
            available: system.as_ref().map_or(ASSUMED_RAM, |system| system.available_memory() as usize),
            room: strata_system::memory_room(),
            ram_gb: std::env::var_os("RAM_GB").map(|value| value.to_string_lossy().into()),
            gpus: found.iter().map(describe).collect(),
        }
    }
}

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let isa = Isa::detect().map_or_else(|error| error.to_string(), |isa| format!("{isa} kernels"));
        writeln!(f, "CPU       {}, {} threads, {isa}", self.cpu, self.cores)?;
        write!(f, "RAM       {:.0} MiB available", mib(self.available))?;
        let room = self.room.filter(|&room| room < self.available);
        room.iter().try_for_each(|&room| write!(f, ", {:.0} within {MEMORY_LIMIT}", mib(room)))?;
        self.ram_gb.iter().try_for_each(|value| write!(f, ", RAM_GB={value}"))?;
        writeln!(f)?;
        if self.usable().next().is_none() {
            return writeln!(f, "GPU       none is used, so models run on the CPU: {}", self.why_no_gpu());
        }
        self.gpus.iter().try_for_each(|(name, gpu)| match gpu {
            Ok(gpu) => {
                let [free, total] = [gpu.free_bytes, gpu.total_bytes].map(mib);
                writeln!(f, "GPU       {}, {free:.0} of {total:.0} MiB free, as {name}", gpu.name)?;
                writeln!(f, "kernels   {}", gpu.toolchain)
            }
            Err(why) => writeln!(f, "GPU       {name} is not used: {why}"),
        })
    }
}
