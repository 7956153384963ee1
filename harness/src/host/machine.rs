//! Describes the hardware, and tells the time.

use super::monitor;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// The machine that a run was made on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    /// Those that this process may use.
    pub cores: usize,
    pub ram_gib: u64,
    pub gpus: Vec<String>,
    pub driver: Option<String>,
    pub os: String,
    /// Over the minute before the run.
    pub load_average: Option<f64>,
}

impl Machine {
    pub fn describe() -> Self {
        let wanted =
            RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(wanted).ok();
        let gpu = |device: nvml_wrapper::Device| {
            Some(format!("{} ({} MiB)", device.name().ok()?, device.memory_info().ok()?.total >> 20))
        };
        let (mut gpus, mut driver): (Vec<_>, _) = (
            monitor::gpus().filter_map(gpu).collect(),
            monitor::nvml().and_then(|nvml| nvml.sys_driver_version().ok()),
        );
        if gpus.is_empty() {
            let cards = strata_vulkan::cards().unwrap_or_default();
            let real = || cards.iter().filter(|card| card.kind != strata_vulkan::Kind::Software);
            gpus = real().map(|card| format!("{} ({} MiB)", card.name, card.total_bytes >> 20)).collect();
            driver = real().next().map(|card| card.driver.clone());
        }
        Self {
            cpu: system.iter().flat_map(System::cpus).next().map_or("unknown CPU", |cpu| cpu.brand().trim()).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            ram_gib: system.as_ref().map_or(0, System::total_memory).div_ceil(1 << 30),
            gpus,
            driver,
            os: System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.to_owned()),
            load_average: System::load_average().ok().map(|load| load.one),
        }
    }
}

impl std::fmt::Display for Machine {
    /// Everything that decides whether two runs can be compared.
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}, {} cores, {} GiB", self.cpu, self.cores, self.ram_gib)?;
        self.gpus.iter().try_for_each(|gpu| write!(f, ", {gpu}"))?;
        self.driver.iter().try_for_each(|driver| write!(f, ", driver {driver}"))
    }
}

/// The present time, as in `2026-01-31T09:30:00Z`.
pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
