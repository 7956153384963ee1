//! The backends, and how a test opens one.

use crate::Outcome;
use std::fmt;
use std::sync::{Arc, LazyLock};
use strata_cpu::Isa;
use strata_cuda::KernelCache;
use strata_gpu::{Device, StepForm};
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::{Backend, Limits, MAX_DECODE_ROWS, Program};
use strata_test_device::{TestDevice, Traits};
use strata_vulkan::Form;

static CUDA: LazyLock<Result<Arc<dyn Device>, String>> = LazyLock::new(|| strata_cuda::open(0, KernelCache::On));

/// The first Vulkan device, be it a software driver, in each form of its kernels.
static VULKAN: LazyLock<[Result<Arc<dyn Device>, String>; 3]> = LazyLock::new(|| {
    [Form::Plain, Form::Dots, Form::Matrices].map(|form| strata_vulkan::open(0, Some(form), KernelCache::On))
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu(Isa),
    Cuda,
    Vulkan(Form),
    /// The GPU backend with no GPU.
    TestDevice,
}

/// What a test may choose of a backend. By default every expert is in the fastest tier.
#[derive(Clone, Debug)]
pub struct Setup {
    pub limits: Limits,
    pub threads: usize,
    pub vram_slots: Option<usize>,
    pub ram_slots: Option<usize>,
    pub cpu_share: f32,
    pub step_form: Option<StepForm>,
    pub kv_vram_pages: Option<usize>,
    pub kv_whole: bool,
    pub guest_bytes: usize,
}

impl Setup {
    pub fn with_kv(kv: KvFormat) -> Self {
        let limits = Limits {
            sequences: 8,
            context: 512,
            kv,
            kv_pages: 24,
            chunk: 128,
            span: 384,
            decode_rows: MAX_DECODE_ROWS,
        };
        Self {
            limits,
            threads: 1,
            vram_slots: None,
            ram_slots: None,
            cpu_share: 0.5,
            step_form: None,
            kv_vram_pages: None,
            kv_whole: false,
            guest_bytes: 0,
        }
    }

    /// With room for one sequence of this length, and a page for another.
    pub fn with_context(kv: KvFormat, positions: usize) -> Self {
        let (setup, pages) = (Self::with_kv(kv), positions.div_ceil(PAGE_CELLS));
        Self { limits: Limits { context: pages * PAGE_CELLS, kv_pages: pages + 1, ..setup.limits.clone() }, ..setup }
    }

    pub fn open_on(&self, device: Arc<dyn Device>, program: &Program) -> strata_ops::Result<Box<dyn Backend>> {
        let (limits, table) = (&self.limits, ExpertTable::new(program));
        let footprint = strata_gpu::footprint(program, limits, device.gpu());
        let kv = PageLayout::new(program, limits.kv).bytes * limits.kv_pages;
        let arena_bytes = table.bytes_of(table.total()) + kv + footprint.workspace + footprint.staging;
        let options = strata_gpu::Options {
            vram_slots: self.vram_slots.unwrap_or(table.total()),
            ram_slots: self.ram_slots.unwrap_or(table.total()),
            kv_vram_pages: self.kv_vram_pages.unwrap_or(limits.kv_pages),
            kv_whole: self.kv_whole,
            guest_bytes: self.guest_bytes,
            cpu_share: Some(self.cpu_share),
            prompt_share: Some(self.cpu_share),
            step_form: self.step_form,
            ..strata_gpu::Options::resident(arena_bytes, self.threads, Isa::detect()?)
        };
        strata_gpu::open(&device, program, limits, &options)
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self::with_kv(KvFormat::F16)
    }
}

impl Target {
    pub const PORTABLE: Self = Self::Cpu(Isa::Portable);

    pub const ALL: [Self; 11] = [
        Self::Cuda,
        Self::Vulkan(Form::Matrices),
        Self::Vulkan(Form::Dots),
        Self::Vulkan(Form::Plain),
        Self::TestDevice,
        Self::PORTABLE,
        Self::Cpu(Isa::Avx2),
        Self::Cpu(Isa::AvxVnni),
        Self::Cpu(Isa::Avx512),
        Self::Cpu(Isa::Neon),
        Self::Cpu(Isa::NeonDot),
    ];

    pub fn fastest_cpu() -> Self {
        Isa::available().pop().map_or(Self::PORTABLE, Self::Cpu)
    }

    /// Whether it takes the tests of what all instruction sets share.
    pub fn is_foremost(self) -> bool {
        self.is_gpu() || self == Self::fastest_cpu()
    }

    pub fn is_gpu(self) -> bool {
        !matches!(self, Self::Cpu(_))
    }

    /// A real GPU's device, or a software driver's.
    fn device(self) -> Option<&'static Result<Arc<dyn Device>, String>> {
        match self {
            Self::Cuda => Some(&CUDA),
            Self::Vulkan(form) => Some(&VULKAN[form as usize]),
            Self::Cpu(_) | Self::TestDevice => None,
        }
    }

    /// Whether it is a real GPU, for which no test is too heavy.
    pub fn is_fast(self) -> bool {
        static IS_REAL: LazyLock<bool> = LazyLock::new(|| {
            strata_vulkan::cards()
                .is_ok_and(|cards| cards.iter().any(|card| card.kind != strata_vulkan::Kind::Software))
        });
        self == Self::Cuda || (matches!(self, Self::Vulkan(_)) && *IS_REAL)
    }

    /// Whether a decode step can be whole while experts are missing.
    pub fn may_wait(self) -> bool {
        self.is_gpu() && !matches!(self, Self::Vulkan(_))
    }

    /// Whether its products and experts have the CPU's bits. A GPU whose have not takes all experts itself.
    pub fn has_cpu_bits(self) -> Outcome<bool> {
        self.device().map_or(Ok(true), |device| Ok(device.clone()?.has_cpu_bits()?))
    }

    /// Whether it has the kernels for a test.
    pub fn takes(self, test: &str) -> bool {
        let is_hybrid =
            test.starts_with("model::hybrid") || test.starts_with("invariance::hybrid") && test.ends_with("::f16");
        match self {
            Self::TestDevice => {
                is_hybrid
                    || ["refusals", "guest", "head::sift", "experts::after_a_norm", "self_test"].contains(&test)
                    || test.starts_with("desktop")
            }
            // They are AVX2 and NEON but for the products.
            Self::Cpu(Isa::AvxVnni | Isa::NeonDot) if !self.is_foremost() => {
                ["project", "experts"].iter().any(|name| test.starts_with(name))
            }
            // Without an FMA instruction the large shapes take minutes.
            Self::PORTABLE if test.contains("::real") => false,
            _ => !test.starts_with("desktop"),
        }
    }

    pub fn is_available(self) -> bool {
        match self {
            Self::Cpu(isa) => Isa::available().contains(&isa),
            _ => self.device().is_none_or(Result::is_ok),
        }
    }

    pub fn open(self, program: &Program, setup: &Setup) -> Outcome<Box<dyn Backend>> {
        let Self::Cpu(isa) = self else { return Ok(setup.open_on(self.gpu()?, program)?) };
        let Setup { ref limits, threads, kv_whole, .. } = *setup;
        let ram_slots = setup.ram_slots.unwrap_or(ExpertTable::new(program).total());
        let options = strata_cpu::Options { threads, isa, ram_slots, kv_whole, expert_profile: None };
        Ok(strata_cpu::open(program, limits, &options)?)
    }

    /// The device of a target that is no CPU.
    pub fn gpu(self) -> Outcome<Arc<dyn Device>> {
        self.device().map_or_else(|| Ok(TestDevice::new(Traits::PLAIN) as _), |device| Ok(device.clone()?))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(isa) => isa.fmt(f),
            Self::Cuda => f.write_str("cuda"),
            Self::Vulkan(form) => write!(f, "vulkan-{form}"),
            Self::TestDevice => f.write_str("test-device"),
        }
    }
}
