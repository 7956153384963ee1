//! VRAM, and RAM that kernels can reach. Each call takes the context that is current.

use super::{Context, check};
use cudarc::driver::sys;
use std::ffi::c_void;
use std::ptr::null_mut;
use strata_gpu::{Address, Allocation, Handle};
use strata_ops::Result;

handle!(DeviceMemory(sys::CUdeviceptr), cuMemFree_v2);
handle!(HostMemory(*mut c_void), cuMemFreeHost);
handle!(Registration(*mut c_void), cuMemHostUnregister);

impl DeviceMemory {
    pub fn allocate(context: Context, bytes: usize) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(Allocation { address: Address(address), handle: Handle::new(Self(address, context)) })
    }
}

fn mapped(host: *mut c_void, handle: Handle) -> Result<Allocation> {
    let mut address = 0;
    // SAFETY: the driver only looks `host` up, and the other pointer is to a live local.
    unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, host, 0)) }?;
    Ok(Allocation { address: Address(address), handle })
}

impl HostMemory {
    pub fn allocate(context: Context, bytes: usize) -> Result<(Allocation, *mut u8)> {
        let mut host = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        Ok((mapped(host, Handle::new(Self(host, context)))?, host.cast()))
    }
}

impl Registration {
    /// # Safety
    /// The range must stay mapped until the allocation is dropped.
    pub unsafe fn pin(context: Context, start: *mut u8, bytes: usize) -> Result<Allocation> {
        // SAFETY: the caller keeps the range mapped.
        unsafe { call!(cuMemHostRegister_v2(start.cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }?;
        mapped(start.cast(), Handle::new(Self(start.cast(), context)))
    }
}
