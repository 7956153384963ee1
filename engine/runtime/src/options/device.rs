//! The names of devices.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

/// Where the model runs. It parses from what `--device` takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A GPU if there is one, else the CPU.
    #[default]
    Auto,
    /// The CPU alone.
    Cpu,
    /// The first NVIDIA GPU, with the CPU's help for experts that it does not hold.
    Cuda,
    /// The NVIDIA GPU of this number: `cuda:1`.
    CudaAt(u8),
    /// The first GPU that Vulkan reaches.
    Vulkan,
    /// The Vulkan GPU of this number: `vulkan:1`.
    VulkanAt(u8),
}

impl Device {
    /// The device without its number.
    pub(crate) fn kind(self) -> Self {
        match self {
            Self::CudaAt(_) => Self::Cuda,
            Self::VulkanAt(_) => Self::Vulkan,
            other => other,
        }
    }

    /// Its number among its driver's GPUs.
    pub(crate) fn index(self) -> usize {
        if let Self::CudaAt(index) | Self::VulkanAt(index) = self { index.into() } else { 0 }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase();
        // llama.cpp writes `CUDA1`.
        let (kind, number) = name.split_at(name.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(name.len()));
        let index = number.trim().trim_start_matches(':').trim().parse();
        match (kind, number.is_empty(), index) {
            ("auto", true, _) => Ok(Self::Auto),
            ("cpu", true, _) => Ok(Self::Cpu),
            ("cuda" | "gpu", true, _) => Ok(Self::Cuda),
            ("vulkan", true, _) => Ok(Self::Vulkan),
            ("cuda", _, Ok(index)) => Ok(Self::CudaAt(index)),
            ("vulkan", _, Ok(index)) => Ok(Self::VulkanAt(index)),
            _ => Err(format!("unknown device `{text}`; the devices are auto, cpu, cuda, cuda:N, vulkan and vulkan:N")),
        }
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda => f.pad("cuda"),
            Self::Vulkan => f.pad("vulkan"),
            Self::CudaAt(index) | Self::VulkanAt(index) => f.pad(&format!("{}:{index}", self.kind())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_read_as_people_type_them() {
        for (text, name) in [(" CUDA ", "cuda"), ("gpu", "cuda"), ("CUDA1", "cuda:1"), ("Vulkan : 0", "vulkan:0")] {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), name);
        }
        for text in ["", "cuda:", "cuda:-1", "cuda:256", "cpu:0", "auto:1", "rocm", "1"] {
            assert!(text.parse::<Device>().is_err(), "{text}");
        }
    }
}
