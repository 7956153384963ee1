//! Compiles kernels, and keeps the results on disk.

use crate::nvrtc::{self, Needs, Nvrtc};
use crate::sources::{HEADERS, defines, text};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_gpu::in_parallel;
use strata_gpu::kernel::Launch;
use strata_ops::{Error, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// Whether compiled kernels are kept in Strata's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum KernelCache {
    On,
    Off,
}

pub struct Compiler {
    nvrtc: Arc<Nvrtc>,
    arch: u32,
    to_ptx: bool,
    options: Vec<String>,
    /// The folder of images, and the hash of all that goes into every one.
    cache: Option<(PathBuf, Xxh3)>,
}

impl Compiler {
    pub fn new(nvrtc: Arc<Nvrtc>, arch: u32, to_ptx: bool, cache: KernelCache) -> Self {
        let target = format!("--gpu-architecture={}_{arch}", if to_ptx { "compute" } else { "sm" });
        let options = vec![target, "--std=c++17".into(), "--fmad=false".into()];
        let mut hash = Xxh3::new();
        hash.update(format!("{} {options:?}", nvrtc.version).as_bytes());
        HEADERS.iter().for_each(|(_, text)| hash.update(text.as_bytes()));
        let cache = (cache == KernelCache::On).then(|| (strata_system::cache_folder().join("kernels"), hash));
        Self { nvrtc, arch, to_ptx, options, cache }
    }

    /// The image and the log.
    fn compile(&self, launch: &Launch, text: &str) -> Result<(Vec<u8>, String)> {
        let (name, arch) = (<&str>::from(launch.kernel.source), self.arch);
        let compiled = self.nvrtc.compile(text, &HEADERS, &self.options, self.to_ptx);
        compiled.map_err(|why| Error::Device(format!("compiling {name} for sm_{arch}: {why}\n{}", defines(launch))))
    }

    /// The image of a launch's kernel, from the cache if it is there.
    pub fn image(&self, launch: &Launch) -> Result<Vec<u8>> {
        let text = text(launch);
        let path = self.cache.clone().map(|(folder, mut hash)| {
            hash.update(text.as_bytes());
            folder.join(format!("{}-{:032x}.v2", <&str>::from(launch.kernel.source), hash.digest128()))
        });
        if let Some(image) = path.as_deref().and_then(read_cached) {
            return Ok(image);
        }
        let (image, _) = self.compile(launch, &text)?;
        if let Some((path, Err(error))) = path.map(|path| (path.clone(), write_cached(&path, &image))) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| tracing::warn!("kernels will be compiled at each start: {}: {error}", path.display()));
        }
        Ok(image)
    }
}

/// A cached file is the image and then its hash. A damaged one counts as absent, and is written anew.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let digest = image.split_off(image.len().checked_sub(size_of::<u128>())?);
    (xxh3_128(&image).to_le_bytes()[..] == digest[..]).then_some(image)
}

fn write_cached(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the path has a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &xxh3_128(image).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_image_counts_as_absent() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/image");
        write_cached(&path, b"an image").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"an image");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[1..], &whole[..whole.len() - 1], &[]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
