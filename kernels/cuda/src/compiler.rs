//! Compiles kernels in parallel, and keeps the results on disk.

use crate::gpu::{Gpu, OLDEST_ARCH};
use crate::kernel::{HEADERS, Kernel, Source};
use crate::lower;
use crate::nvrtc::nvrtc;
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_ops::{Error, Limits, Program, Result};

/// The options that every kernel is compiled with.
fn options(gpu: &Gpu) -> Vec<String> {
    let target = format!("--gpu-architecture={}_{}", if gpu.emulates() { "compute" } else { "sm" }, gpu.arch);
    vec![target, "--std=c++17".into(), "--fmad=false".into()]
}

fn compile(kernel: &Kernel, gpu: &Gpu, options: &[String]) -> Result<(Vec<u8>, String)> {
    let compiled = nvrtc().and_then(|nvrtc| nvrtc.compile(&kernel.text(), &HEADERS, options, gpu.emulates()));
    let (name, arch) = (kernel.source.name(), gpu.arch);
    compiled.map_err(|why| Error::Device(format!("compiling {name} for sm_{arch}: {why}\n{}", kernel.defines)))
}

/// The file for a kernel's image, named by all that went into it.
fn cache_path(kernel: &Kernel, options: &[String]) -> Option<PathBuf> {
    static COMMON: LazyLock<Sha256> = LazyLock::new(|| {
        let version = format!("{:?}", nvrtc().map(|nvrtc| nvrtc.version));
        HEADERS.iter().fold(Sha256::new().chain_update(version), |hash, (_, text)| hash.chain_update(text))
    });
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(strata_system::expand_home);
    let system = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let root = variable("STRATA_CACHE").or_else(|| Some(system()?.join("strata")))?;
    let digest = COMMON.clone().chain_update(options.concat()).chain_update(kernel.text()).finalize();
    let hex: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    Some(root.join("kernels").join(format!("{}-{hex}.v1", kernel.source.name())))
}

/// A cached file is the image and then its SHA-256. A damaged one counts as absent, and is written anew.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let digest = image.split_off(image.len().checked_sub(32)?);
    (Sha256::digest(&image)[..] == digest[..]).then_some(image)
}

fn write_cached(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the path has a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &Sha256::digest(image)].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

/// A kernel's image, from the cache if it is there.
pub fn image(kernel: &Kernel, gpu: &Gpu) -> Result<Vec<u8>> {
    let options = options(gpu);
    let path = cache_path(kernel, &options);
    if let Some(image) = path.as_deref().and_then(read_cached) {
        return Ok(image);
    }
    let (image, _) = compile(kernel, gpu, &options)?;
    if let Some((path, Err(error))) = path.map(|path| (path.clone(), write_cached(&path, &image))) {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| tracing::warn!("kernels will be compiled at each start: {}: {error}", path.display()));
    }
    Ok(image)
}

/// Applies `work` to each item on several threads, each with a state of its own, and keeps the results' order.
pub fn in_parallel<T: Sync, S, R: Send>(
    items: &[T],
    threads: usize,
    start: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut state = start()?;
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&i| i < items.len());
        let done: Result<Vec<_>> = indices.map(|index| Ok((index, work(&mut state, &items[index])?))).collect();
        done.inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    let mut results = Vec::with_capacity(items.len());
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.max(1).min(items.len())).map(|_| scope.spawn(worker)).collect();
        let mut done = workers.into_iter().map(|worker| worker.join().expect("a worker does not panic"));
        done.try_for_each(|part| part.map(|part| results.extend(part)))
    })?;
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// All the threads that the machine has. Compiling is over in seconds, and the user waits for it.
pub fn compile_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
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

/// Compiles for an architecture every kernel that some programs could launch. It needs NVRTC, but no GPU.
/// Every source file must have a form for the oldest architecture, so there it is an error if they leave one unused.
pub fn compile_all(programs: &[(Program, Limits)], arch: u32) -> Result<Vec<CompiledKernel>> {
    let gpu = Gpu { arch, own_arch: arch, ..Gpu::assumed(0) };
    let of_program = |(program, limits): &(Program, Limits)| {
        [false, true].into_iter().flat_map(|tiered| lower::kernels(program, limits, &gpu, tiered)).collect::<Vec<_>>()
    };
    let tools = [Source::Stamp, Source::ReadAll].map(Source::kernel);
    let kernels = Vec::from_iter(programs.iter().flat_map(of_program).chain(tools).collect::<BTreeSet<_>>());
    if arch == OLDEST_ARCH
        && let Some(unused) = Source::ALL.iter().find(|&&source| kernels.iter().all(|k| k.source != source))
    {
        return Err(Error::Refused(format!("no program launches {}", unused.name())));
    }
    let options = [options(&gpu), vec!["--ptxas-options=-v".into()]].concat();
    in_parallel(
        &kernels,
        compile_threads(),
        || Ok(()),
        |(), kernel| {
            let (cubin, log) = compile(kernel, &gpu, &options)?;
            Ok(CompiledKernel { name: kernel.source.name(), defines: kernel.defines.clone(), log, cubin })
        },
    )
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
