//! Owned handles over the CUDA driver. No other module calls it.

use cudarc::driver::sys::{self, CUresult};
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use strata_ops::{Error, Result};

/// Calls the driver, and turns a failure into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

fn check(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!(
            "the GPU's driver refused {function}; close other programs that use the GPU, or lower --vram-budget-mib"
        ))),
        _ => Err(Error::Device(format!("the GPU's driver answered {function} with {result:?}"))),
    }
}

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

handle!(
    /// VRAM.
    DeviceMemory(sys::CUdeviceptr), cuMemFree_v2
);
handle!(
    /// A queue of work.
    Stream(sys::CUstream), cuStreamDestroy_v2
);
handle!(
    /// A point in a stream.
    Event(sys::CUevent), cuEventDestroy_v2
);
handle!(
    /// Recorded launches.
    Graph(sys::CUgraphExec), cuGraphExecDestroy
);
handle!(Module(sys::CUmodule), cuModuleUnload);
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

/// A loaded kernel.
pub struct Function {
    raw: sys::CUfunction,
    _module: Module,
}

// SAFETY: as for the module that it lives in.
unsafe impl Send for Function {}

impl Function {
    /// Loads a cubin, or PTX that ends in a zero. Launches may ask for up to `shared_limit` bytes of shared memory.
    pub fn load(image: &[u8], name: &str, shared_limit: usize) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        let name = CString::new(name).expect("a kernel's name has no zero");
        let (mut module, mut raw, mut fixed) = (null_mut(), null_mut(), 0);
        // SAFETY: the image came whole from NVRTC, and the other pointers are to live locals.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            let module = Module(module);
            call!(cuModuleGetFunction(&mut raw, module.0, name.as_ptr()))?;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw))?;
            call!(cuFuncSetAttribute(
                raw,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_limit as i32 - fixed
            ))?;
            Ok(Self { raw, _module: module })
        }
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Event {
    pub fn new() -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }
            .map(|()| Self(raw))
    }
}

// Addresses on the device are not checked by Rust. They come from `layout`, `arena` and the owned handles above, which
// outlive all queued work.
impl Stream {
    pub fn new() -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }
            .map(|()| Self(raw))
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(event.0, self.0)) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.0, event.0, 0)) }
    }

    pub fn clear(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuMemsetD8Async(to.0, 0, bytes, self.0)) }
    }

    /// Queues a copy between VRAM and pinned RAM, in any direction.
    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuMemcpyAsync(to.0, from.0, bytes, self.0)) }
    }

    /// Queues a copy from RAM. Unless that is pinned, the driver has read it when the call returns.
    pub fn upload<T: Plain>(&self, to: Address, from: &[T]) -> Result<()> {
        // SAFETY: the slice is live for the call.
        unsafe { call!(cuMemcpyAsync(to.0, from.as_ptr() as u64, size_of_val(from), self.0)) }
    }

    /// Copies to RAM, and waits for it.
    pub fn download<T: Plain>(&self, to: &mut [T], from: Address) -> Result<()> {
        // SAFETY: the slice is live until the stream has finished.
        unsafe { call!(cuMemcpyAsync(to.as_mut_ptr() as u64, from.0, size_of_val(to), self.0)) }?;
        self.finish()
    }

    /// Queues a kernel whose one parameter is `args`. With `overlap` it may start before the last kernel has ended.
    pub fn launch(&self, function: &Function, shape: Shape, args: &[u8], overlap: bool) -> Result<()> {
        // SAFETY: the attribute is plain C data, for which zeros are valid.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let [x, y, z] = shape.grid.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: shape.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes as u32,
            hStream: self.0,
            attrs: &mut attribute,
            numAttrs: u32::from(overlap),
        };
        let mut parameters = [args.as_ptr().cast_mut().cast()];
        // SAFETY: the driver copies the parameter during the call, and the launcher made it as large as the kernel's.
        unsafe { call!(cuLaunchKernelEx(&config, function.raw, parameters.as_mut_ptr(), null::<()>() as _)) }
    }

    /// Records what `queue` launches on this stream, without running it.
    pub fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut runnable) = (null_mut(), null_mut());
        // SAFETY: the stream is live, the pointers are to live locals, and the capture ends even if `queue` fails.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let queued = queue();
            call!(cuStreamEndCapture(self.0, &mut graph))?;
            let made = queued.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut runnable, graph, 0)));
            call!(cuGraphDestroy(graph)).and(made.map(|()| Graph(runnable)))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuGraphLaunch(graph.0, self.0)) }
    }
}
