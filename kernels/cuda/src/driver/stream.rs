//! Kernels, and the streams and graphs that run them.

use super::{Context, check};
use cudarc::driver::sys::{self, CUresult};
use std::ffi::CString;
use std::ptr::null_mut;
use strata_gpu::kernel::Launch;
use strata_gpu::{Address, Handle, Queue, Queued};
use strata_ops::Result;

handle!(Stream(sys::CUstream), cuStreamDestroy_v2);
handle!(Event(sys::CUevent), cuEventDestroy_v2);
handle!(Graph(sys::CUgraphExec), cuGraphExecDestroy);
handle!(Module(sys::CUmodule), cuModuleUnload);

/// A loaded kernel.
pub struct Function {
    raw: sys::CUfunction,
    /// The size of its one parameter.
    args_bytes: usize,
    _module: Module,
}

// SAFETY: as for the module that it lives in.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Loads a launch's cubin, or PTX that ends in a zero, in the context that is current. Launches may ask for up to
    /// `shared_limit` bytes of shared memory.
    pub fn load(context: Context, image: &[u8], launch: &Launch, shared_limit: usize) -> Result<Self> {
        use sys::CUfunction_attribute::*;
        let name = CString::new(<&str>::from(launch.kernel.source)).expect("a kernel's name has no zero");
        let (mut module, mut raw, mut fixed) = (null_mut(), null_mut(), 0);
        // SAFETY: the image came whole from NVRTC, and the other pointers are to live locals.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            let module = Module(module, context);
            call!(cuModuleGetFunction(&mut raw, module.0, name.as_ptr()))?;
            call!(cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw))?;
            call!(cuFuncSetAttribute(
                raw,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_limit as i32 - fixed
            ))?;
            Ok(Self { raw, args_bytes: launch.args.bytes().len(), _module: module })
        }
    }
}

impl Stream {
    /// A stream in the context that is current.
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }
            .map(|()| Self(raw, context))
    }

    /// The stream, with its context current on this thread.
    fn bound(&self) -> Result<sys::CUstream> {
        self.1.bind().map(|()| self.0)
    }
}

impl Queue for Stream {
    fn clear(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuMemsetD8Async(to.0, 0, bytes, self.bound()?)) }
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuMemcpyAsync(to.0, from.0, bytes, self.bound()?)) }
    }

    fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the slice is live for the call.
        unsafe { call!(cuMemcpyAsync(to.0, from.as_ptr() as u64, from.len(), self.bound()?)) }
    }

    fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the slice is live until the stream has finished.
        unsafe { call!(cuMemcpyAsync(to.as_mut_ptr() as u64, from.0, to.len(), self.bound()?)) }?;
        self.finish()
    }

    fn launch(&self, Queued { function, launch, early }: Queued) -> Result<()> {
        let (function, mut args) = (function.get::<Function>(), launch.args.bytes());
        assert_eq!(args.len(), function.args_bytes, "the arguments of {:?}", launch.kernel);
        // SAFETY: the attribute is plain C data, for which zeros are valid.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let [x, y, z] = launch.grid.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.bound()?,
            attrs: &mut attribute,
            numAttrs: u32::from(early),
        };
        let mut parameters = [args.as_mut_ptr().cast()];
        // SAFETY: the driver copies the parameter during the call, and it is as large as the kernel's.
        unsafe { call!(cuLaunchKernelEx(&config, function.raw, parameters.as_mut_ptr(), null_mut())) }
    }

    fn record(&self, launches: &[Queued]) -> Result<Handle> {
        let (stream, mut graph, mut runnable) = (self.bound()?, null_mut(), null_mut());
        // SAFETY: the stream is live, the pointers are to live locals, and the capture ends even if a launch fails.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let queued = launches.iter().try_for_each(|&launch| self.launch(launch));
            call!(cuStreamEndCapture(stream, &mut graph))?;
            let made = queued.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut runnable, graph, 0)));
            call!(cuGraphDestroy(graph)).and(made.map(|()| Handle::new(Graph(runnable, self.1))))
        }
    }

    fn replay(&self, recording: &Handle) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuGraphLaunch(recording.get::<Graph>().0, self.bound()?)) }
    }

    fn fence(&self) -> Result<Handle> {
        let (stream, mut raw) = (self.bound()?, null_mut());
        // SAFETY: the pointer is to a live local, and then both handles are live.
        unsafe {
            call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Event(raw, self.1);
            call!(cuEventRecord(raw, stream)).map(|()| Handle::new(event))
        }
    }

    fn wait_for(&self, fence: &Handle) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.bound()?, fence.get::<Event>().0, 0)) }
    }

    /// Under Windows' driver model, a query is what sends the queued work.
    fn flush(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.bound()?) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        }
    }

    fn finish(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.bound()?)) }
    }
}
