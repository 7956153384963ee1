//! Owned handles over the CUDA driver. No other module calls it.

use cudarc::driver::sys::{self, CUresult};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use strata_ops::{Error, Result};

/// Calls the driver, and turns a failure into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

/// Declares an owned handle, which any thread may use and drop.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($raw:ty), $destroy:ident) => {
        $(#[$doc])*
        pub struct $name($raw);

        // SAFETY: the driver's handles belong to the context and not to a thread, and its calls lock them.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is live and is not used again. A failure leaves nothing to be done.
                bind().and_then(|()| unsafe { call!($destroy(self.0)) }).ok();
            }
        }
    };
}

// These come after the macros, which they use.
mod memory;
mod stream;

pub use memory::{Address, DeviceMemory, PinnedMemory, Pinning, Plain};
pub use stream::{Event, Function, Graph, Shape, Stream};

fn check(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!(
            "the GPU's driver refused {function}; close other programs that use the GPU, or lower --vram-budget-mib"
        ))),
        _ => Err(Error::Device(format!("the GPU's driver answered {function} with {result:?}"))),
    }
}

/// What the driver says of the first visible device.
pub struct Properties {
    pub name: String,
    pub uuid: [u8; 16],
    pub total_bytes: usize,
    pub arch: u32,
    pub sm_count: usize,
}

/// Describes the first visible device without making a context, or gives `None` if there is no driver.
pub fn properties() -> Option<Result<Properties>> {
    // SAFETY: this only tries to load the driver's library. Without the check, the first call would panic.
    unsafe { sys::is_culib_present() }.then(|| {
        use sys::CUdevice_attribute::*;
        let (mut device, mut name, mut total_bytes) = (0, [0; 256], 0);
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: each pointer is to a live local of the right size, and the driver ends the name with a zero.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGet(&mut device, 0))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
            let attribute = |which| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as u32)
            };
            Ok(Properties {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                uuid: uuid.bytes.map(|byte| byte as u8),
                total_bytes,
                arch: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            })
        }
    })
}

/// Makes the process's one context current on this thread. [`properties`] must have succeeded.
pub fn bind() -> Result<()> {
    static CONTEXT: OnceLock<std::result::Result<usize, String>> = OnceLock::new();
    let create = || {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: the driver is initialised, and the pointers are to live locals.
        unsafe {
            call!(cuDeviceGet(&mut device, 0))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            // The default stack takes 1 KiB for every thread that the card can hold. The driver grows it on demand.
            call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0)).ok();
        }
        Ok(context as usize)
    };
    let context = CONTEXT.get_or_init(|| create().map_err(|error: Error| error.to_string()));
    let context = context.clone().map_err(Error::Device)?;
    // SAFETY: the context is never released.
    unsafe { call!(cuCtxSetCurrent(context as sys::CUcontext)) }
}

/// The VRAM that no process holds.
pub fn free_bytes() -> Result<usize> {
    bind()?;
    let (mut free, mut total) = (0, 0);
    // SAFETY: the pointers are to live locals.
    unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
}
