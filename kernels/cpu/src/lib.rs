//! The CPU backend, and the expert kernel with which a GPU resolves its misses.
//!
//! [`open`] loads a program as a [`Backend`](strata_ops::Backend), and [`footprint`] says beforehand what that takes.
//! Every kernel is written once over vectors of sixteen lanes and compiled for each [`Isa`]. Products and experts
//! follow [`strata_ops::exact`], so they have the same bits on all of them.

mod backend;
mod bandwidth;
mod buffers;
mod cache;
mod cells;
mod deal;
mod delta_state;
mod ffn;
mod isa;
mod math;
mod memory;
mod ops;
mod options;
mod pool;
mod prefetch;
mod product;
mod runner;
mod sequences;
mod simd;
mod weights;

pub use backend::{Footprint, footprint, open};
pub use isa::Isa;
pub use options::Options;
pub use pool::Pool;
pub use product::{Row, multiply};
pub use runner::{ExpertJob, ExpertRunner};

/// What kernels run on.
struct Cores {
    pool: Pool,
    isa: isa::Verified,
}
