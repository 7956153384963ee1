//! What the machine has.

use super::mib;
use crate::devices::{self, Found};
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
    /// The GPU, or why there is none.
    pub(crate) gpu: std::result::Result<Gpu, String>,
}

impl Machine {
    /// Looks at this machine. It takes nothing on the GPU.
    pub fn probe() -> Self {
        Self::with(&devices::find(Device::Auto))
    }

    /// Compiles a kernel for its GPU, runs it, and checks the results. It gives `None` if there is no GPU.
    pub fn test_gpu(&self) -> Option<Result<()>> {
        let device = self.gpu.as_ref().ok().and_then(|_| devices::find_uncached().ok())?;
        Some(strata_gpu::self_test(&device).map_err(Into::into))
    }

    /// This machine, with this GPU.
    pub(crate) fn with(gpu: &Found) -> Self {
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
            gpu: gpu.as_ref().map(|device| device.gpu().clone()).map_err(String::clone),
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
        match &self.gpu {
            Ok(gpu) => {
                let [free, total] = [gpu.free_bytes, gpu.total_bytes].map(mib);
                writeln!(f, "\nGPU       {}, {free:.0} of {total:.0} MiB free", gpu.name)?;
                writeln!(f, "kernels   {}", gpu.toolchain)
            }
            Err(why) => writeln!(f, "\nGPU       none is used, so models run on the CPU: {why}"),
        }
    }
}
