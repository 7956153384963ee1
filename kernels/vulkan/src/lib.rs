//! GPUs of any vendor, through Vulkan, as a [`Device`](strata_gpu::Device), and their kernels.
//!
//! The loader is found at run time. Each kernel in `kernels/` is compiled for the shapes that a model has and for what the
//! card can do, and kept in Strata's cache. What to launch, and when, is for [`strata_gpu`] to decide.
//!
//! | Module | What |
//! |---|---|
//! | `card` | which GPUs there are, and which form of the kernels each takes |
//! | `passes` | the dispatches of a launch: its source, and the shape of its blocks |
//! | `sources`, `compiler` | a dispatch's GLSL, and its SPIR-V |
//! | `probe` | whether the card's arithmetic has the CPU's bits |
//! | `driver` | memory, pipelines, command buffers and queues |

mod card;
mod compiler;
mod device;
mod driver;
mod passes;
mod probe;
mod sources;

pub use card::{Card, Form, Kind, cards};
pub use device::open;
