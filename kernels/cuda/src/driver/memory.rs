//! VRAM, and RAM that kernels can reach.

use super::{bind, check};
use cudarc::driver::sys;
use std::ptr::null_mut;
use strata_ops::Result;

/// An address that kernels can use. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl std::ops::Add<usize> for Address {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

handle!(
    /// VRAM.
    DeviceMemory(sys::CUdeviceptr), cuMemFree_v2
);
handle!(HostAllocation(*mut std::ffi::c_void), cuMemFreeHost);
handle!(Registration(*mut std::ffi::c_void), cuMemHostUnregister);

impl DeviceMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) }.map(|()| Self(address))
    }

    pub fn address(&self) -> Address {
        Address(self.0)
    }
}

fn mapped(host: *mut std::ffi::c_void) -> Result<Address> {
    let mut address = 0;
    // SAFETY: the driver only looks `host` up, and the other pointer is to a live local.
    unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, host, 0)) }.map(|()| Address(address))
}

/// Zeroed RAM that kernels can read and write. Unlike write-combined memory, the CPU reads it at full speed.
pub struct PinnedMemory {
    host: HostAllocation,
    address: Address,
    bytes: usize,
}

impl PinnedMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut host = null_mut();
        // SAFETY: the pointer is to a live local, and the allocation then has `bytes` bytes.
        let host = unsafe {
            call!(cuMemHostAlloc(&mut host, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            host.cast::<u8>().write_bytes(0, bytes);
            HostAllocation(host)
        };
        Ok(Self { address: mapped(host.0)?, host, bytes })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    fn checked<T>(&self, at: Address, count: usize) -> *mut T {
        let offset = at.0.checked_sub(self.address.0).expect("the address is in this memory") as usize;
        assert!(offset + count * size_of::<T>() <= self.bytes && offset.is_multiple_of(align_of::<T>()));
        self.host.0.wrapping_byte_add(offset).cast()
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

/// Someone else's RAM, pinned and mapped for as long as this lives.
pub struct Pinning {
    _registration: Registration,
    pub address: Address,
}

impl Pinning {
    /// # Safety
    /// The range must stay mapped until the pinning is dropped.
    pub unsafe fn new(host: *mut u8, bytes: usize) -> Result<Self> {
        // SAFETY: the caller keeps the range mapped.
        unsafe { call!(cuMemHostRegister_v2(host.cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }?;
        let registration = Registration(host.cast());
        Ok(Self { address: mapped(host.cast())?, _registration: registration })
    }
}
