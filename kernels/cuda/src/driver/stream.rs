//! Kernels, and the queues and graphs that run them.

use super::{Address, Plain, bind, check};
use cudarc::driver::sys::{self, CUresult};
use std::ffi::CString;
use std::ptr::null_mut;
use strata_ops::Result;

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

// Addresses on the device are not checked by Rust. They come from `layout`, `arena` and owned handles, which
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
        unsafe { call!(cuLaunchKernelEx(&config, function.raw, parameters.as_mut_ptr(), null_mut())) }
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
