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

/// Bytes on each card, where NVML shows them, and after those on the other cards that a process has open.
pub type ByCard = Vec<Option<u64>>;

/// The bytes in use on each card.
pub fn vram_in_use() -> ByCard {
    gpus().map(|gpu| Some(gpu.memory_info().ok()?.used)).collect()
}

fn vram_of(pid: u32) -> ByCard {
    let on = |gpu: Device| {
        // A process that uses Vulkan may be in either list, or in both.
        let all = [gpu.running_compute_processes(), gpu.running_graphics_processes()].into_iter().flatten().flatten();
        let own = all.filter(|process| process.pid == pid);
        let used = own.filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        });
        used.max()
    };
    gpus().map(on).chain(strata_system::vram_by_card(pid).into_iter().map(Some)).collect()
}

/// What a process takes of each card. A container or a virtual machine hides whose memory it is, and the rise of the
/// whole card then stands in.
fn taken(own: &ByCard, in_use: &ByCard, before: &ByCard) -> ByCard {
    let rise = |(now, before): (&Option<u64>, &Option<u64>)| Some((*now)?.saturating_sub((*before)?));
    if own.iter().any(Option::is_some) { own.clone() } else { in_use.iter().zip(before).map(rise).collect() }
}

fn raise(peaks: &mut ByCard, now: ByCard) {
    peaks.resize(peaks.len().max(now.len()), None);
    peaks.iter_mut().zip(now).for_each(|(peak, now)| *peak = now.max(*peak));
}

#[derive(Default)]
struct Peaks {
    resident: Option<u64>,
    process_vram: ByCard,
    device_vram: ByCard,
}

fn poll(peaks: &Mutex<Peaks>, pid: u32) -> std::sync::MutexGuard<'_, Peaks> {
    let mut peaks = peaks.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    peaks.resident = peaks.resident.max(strata_system::peak_resident_bytes(pid));
    raise(&mut peaks.process_vram, vram_of(pid));
    raise(&mut peaks.device_vram, vram_in_use());
    peaks
}

/// Polls one process until it is dropped.
pub struct Monitor {
    pid: u32,
    vram_before: ByCard,
    start: (Instant, Option<f64>),
    peaks: Arc<Mutex<Peaks>>,
    _stop: mpsc::Sender<()>,
}

impl Monitor {
    /// `vram_before` is [`vram_in_use`] from before the process started.
    pub fn start(pid: u32, vram_before: ByCard) -> Self {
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
        let peak = taken(&peaks.process_vram, &peaks.device_vram, &self.vram_before);
        let held = taken(&vram_of(self.pid), &vram_in_use(), &self.vram_before);
        let mib = |bytes: Option<u64>| bytes.filter(|&bytes| bytes > 0).map(|bytes| bytes as f64 / MIB);
        let mut metrics = Metrics::default();
        Metric::CARD_PEAKS.into_iter().zip(&peak).for_each(|(metric, &bytes)| metrics.set(metric, mib(bytes)));
        for (metric, cards) in [(Metric::VramPeak, peak), (Metric::VramHeld, held)] {
            metrics.set(metric, mib(Some(cards.into_iter().flatten().sum())));
        }
        metrics.set(Metric::RssPeak, mib(peaks.resident));
        metrics.set(Metric::RssHeld, mib(strata_system::resident_bytes(self.pid)));
        let others = strata_system::cpu_seconds_except(self.pid).zip(self.start.1);
        let others = others.map(|(now, then)| (now - then - CLOCK_ERROR_S).max(0.0));
        let cores = others.map(|seconds| seconds / self.start.0.elapsed().as_secs_f64());
        metrics.set(Metric::OtherLoad, cores.map(|cores| (cores * 100.0).round() / 100.0));
        metrics
    }
}

#[test]
fn each_card_has_its_own_peak_or_else_its_rise() {
    let (mut own, before, in_use) = (ByCard::new(), vec![Some(10), Some(500)], vec![Some(90), Some(540)]);
    raise(&mut own, vec![None, None]);
    assert_eq!(taken(&own, &in_use, &before), [Some(80), Some(40)]);
    [[Some(70), None], [Some(60), None]].into_iter().for_each(|now| raise(&mut own, now.into()));
    assert_eq!(taken(&own, &in_use, &before), [Some(70), None]);
}
