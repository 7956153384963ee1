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
        Self {
            cpu: system.iter().flat_map(System::cpus).next().map_or("unknown CPU", |cpu| cpu.brand().trim()).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            ram_gib: system.as_ref().map_or(0, System::total_memory).div_ceil(1 << 30),
            gpus: monitor::gpus().filter_map(gpu).collect(),
            driver: monitor::nvml().and_then(|nvml| nvml.sys_driver_version().ok()),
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
    timestamp(std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()))
}

fn timestamp(seconds: u64) -> String {
    let (mut day, mut year, mut month) = (seconds / 86_400, 1970u64, 0);
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < length {
            let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
            return format!("{year}-{:02}-{:02}T{hour:02}:{minute:02}:{second:02}Z", month + 1, day + 1);
        }
        (day, year, month) = (day - length, year + u64::from(month == 11), (month + 1) % 12);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_leap_day_has_its_date() {
        assert_eq!(super::timestamp(1_709_210_096), "2024-02-29T12:34:56Z");
    }
}
