//! What a card can do.

use crate::driver::{self, Properties};
use strata_gpu::Gpu;

/// The oldest architecture that the kernels have forms for.
pub const OLDEST_ARCH: u32 = 80;

/// The one architecture with warpgroups. Code that uses them runs on no later one.
pub const HOPPER: u32 = 90;

/// A card that the kernels have forms for.
pub struct Card {
    pub properties: Properties,
    /// The architecture that kernels are built for, such as 86: its own, or an older one from `STRATA_CUDA_ARCH`.
    pub arch: u32,
}

impl Card {
    /// The visible GPU of this index, or why it cannot be used.
    pub fn find(index: usize) -> Result<Self, String> {
        if let count @ 1.. = driver::count()
            && index >= count
        {
            return Err(format!("the NVIDIA driver shows GPUs only up to cuda:{}", count - 1));
        }
        let properties = driver::properties(index).ok_or("no NVIDIA driver is installed")?;
        let properties = properties.map_err(|error| format!("the NVIDIA driver finds no GPU: {error}"))?;
        let (name, own) = (&properties.name, properties.arch);
        if own < OLDEST_ARCH {
            return Err(format!("{name} is sm_{own}; the kernels need sm_{OLDEST_ARCH} (RTX 30) or later"));
        }
        let arch = match std::env::var("STRATA_CUDA_ARCH") {
            Err(_) => own,
            Ok(text) => {
                let arch = text.trim().trim_start_matches("sm_").parse().ok();
                let range = format!("STRATA_CUDA_ARCH={text} is not an architecture from {OLDEST_ARCH} to {own}");
                arch.filter(|arch| (OLDEST_ARCH..=own).contains(arch)).ok_or(range)?
            }
        };
        Ok(Self { properties, arch })
    }

    /// Whether `arch` is not its own, so that the driver must finish the kernels from PTX.
    pub fn emulates(&self) -> bool {
        self.arch != self.properties.arch
    }

    /// All but its free VRAM and its toolchain.
    pub fn gpu(&self) -> Gpu {
        let Properties { ref name, total_bytes, arch: own, multiprocessors: cores, bandwidth, .. } = self.properties;
        // Windows' driver model, which WSL has too, keeps launches until it is called again, and has a watchdog.
        let is_wddm = cfg!(windows) || std::path::Path::new("/dev/dxg").exists();
        let built = describe(self.arch);
        Gpu {
            name: name.clone(),
            total_bytes,
            free_bytes: total_bytes,
            context_bytes: (180 + cores) << 20,
            bandwidth: if bandwidth > 0.0 { bandwidth } else { built.bandwidth },
            cores,
            integrated: self.properties.integrated,
            shared_bytes: built.shared_bytes.min(describe(own).shared_bytes),
            has_warpgroups: built.has_warpgroups && !self.emulates(),
            defers_launches: is_wddm,
            may_wait: !is_wddm,
            ..built
        }
    }

    /// The VRAM that no process holds. The driver itself tells this only to a context, which takes a good part of a
    /// second to make.
    pub fn free_bytes_by_nvml(&self) -> Option<usize> {
        let uuid = self.properties.uuid;
        let uuid = [&uuid[..4], &uuid[4..6], &uuid[6..8], &uuid[8..10], &uuid[10..]].map(hex::encode).join("-");
        let nvml = nvml_wrapper::Nvml::init().ok()?;
        Some(nvml.device_by_uuid(format!("GPU-{uuid}")).ok()?.memory_info().ok()?.free as usize)
    }
}

/// An assumed GPU with what an architecture, such as 86, allows its kernels.
pub fn describe(arch: u32) -> Gpu {
    let shared_kib = match arch {
        80 | 87 => 163,
        90 | 100..=103 => 227,
        _ => 99,
    };
    Gpu {
        shared_bytes: shared_kib << 10,
        overlaps_launches: arch >= 90,
        has_warpgroups: arch == HOPPER,
        ..Gpu::assumed(0)
    }
}
