//! What a driver gives the backend.

use crate::Address;
use crate::kernel::Launch;
use std::any::Any;
use std::time::Duration;
use strata_ops::Result;

/// What a GPU has and can do. It is all that a plan knows of one.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its name.
    pub name: String,
    /// How its kernels are built, for people to read.
    pub toolchain: String,
    /// Its VRAM.
    pub total_bytes: usize,
    /// The VRAM that was free when it was found.
    pub free_bytes: usize,
    /// The VRAM that the driver takes for itself.
    pub context_bytes: usize,
    /// The bytes a second that its VRAM can give, or a guess at that. A plan weighs cards by it.
    pub bandwidth: f64,
    /// Its multiprocessors.
    pub cores: usize,
    /// The f16 multiply-adds a second that each may be counted on for, in attention.
    pub core_rate: f64,
    /// The most VRAM that one allocation may have.
    pub largest_allocation: usize,
    /// Whether its VRAM is a part of RAM.
    pub integrated: bool,
    /// The most shared memory that a block of threads may have.
    pub shared_bytes: usize,
    /// Whether a kernel may start before the last has ended.
    pub overlaps_launches: bool,
    /// Whether four warps can multiply together, from shared memory, as on Hopper.
    pub has_warpgroups: bool,
    /// Whether the driver keeps launches until it is told to [flush](Queue::flush), as under Windows.
    pub defers_launches: bool,
    /// Whether a kernel may wait for the host.
    pub may_wait: bool,
}

impl Gpu {
    /// A card of this much VRAM, for planning where there is none. Its driver takes as much as on the largest cards.
    pub fn assumed(total_bytes: usize) -> Self {
        Self {
            name: "an assumed GPU".into(),
            toolchain: String::new(),
            total_bytes,
            free_bytes: total_bytes,
            context_bytes: 312 << 20,
            bandwidth: 500e9,
            cores: 132,
            // An eighth of what an H100's reaches.
            core_rate: (1u64 << 37) as f64,
            largest_allocation: usize::MAX,
            integrated: false,
            shared_bytes: 99 << 10,
            overlaps_launches: false,
            has_warpgroups: false,
            defers_launches: false,
            may_wait: true,
        }
    }

    /// How long this many f16 multiply-adds may take.
    pub(crate) fn time_to_multiply(&self, count: usize) -> Duration {
        Duration::from_secs_f64(count as f64 / (self.core_rate * self.cores as f64))
    }
}

/// Something of the driver's, which is freed when this is dropped. Only the device that made it looks inside.
pub struct Handle(Box<dyn Any + Send + Sync>);

impl Handle {
    /// Wraps it.
    pub fn new(own: impl Any + Send + Sync) -> Self {
        Self(Box::new(own))
    }

    /// What it wraps, which must be a `T`.
    pub fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("the handle is this device's")
    }
}

/// Memory that kernels can reach for as long as this lives.
pub struct Allocation {
    /// Where it starts.
    pub address: Address,
    /// What keeps it.
    pub handle: Handle,
}

/// A GPU, and its driver. Any thread may call it. Refused memory is [`OutOfMemory`](strata_ops::Error::OutOfMemory).
pub trait Device: Send + Sync {
    /// What it has. Asking takes nothing on the GPU.
    fn gpu(&self) -> &Gpu;

    /// Whether its products and experts have the bits of [`strata_ops::exact`]. If not, the CPU takes no share of them.
    fn has_cpu_bits(&self) -> Result<bool> {
        Ok(true)
    }

    /// VRAM, which holds anything.
    fn allocate(&self, bytes: usize) -> Result<Allocation>;

    /// Pinned RAM, which holds anything, and the host's pointer to it. The CPU reads it at full speed.
    fn allocate_host(&self, bytes: usize) -> Result<(Allocation, *mut u8)>;

    /// Pins whole pages of the caller's RAM.
    ///
    /// # Safety
    /// They must stay mapped until the allocation is dropped.
    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Allocation>;

    /// Builds the kernel of a launch. It fails unless the kernel takes the arguments as they are laid out.
    fn load(&self, launch: &Launch) -> Result<Handle>;

    /// A new queue, which runs beside the others.
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// A launch, ready for a queue.
#[derive(Clone, Copy)]
pub struct Queued<'a> {
    /// What [`Device::load`] gave for its kernel.
    pub function: &'a Handle,
    /// The launch.
    pub launch: &'a Launch,
    /// Whether it may start before the last has ended.
    pub early: bool,
}

/// Work that runs in order. Addresses are not checked: their allocations must outlive the work.
pub trait Queue: Send + Sync {
    /// Queues the writing of zeros.
    fn clear(&self, to: Address, bytes: usize) -> Result<()>;

    /// Queues a copy. Each end lies within one allocation.
    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Queues a copy from RAM. Unless that is pinned, it has been read when the call returns.
    fn upload(&self, to: Address, from: &[u8]) -> Result<()>;

    /// Copies to RAM, and waits for it.
    fn download(&self, to: &mut [u8], from: Address) -> Result<()>;

    /// Queues a kernel.
    fn launch(&self, launch: Queued) -> Result<()>;

    /// Records launches, and runs none. Their functions must outlive the recording.
    fn record(&self, launches: &[Queued]) -> Result<Handle>;

    /// Queues a recording.
    fn replay(&self, recording: &Handle) -> Result<()>;

    /// Queues a fence.
    fn fence(&self) -> Result<Handle>;

    /// Holds later work back until another queue has reached a fence.
    fn wait_for(&self, fence: &Handle) -> Result<()>;

    /// Sends what is queued to the GPU, and says whether all of it has ended. It does not wait.
    fn flush(&self) -> Result<bool>;

    /// Waits until all that is queued has ended.
    fn finish(&self) -> Result<()>;
}
