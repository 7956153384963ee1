//! The backends, and how a test opens one.

use crate::Outcome;
use std::fmt;
use strata_ops::kv::KvFormat;
use strata_ops::{Backend, Limits, MAX_DECODE_ROWS, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    Portable,
}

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
}

impl Default for Setup {
    fn default() -> Self {
        Self::with_kv(KvFormat::F16)
    }
}

impl Target {
    pub const PORTABLE: Self = Self::Cpu(Isa::Portable);

    pub fn all() -> Vec<Self> {
        vec![Self::Cuda, Self::PORTABLE]
    }

    pub fn fastest_cpu() -> Self {
        Self::PORTABLE
    }

    pub fn is_available(self) -> bool {
        false
    }

    pub fn open(self, program: &Program, setup: &Setup) -> Outcome<Box<dyn Backend>> {
        Err(format!("{self} is not built yet: {} {setup:?}", program.stages.len()).into())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(isa) => write!(f, "{isa:?}"),
            Self::Cuda => f.write_str("cuda"),
        }
    }
}
