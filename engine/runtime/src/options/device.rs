//! The names of devices, and lists with an entry for each.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

/// The most stages of an engine.
const MAX_STAGES: usize = 16;

/// Where the model runs. It parses from what `--device` takes, such as `cuda:0,vulkan:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The GPUs that make the model fastest, or else the CPU.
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
    /// Several devices, each of which runs a range of the model's blocks. See [`Device::staged`].
    Several(Stages),
}

/// The devices of [`Device::Several`], which [`Device::stages`] lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stages([Option<Single>; MAX_STAGES]);

/// A device that can be a stage, with its number if that was given.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Single {
    Cpu,
    Cuda(Option<u8>),
    Vulkan(Option<u8>),
}

impl fmt::Debug for Stages {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Device::Several(*self).stages().fmt(f)
    }
}

impl Device {
    /// These devices as stages, in the order of the blocks that they run: from 1 to 16, and none of them `Auto`. One may
    /// be named twice.
    pub fn staged(devices: &[Self]) -> crate::Result<Self> {
        let devices: Vec<_> = devices.iter().flat_map(|device| device.stages()).collect();
        match devices[..] {
            [only] => return Ok(only),
            _ if (2..=MAX_STAGES).contains(&devices.len()) => {}
            _ => crate::error::refuse!("{} devices are named, and 1 to {MAX_STAGES} may be", devices.len()),
        }
        let mut stages = [None; MAX_STAGES];
        for (stage, device) in stages.iter_mut().zip(devices) {
            *stage = Some(match device {
                Self::Cpu => Single::Cpu,
                Self::Cuda => Single::Cuda(None),
                Self::CudaAt(index) => Single::Cuda(Some(index)),
                Self::Vulkan => Single::Vulkan(None),
                Self::VulkanAt(index) => Single::Vulkan(Some(index)),
                Self::Auto | Self::Several(_) => crate::error::refuse!("auto cannot be one of several devices"),
            });
        }
        Ok(Self::Several(Stages(stages)))
    }

    /// The device of each stage. That is itself, unless it is [`Several`](Self::Several).
    pub fn stages(self) -> Vec<Self> {
        let Self::Several(Stages(stages)) = self else { return vec![self] };
        let device = |stage| match stage {
            Single::Cpu => Self::Cpu,
            Single::Cuda(index) => index.map_or(Self::Cuda, Self::CudaAt),
            Single::Vulkan(index) => index.map_or(Self::Vulkan, Self::VulkanAt),
        };
        stages.into_iter().flatten().map(device).collect()
    }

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

    /// Whether both names mean one device, as `cuda` and `cuda:0` do.
    pub(crate) fn is(self, other: Self) -> bool {
        (self.kind(), self.index()) == (other.kind(), other.index())
    }

    fn one(text: &str) -> Result<Self, String> {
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
            _ => Err(format!(
                "unknown device `{text}`; the devices are auto, cpu, cuda[:N] and vulkan[:N], or several as in \
                 cuda:0,cuda:1"
            )),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let devices: Result<Vec<_>, _> = text.split(',').map(Self::one).collect();
        Self::staged(&devices?).map_err(|error| error.to_string())
    }
}

fn with_commas(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

impl Display for Device {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda => f.pad("cuda"),
            Self::Vulkan => f.pad("vulkan"),
            Self::CudaAt(index) | Self::VulkanAt(index) => f.pad(&format!("{}:{index}", self.kind())),
            Self::Several(_) => f.pad(&with_commas(&self.stages())),
        }
    }
}

/// A number for each stage, typed as `24,16`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerStage(pub Vec<usize>);

impl FromStr for PerStage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split(',').map(|number| number.trim().parse::<u32>().map(|number| number as usize));
        let refusal = |_| format!("`{text}` is not a whole number for each device; give them with commas, as in 24,16");
        numbers.collect::<Result<_, _>>().map(Self).map_err(refusal)
    }
}

impl Display for PerStage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(&with_commas(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_read_as_people_type_them() {
        let names = [(" CUDA ", "cuda"), ("gpu", "cuda"), ("CUDA1, CUDA0", "cuda:1,cuda:0"), ("cpu,cuda", "cpu,cuda")];
        for (text, name) in names.into_iter().chain([("Vulkan : 0", "vulkan:0")]) {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), name);
        }
        let many = ["cpu"; 17].join(",");
        for text in ["", "cuda:", "cuda:-1", "cuda:256", "cpu:0", "rocm", "cuda:0,1", "cuda,", "auto,cpu", &many] {
            assert!(text.parse::<Device>().is_err(), "{text}");
        }
        assert_eq!(" 24, 16".parse(), Ok(PerStage(vec![24, 16])));
        assert!(["", "24,", "24;16", "0.6,0.4", "-1,2"].iter().all(|text| text.parse::<PerStage>().is_err()));
    }
}
