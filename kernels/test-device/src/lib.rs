//! A GPU made of threads, on which tests run the GPU backend. It can behave as a desktop's does: see [`Traits`].
//!
//! Each queue is a thread, so work runs beside the host as it does on a card. Its addresses are not the host's, and
//! allocations lie apart, so a copy or a kernel that leaves one loses the device, with the reason. Fresh memory holds NaNs.
//!
//! It has naive forms of the kernels that a Qwen3.5, a Granite or a llama model needs with f16 KV. Experts have the
//! CPU's bits. Its watchdog goes by a model of a card that is a fifth as fast as an H100, and not by the clock.

mod clock;
mod kernels;
mod machine;
mod memory;
mod queue;

pub use machine::{Lateness, Record, Traits};

use machine::Machine;
use std::sync::Arc;
use strata_gpu::kernel::Launch;
use strata_gpu::{Allocation, Device, Gpu, Handle, Queue};
use strata_ops::{Error, Result};

/// The device, and what a test can do to it.
pub struct TestDevice {
    gpu: Gpu,
    machine: Arc<Machine>,
}

impl TestDevice {
    /// A card of 8 GiB.
    pub fn new(traits: Traits) -> Arc<Self> {
        let (name, toolchain) = ("a test device".into(), "naive kernels".into());
        let Traits { defers_launches, may_wait, .. } = traits;
        let gpu = Gpu { name, toolchain, defers_launches, may_wait, ..Gpu::assumed(8 << 30) };
        Arc::new(Self { gpu, machine: Machine::new(traits).into() })
    }

    /// Refuses the allocation that follows this many more, of whatever kind.
    pub fn fail_allocation(&self, after: usize) {
        self.machine.script().allocations = Some(after);
    }

    /// Makes the host late for the wait that follows this many more.
    pub fn delay_host(&self, after: usize, lateness: Lateness) {
        self.machine.script().late = Some((after, lateness));
    }

    /// Loses the device after this many more kernels.
    pub fn lose(&self, after: usize) {
        self.machine.script().kernels = Some(after);
    }

    /// What it has done so far.
    pub fn record(&self) -> Record {
        Record {
            pinned_bytes: self.machine.memory.pinned_bytes(),
            allocations: self.machine.memory.count(),
            ..*self.machine.record()
        }
    }
}

impl Device for TestDevice {
    fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        self.machine.admit(0)?;
        Ok(self.machine.memory.allocate(bytes, false).0)
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Allocation, *mut u8)> {
        self.machine.admit(bytes)?;
        Ok(self.machine.memory.allocate(bytes, true))
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Allocation> {
        assert!(start.addr().is_multiple_of(4096) && bytes.is_multiple_of(4096), "only whole pages can be pinned");
        self.machine.admit(bytes)?;
        // SAFETY: the caller keeps the range mapped.
        Ok(unsafe { self.machine.memory.adopt(start, bytes) })
    }

    fn load(&self, launch: &Launch) -> Result<Handle> {
        self.machine.check()?;
        if self.machine.traits.computes && !kernels::has(launch) {
            return Err(Error::Refused(format!("the test device has no kernel for {:?}", launch.kernel)));
        }
        Ok(Handle::new(launch.kernel.clone()))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.machine.check().map(|()| Box::new(queue::Thread::start(self.machine.clone())) as _)
    }
}
