//! Owned handles over the CUDA driver. No other module calls it.

use cudarc::driver::sys::{self, CUresult};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};
use strata_ops::{Error, Result};

/// Calls the driver, and turns a failure into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

/// Declares an owned handle in a context, which any thread may use and drop.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($raw:ty), $destroy:ident) => {
        $(#[$doc])*
        pub struct $name($raw, Context);

        // SAFETY: the driver's handles belong to the context and not to a thread, and its calls lock them.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is live and is not used again. A failure leaves nothing to be done.
                self.1.bind().and_then(|()| unsafe { call!($destroy(self.0)) }).ok();
            }
        }
    };
}

// These come after the macros, which they use.
mod memory;
mod stream;

pub use memory::{DeviceMemory, HostMemory, Registration};
pub use stream::{Function, Stream};

fn check(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("the GPU's driver refused {function}"))),
        _ => Err(Error::Device(format!("the GPU's driver answered {function} with {result:?}"))),
    }
}

/// A version of CUDA: its major and its minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// What the driver says of a device.
pub struct Properties {
    pub name: String,
    pub uuid: [u8; 16],
    pub total_bytes: usize,
    pub arch: u32,
    pub multiprocessors: usize,
    /// Whether its VRAM is a part of RAM.
    pub integrated: bool,
    /// Of its VRAM, in bytes a second.
    pub bandwidth: f64,
    /// The latest CUDA that the driver supports.
    pub driver: Version,
}

/// Describes a visible device without making a context, or gives `None` if there is no driver.
pub fn properties(index: usize) -> Option<Result<Properties>> {
    // SAFETY: this only tries to load the driver's library. Without the check, the first call would panic.
    unsafe { sys::is_culib_present() }.then(|| {
        use sys::CUdevice_attribute::*;
        let (mut device, mut name, mut total_bytes, mut version) = (0, [0; 256], 0, 0);
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: each pointer is to a live local of the right size, and the driver ends the name with a zero.
        unsafe {
            call!(cuDriverGetVersion(&mut version))?;
            let driver = Version(version / 1000, version % 1000 / 10);
            // An older one lacks calls that are made here.
            if driver.0 < 12 {
                return Err(Error::Device(format!("it is for CUDA {driver}; install version 525 or later")));
            }
            call!(cuInit(0))?;
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
            let attribute = |which| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as u32)
            };
            // The clock is in kHz and the bus in bits, and data moves on both edges.
            let [clock, bus] = [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH]
                .map(|which| attribute(which).map_or(0.0, f64::from));
            Ok(Properties {
                bandwidth: 2e3 * clock * bus / 8.0,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                #[allow(clippy::unnecessary_cast, reason = "C's char is unsigned on Arm")]
                uuid: uuid.bytes.map(|byte| byte as u8),
                total_bytes,
                arch: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                driver,
            })
        }
    })
}

/// How many devices are visible.
pub fn count() -> usize {
    let mut count = 0;
    if let Some(Ok(_)) = properties(0) {
        // SAFETY: the driver is initialised, and the pointer is to a live local.
        unsafe { call!(cuDeviceGetCount(&mut count)) }.ok();
    }
    count as usize
}

/// The process's one context on a device. It is never released.
#[derive(Clone, Copy)]
pub struct Context(usize);

impl Context {
    /// That of a device for which [`properties`] has succeeded. It is then current on this thread.
    pub fn of(index: usize) -> Result<Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = contexts.get(&index) {
            return context.bind().map(|()| context);
        }
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: the driver is initialised, and the pointers are to live locals.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            // The default stack takes 1 KiB for every thread that the card can hold. The driver grows it on demand.
            call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0)).ok();
        }
        Ok(*contexts.entry(index).or_insert(Self(context as usize)))
    }

    /// Makes it current on this thread.
    fn bind(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.0 as sys::CUcontext)) }
    }

    /// The VRAM that no process holds.
    pub fn free_bytes(self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        self.bind().and_then(|()| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }).map(|()| free)
    }
}
