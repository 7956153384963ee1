//! Compiles kernels, and keeps the results on disk.

use crate::card::HOPPER;
use crate::nvrtc::{self, Needs, Nvrtc};
use crate::sources::{HEADERS, defines, text};
use std::sync::Arc;
use strata_gpu::in_parallel;
use strata_gpu::kernel::Launch;
use strata_ops::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

pub use strata_gpu::KernelCache;

pub struct Compiler {
    nvrtc: Arc<Nvrtc>,
    arch: u32,
    to_ptx: bool,
    options: Vec<String>,
    cache: KernelCache,
    /// Of all that goes into every image.
    hash: Xxh3,
}

impl Compiler {
    pub fn new(nvrtc: Arc<Nvrtc>, arch: u32, to_ptx: bool, cache: KernelCache) -> Self {
        let target = match arch {
            _ if to_ptx => format!("--gpu-architecture=compute_{arch}"),
            HOPPER => format!("--gpu-architecture=sm_{arch}a"),
            _ => format!("--gpu-architecture=sm_{arch}"),
        };
        let options = vec![target, "--std=c++17".into(), "--fmad=false".into()];
        let mut hash = Xxh3::new();
        hash.update(format!("{} {options:?}", nvrtc.version).as_bytes());
        HEADERS.iter().for_each(|(_, text)| hash.update(text.as_bytes()));
        Self { nvrtc, arch, to_ptx, options, cache, hash }
    }

    /// The image and the log.
    fn compile(&self, launch: &Launch, text: &str) -> Result<(Vec<u8>, String)> {
        let (name, arch) = (<&str>::from(launch.kernel.source), self.arch);
        let compiled = self.nvrtc.compile(text, &HEADERS, &self.options, self.to_ptx);
        compiled.map_err(|why| Error::Device(format!("compiling {name} for sm_{arch}: {why}\n{}", defines(launch))))
    }

    /// The image of a launch's kernel, from the cache if it is there.
    pub fn image(&self, launch: &Launch) -> Result<Vec<u8>> {
        let (text, mut hash) = (text(launch), self.hash.clone());
        hash.update(text.as_bytes());
        let name = format!("{}-{:032x}.v2", <&str>::from(launch.kernel.source), hash.digest128());
        self.cache.get_or_build(&name, || Ok(self.compile(launch, &text)?.0))
    }
}

/// A kernel that [`compile_all`] built.
#[derive(Clone, Debug)]
pub struct CompiledKernel {
    /// Its name.
    pub name: &'static str,
    /// The macros that specialise it.
    pub defines: String,
    /// What the assembler says of its registers, spills and shared memory.
    pub log: String,
    /// The cubin.
    pub cubin: Vec<u8>,
}

/// Compiles the kernels of some launches for an architecture. It needs NVRTC, but no GPU.
pub fn compile_all(launches: &[Launch], arch: u32) -> Result<Vec<CompiledKernel>> {
    let nvrtc = nvrtc::find(&Needs { arch, driver: None, to_ptx: false }).map_err(Error::Device)?;
    let mut compiler = Compiler::new(nvrtc, arch, false, KernelCache::Off);
    compiler.options.push("--ptxas-options=-v".into());
    let compile = |_: &mut (), launch: &Launch| {
        let (cubin, log) = compiler.compile(launch, &text(launch))?;
        Ok(CompiledKernel { name: launch.kernel.source.into(), defines: defines(launch), log, cubin })
    };
    in_parallel(launches, std::thread::available_parallelism().map_or(1, usize::from), || Ok(()), compile)
}
