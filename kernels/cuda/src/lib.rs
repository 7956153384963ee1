//! NVIDIA's GPUs as a [`Device`](strata_gpu::Device), and their kernels.
//!
//! The driver and NVRTC are loaded at run time. Each kernel in `kernels/` is compiled for the shapes that a model has,
//! and kept in Strata's cache. What to launch, and when, is for [`strata_gpu`] to decide.

mod card;
mod compiler;
mod device;
mod driver;
mod nvrtc;
mod setup;
mod sources;

pub use card::{OLDEST_ARCH, describe};
pub use compiler::{CompiledKernel, KernelCache, compile_all};
pub use device::open;
pub use driver::count;
pub use setup::{Outcome, setup};
