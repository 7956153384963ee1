//! Owned memory of a device, with refusals that say what to try.

use crate::{Address, Allocation, Device};
use strata_ops::{Error, Result};

fn explain(bytes: usize, kind: &str, advice: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::OutOfMemory(why) => {
            Error::OutOfMemory(format!("{} MiB of {kind} could not be had ({why}); {advice}", bytes.div_ceil(1 << 20)))
        }
        other => other,
    }
}

pub fn vram(device: &dyn Device, bytes: usize) -> Result<Allocation> {
    let advice = "close other programs that use the GPU, or lower --vram-budget-mib";
    device.allocate(bytes.max(1)).map_err(explain(bytes, "VRAM", advice))
}

/// For `map_err`, where this much RAM must be pinned.
pub fn unpinnable(bytes: usize) -> impl FnOnce(Error) -> Error {
    explain(bytes, "pinned RAM", "close other programs that use the GPU, or lower --prefill or --parallel")
}

/// Zeroed RAM that kernels can read and write.
pub struct Pinned {
    allocation: Allocation,
    host: *mut u8,
    bytes: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(device: &dyn Device, bytes: usize) -> Result<Self> {
        let (allocation, host) = device.allocate_host(bytes.max(1)).map_err(unpinnable(bytes))?;
        // SAFETY: the allocation has these bytes, and nothing else knows of it.
        unsafe { host.write_bytes(0, bytes) };
        Ok(Self { allocation, host, bytes })
    }

    pub fn address(&self) -> Address {
        self.allocation.address
    }

    fn checked<T>(&self, at: Address, count: usize) -> *mut T {
        let offset = at.0.checked_sub(self.address().0).expect("the address is in this memory") as usize;
        assert!(offset + count * size_of::<T>() <= self.bytes && offset.is_multiple_of(align_of::<T>()));
        self.host.wrapping_add(offset).cast()
    }

    /// The host's pointer to a value, for what a running kernel also touches.
    pub fn pointer<T>(&self, at: Address) -> *mut T {
        self.checked(at, 1)
    }

    /// Some values, which no work on the device may touch meanwhile.
    pub fn slice<T: Plain>(&mut self, at: Address, count: usize) -> &mut [T] {
        // SAFETY: the range is within the allocation, aligned and initialised, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts_mut(self.checked(at, count), count) }
    }

    /// Two such runs of values, of which the first lies before the second.
    pub fn two_slices<T: Plain>(&mut self, [first, second]: [(Address, usize); 2]) -> [&mut [T]; 2] {
        let distance = (second.0.0 - first.0.0) as usize / size_of::<T>();
        let (low, high) = self.slice(first.0, distance + second.1).split_at_mut(distance);
        [&mut low[..first.1], high]
    }
}

/// A type without padding, of which any bits are a value.
///
/// # Safety
/// The type must be so.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($ty:ty),*) => {$(
        // SAFETY: a number.
        unsafe impl Plain for $ty {}
    )*};
}

plain!(u8, u16, u32, u64, f32, Address);

pub fn bytes_of_mut<T: Plain>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: the values have no padding, and any bits are one.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}

pub fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: the values have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
