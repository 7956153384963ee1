//! The backends, and how a test opens one.

use crate::Outcome;
use std::fmt;
use strata_cpu::Isa;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::{KvFormat, PAGE_CELLS, PageLayout};
use strata_ops::{Backend, Limits, MAX_DECODE_ROWS, Program};

static GPU: std::sync::LazyLock<Option<strata_cuda::Gpu>> = std::sync::LazyLock::new(|| strata_cuda::probe().ok());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu(Isa),
    Cuda,
}

/// What a test may choose of a backend. By default every expert is in the fastest tier.
#[derive(Clone, Debug)]
pub struct Setup {
    pub limits: Limits,
    pub threads: usize,
    pub vram_slots: Option<usize>,
    pub ram_slots: Option<usize>,
    pub cpu_share: f32,
    pub kv_vram_pages: Option<usize>,
    pub kv_whole: bool,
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
            kv_vram_pages: None,
            kv_whole: false,
        }
    }

    /// With room for one sequence of this length, and a page for another.
    pub fn with_context(kv: KvFormat, positions: usize) -> Self {
        let (setup, pages) = (Self::with_kv(kv), positions.div_ceil(PAGE_CELLS));
        Self { limits: Limits { context: pages * PAGE_CELLS, kv_pages: pages + 1, ..setup.limits.clone() }, ..setup }
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self::with_kv(KvFormat::F16)
    }
}

impl Target {
    pub const PORTABLE: Self = Self::Cpu(Isa::Portable);

    pub const ALL: [Self; 4] = [Self::Cuda, Self::PORTABLE, Self::Cpu(Isa::Avx2), Self::Cpu(Isa::Avx512)];

    pub fn fastest_cpu() -> Self {
        Isa::available().pop().map_or(Self::PORTABLE, Self::Cpu)
    }

    /// Whether it takes the tests of what all instruction sets share.
    pub fn is_foremost(self) -> bool {
        self == Self::Cuda || self == Self::fastest_cpu()
    }

    pub fn is_available(self) -> bool {
        match self {
            Self::Cpu(isa) => Isa::available().contains(&isa),
            Self::Cuda => GPU.is_some(),
        }
    }

    pub fn open(self, program: &Program, setup: &Setup) -> Outcome<Box<dyn Backend>> {
        let Setup { ref limits, threads, kv_whole, .. } = *setup;
        let ram_slots = setup.ram_slots.unwrap_or(ExpertTable::new(program).total());
        match self {
            Self::Cpu(isa) => {
                let options = strata_cpu::Options { threads, isa, ram_slots, kv_whole, expert_profile: None };
                Ok(strata_cpu::open(program, limits, &options)?)
            }
            Self::Cuda => {
                let footprint = strata_cuda::footprint(program, limits, GPU.as_ref().ok_or("there is no GPU")?);
                let (table, kv) =
                    (ExpertTable::new(program), PageLayout::new(program, limits.kv).bytes * limits.kv_pages);
                let options = strata_cuda::Options {
                    arena_bytes: table.bytes_of(table.total()) + kv + footprint.workspace + footprint.staging,
                    vram_slots: setup.vram_slots.unwrap_or(table.total()),
                    ram_slots,
                    kv_vram_pages: setup.kv_vram_pages.unwrap_or(limits.kv_pages),
                    kv_whole,
                    cpu_share: Some(setup.cpu_share),
                    threads,
                    isa: Isa::detect()?,
                    expert_profile: None,
                };
                Ok(strata_cuda::open(program, limits, &options)?)
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(isa) => isa.fmt(f),
            Self::Cuda => f.write_str("cuda"),
        }
    }
}
