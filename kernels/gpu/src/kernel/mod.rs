//! The kernels that every device has, and the description of one launch.
//!
//! A kernel is a [`Source`] that is specialised by [`Constants`]. It takes one of the structs of [`args`], which a device
//! checks against the kernel's own when it builds it.

pub mod args;
mod cache;
mod constants;
mod packing;

pub use args::{Args, Source};
pub use cache::KernelCache;
pub use constants::{Constant, Constants, MatrixType};
pub use packing::{Kind, Member};

use std::time::Duration;

/// The longest that a launch, or all that go to the GPU at once, may be [expected](Launch::time) to take.
pub(crate) const LONGEST: Duration = Duration::from_millis(250);

/// A source with the constants that specialise it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Which it is.
    pub source: Source,
    /// What it is built with.
    pub constants: Constants,
}

/// The bytes of weights, cache and state that a launch must move.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Traffic {
    Fixed(usize),
    /// This many for each cell of each of the batch's sequences.
    PerCell(usize),
}

impl Traffic {
    pub(crate) fn bytes(self, cells: usize) -> usize {
        match self {
            Self::Fixed(bytes) => bytes,
            Self::PerCell(bytes) => bytes * cells,
        }
    }
}

/// One launch of a kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The kernel.
    pub kernel: Kernel,
    /// Its arguments.
    pub args: Args,
    /// Blocks of threads along each axis.
    pub grid: [usize; 3],
    /// Threads in a block.
    pub threads: usize,
    /// A block's shared memory, besides what the kernel declares.
    pub shared_bytes: usize,
    /// Its row in a profile.
    pub(crate) name: &'static str,
    pub(crate) traffic: Traffic,
    /// How long it may take on a slow card, if that grows with the batch and may be long.
    pub(crate) time: Duration,
    /// Whether later kernels read its results before they await it, so that none may start early.
    pub(crate) barrier: bool,
}

impl Launch {
    pub(crate) fn new(args: impl Into<Args>, constants: Constants, grid: [usize; 3], threads: usize) -> Self {
        let args = args.into();
        let kernel = Kernel { source: args.source(), constants };
        let (name, traffic) = (kernel.source.into(), Traffic::Fixed(0));
        Self { kernel, args, grid, threads, shared_bytes: 0, name, traffic, time: Duration::ZERO, barrier: false }
    }

    pub(crate) fn with_shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub(crate) fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn moving(self, traffic: Traffic) -> Self {
        Self { traffic, ..self }
    }

    pub(crate) fn taking(self, time: Duration) -> Self {
        Self { time, ..self }
    }
}
