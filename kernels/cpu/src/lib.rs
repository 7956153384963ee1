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
mod forecast;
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

pub use backend::{Footprint, footprint, open, open_on, saved_state_bytes};
pub use isa::Isa;
pub use options::Options;
pub use product::{Row, multiply};
pub use runner::{ExpertJob, ExpertRunner};

use pool::Pool;
use std::sync::{Arc, Mutex, MutexGuard};

/// What kernels run on. Clones share the threads, and take turns with them.
#[derive(Clone)]
pub struct Cores {
    pool: Arc<Pool>,
    turn: Arc<Mutex<()>>,
    isa: isa::Verified,
}

impl Cores {
    /// Starts `threads` threads, of which each caller is one. It refuses an `isa` that is not available.
    pub fn new(threads: usize, isa: Isa) -> strata_ops::Result<Self> {
        Ok(Self { isa: isa.verify()?, pool: Pool::new(threads).into(), turn: Arc::default() })
    }

    /// Calls `task` once with each of `0..tasks`, and returns when all calls have.
    pub fn spread(&self, tasks: usize, task: &(impl Fn(usize) + Sync)) {
        let _turn = self.turn();
        self.pool.run(tasks, task);
    }

    /// Waits until no clone has the threads. A caller that found the pool busy would do all its tasks alone.
    fn turn(&self) -> MutexGuard<'_, ()> {
        pool::lock(&self.turn)
    }
}
