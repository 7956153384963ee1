//! A program that runs now and then, in VRAM that the experts lend it.

use super::{GpuBackend, load};
use crate::kernel::Launch;
use crate::layout::{Frame, Layout};
use crate::{Address, Allocation, Device, Gpu, Handle, Options, Queue};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_ops::kv::PageLayout;
use strata_ops::{Backend, Error, Limits, Program, Result};

/// Each allocation starts at a multiple of this.
const ALIGNMENT: usize = 256;

fn arena_bytes(program: &Program, limits: &Limits) -> usize {
    let pages = limits.kv_pages * PageLayout::new(program, limits.kv).bytes;
    (Frame::prompt_bytes(program, limits, limits.span) + pages + crate::arena::SLACK).next_multiple_of(ALIGNMENT)
}

/// The VRAM that a program borrows while it is [hosted](Backend::host).
pub fn guest_bytes(program: &Program, limits: &Limits) -> usize {
    Layout::unplaced(program, limits).bytes.next_multiple_of(ALIGNMENT) + arena_bytes(program, limits)
}

/// A device whose VRAM is a range of one of another's allocations.
struct Loan {
    device: Arc<dyn Device>,
    start: Address,
    bytes: usize,
    taken: AtomicUsize,
}

impl Device for Loan {
    fn gpu(&self) -> &Gpu {
        self.device.gpu()
    }

    fn has_cpu_bits(&self) -> Result<bool> {
        self.device.has_cpu_bits()
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let offset = self.taken.fetch_add(bytes.next_multiple_of(ALIGNMENT), Ordering::Relaxed);
        if offset + bytes > self.bytes {
            return Err(Error::Refused(format!("a hosted program wants more than its {} bytes", self.bytes)));
        }
        Ok(Allocation { address: self.start + offset, handle: Handle::new(()) })
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Allocation, *mut u8)> {
        self.device.allocate_host(bytes)
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Allocation> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.device.pin(start, bytes) }
    }

    fn load(&self, launch: &Launch) -> Result<Handle> {
        self.device.load(launch)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.device.queue()
    }
}

impl GpuBackend {
    /// It lies where a prompt's workspace would, so it must be dropped before the next batch.
    pub(super) fn load_guest(&mut self, program: &Program, limits: &Limits) -> Result<Box<dyn Backend>> {
        self.finish()?;
        self.last = None;
        let bytes = guest_bytes(program, limits);
        let room = self.arena.room(bytes)?;
        self.tiers.fit(room, &*self.executor.queue)?;
        let (device, start, cores) = (&self.setup.device, self.arena.space.at(room), self.runner.cores());
        let options =
            Options::resident(arena_bytes(program, limits), self.setup.options.threads, self.setup.options.isa);
        self.tiers.giving_way(|| {
            let loan: Arc<dyn Device> = Arc::new(Loan { device: device.clone(), start, bytes, taken: 0.into() });
            load(&loan, cores.clone(), program, limits, &options).map(|loaded| loaded.start())
        })
    }
}
