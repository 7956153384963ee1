//! Watches a child's memory, and what else the machine is doing, from outside the child.

use crate::metric::{MIB, Metric, Metrics};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(50);

/// Two ticks of the clock that counts CPU time. Over a short load, its rounding would look like a busy machine.
const CLOCK_ERROR_S: f64 = 0.02;

/// NVIDIA's management library, if there is a driver.
pub fn nvml() -> Option<&'static Nvml> {
    static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
    let versioned = || Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init();
    NVML.get_or_init(|| Nvml::init().or_else(|_| versioned()).ok()).as_ref()
}

pub fn gpus() -> impl Iterator<Item = Device<'static>> {
    let all = |nvml: &'static Nvml| (0..nvml.device_count().unwrap_or(0)).flat_map(|index| nvml.device_by_index(index));
    nvml().into_iter().flat_map(all)
}

/// The bytes in use on all cards.
pub fn vram_in_use() -> Option<u64> {
    gpus().filter_map(|gpu| Some(gpu.memory_info().ok()?.used)).reduce(|a, b| a + b)
}

fn vram_of(pid: u32) -> Option<u64> {
    let processes = gpus().flat_map(|gpu| gpu.running_compute_processes().unwrap_or_default());
    let used = processes.filter(|process| process.pid == pid).filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    });
    used.reduce(|a, b| a + b)
}

#[derive(Default)]
struct Peaks {
    resident: Option<u64>,
    process_vram: Option<u64>,
    device_vram: Option<u64>,
}

fn poll(peaks: &Mutex<Peaks>, pid: u32) -> std::sync::MutexGuard<'_, Peaks> {
    let mut peaks = peaks.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    peaks.resident = peaks.resident.max(strata_system::peak_resident_bytes(pid));
    peaks.process_vram = peaks.process_vram.max(vram_of(pid));
    peaks.device_vram = peaks.device_vram.max(vram_in_use());
    peaks
}

/// Polls one process until it is dropped.
pub struct Monitor {
    pid: u32,
    vram_before: Option<u64>,
    start: (Instant, Option<f64>),
    peaks: Arc<Mutex<Peaks>>,
    _stop: mpsc::Sender<()>,
}

impl Monitor {
    /// `vram_before` is [`vram_in_use`] from before the process started.
    pub fn start(pid: u32, vram_before: Option<u64>) -> Self {
        let (stop, stopped) = mpsc::channel();
        let peaks = Arc::new(Mutex::default());
        let shared = Arc::clone(&peaks);
        std::thread::spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                drop(poll(&shared, pid));
            }
        });
        Self { pid, vram_before, start: (Instant::now(), strata_system::cpu_seconds_except(pid)), peaks, _stop: stop }
    }

    /// What the process holds now, and the peaks and the other load since it started.
    pub fn read(&self) -> Metrics {
        let peaks = poll(&self.peaks, self.pid);
        // A container or a virtual machine hides whose memory it is. The rise of the whole card then stands in.
        let rise = |in_use: Option<u64>| Some(in_use?.saturating_sub(self.vram_before?));
        let mib = |bytes: Option<u64>| bytes.filter(|&bytes| bytes > 0).map(|bytes| bytes as f64 / MIB);
        let mut metrics = Metrics::default();
        metrics.set(Metric::VramPeak, mib(peaks.process_vram.or(rise(peaks.device_vram))));
        metrics.set(Metric::VramHeld, mib(vram_of(self.pid).or_else(|| rise(vram_in_use()))));
        metrics.set(Metric::RssPeak, mib(peaks.resident));
        metrics.set(Metric::RssHeld, mib(strata_system::resident_bytes(self.pid)));
        let others = strata_system::cpu_seconds_except(self.pid).zip(self.start.1);
        let others = others.map(|(now, then)| (now - then - CLOCK_ERROR_S).max(0.0));
        let cores = others.map(|seconds| seconds / self.start.0.elapsed().as_secs_f64());
        metrics.set(Metric::OtherLoad, cores.map(|cores| (cores * 100.0).round() / 100.0));
        metrics
    }
}
