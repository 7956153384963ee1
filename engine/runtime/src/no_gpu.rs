//! Stands for the CUDA backend until it is built in.
#![allow(dead_code)]

use strata_ops::{Backend, Error, Limits, Program};

#[derive(Clone, Default)]
pub struct Gpu {
    pub name: String,
    pub total_bytes: usize,
    pub free_bytes: usize,
    pub arch: u32,
    pub nvrtc: String,
}

impl Gpu {
    pub fn assumed(bytes: usize) -> Self {
        Self { total_bytes: bytes, free_bytes: bytes, ..Self::default() }
    }
}

pub fn probe() -> Result<Gpu, &'static str> {
    Err("the CUDA backend is not built in")
}

pub struct Options {
    pub threads: usize,
    pub isa: strata_cpu::Isa,
    pub ram_slots: usize,
    pub kv_whole: bool,
    pub expert_profile: Option<std::path::PathBuf>,
    pub arena_bytes: usize,
    pub vram_slots: usize,
    pub kv_vram_pages: usize,
    pub cpu_share: Option<f32>,
}

#[derive(Default)]
pub struct Footprint {
    pub weights: usize,
    pub state: usize,
    pub scratch: usize,
    pub context: usize,
    pub graphs: usize,
    pub workspace: usize,
    pub staging: usize,
    pub host: usize,
}

pub fn footprint(_: &Program, _: &Limits, _: &Gpu) -> Footprint {
    Footprint::default()
}

pub fn open(_: &Program, _: &Limits, _: &Options) -> strata_ops::Result<Box<dyn Backend>> {
    Err(Error::Refused("the CUDA backend is not built in".into()))
}
