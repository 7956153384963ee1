//! The CUDA backend.
//!
//! The driver and NVRTC are loaded at run time. A [`Program`] is laid out in memory (`layout`), each operation is
//! turned into launches of kernels specialised to its shapes (`lower`), and a decode batch runs as one graph of them.
//! The kernels' sources are in `kernels/`.

mod arena;
mod backend;
mod compiler;
mod driver;
mod executor;
mod footprint;
mod gpu;
mod kernel;
mod layout;
mod lower;
mod nvrtc;
mod standby;
mod tiers;
mod upload;

use std::path::PathBuf;
use strata_cpu::Isa;
use strata_ops::{Backend, Limits, Program, Result};

pub use compiler::{CompiledKernel, compile_all};
pub use footprint::{Footprint, footprint};
pub use gpu::{Gpu, Unavailable, probe};

/// Where a backend keeps experts and KV pages.
#[derive(Clone, Debug)]
pub struct Options {
    /// The VRAM that KV pages, expert slots and a prompt's workspace share.
    pub arena_bytes: usize,
    /// The most expert slots in VRAM.
    pub vram_slots: usize,
    /// Expert slots in RAM. It may be 0 only if VRAM holds every expert beside all KV and the workspace.
    pub ram_slots: usize,
    /// The most KV pages in VRAM. The rest live in pinned RAM.
    pub kv_vram_pages: usize,
    /// Whether VRAM is set aside for those pages from the start.
    pub kv_whole: bool,
    /// The share of misses that the CPU computes, from 0 to 1. With `None` it follows the measured rates.
    pub cpu_share: Option<f32>,
    /// Threads for loading, and for the CPU's share.
    pub threads: usize,
    /// The instructions of the CPU's share.
    pub isa: Isa,
    /// The file that the experts' usage is loaded from and saved to.
    pub expert_profile: Option<PathBuf>,
}

/// Compiles a program's kernels, and loads its weights on the GPU that [`probe`] finds.
pub fn open(program: &Program, limits: &Limits, options: &Options) -> Result<Box<dyn Backend>> {
    Ok(Box::new(backend::Cuda::open(program, limits, options)?))
}
