//! `strata doctor` and `strata setup`.

use crate::output::print;
use anyhow::{Result, anyhow, bail};
use strata_cuda::Outcome;
use strata_runtime::Machine;

pub(crate) fn doctor() -> Result<()> {
    let (hub, machine) = (strata_hub::Hub::from_env(), Machine::probe());
    print(format_args!("strata    {}\n", env!("CARGO_PKG_VERSION")))?;
    print(format_args!("models    {}\ndownloads {}\n{machine}", hub.cache.display(), hub.hf_cache.display()))?;
    test_gpu(&machine)
}

pub(crate) fn setup() -> Result<()> {
    match strata_cuda::setup(0).map_err(|why| anyhow!(why))? {
        Outcome::NoGpu(why) => print(format_args!("nothing to fetch, since only CUDA needs NVRTC: {why}\n"))?,
        Outcome::Found(path) => print(format_args!("NVRTC     is there already: {}\n", path.display()))?,
        Outcome::Fetched(path) => print(format_args!("NVRTC     was fetched: {}\n", path.display()))?,
    }
    test_gpu(&Machine::probe())
}

fn test_gpu(machine: &Machine) -> Result<()> {
    match machine.test_gpu() {
        None => Ok(()),
        Some(Ok(())) => Ok(print("test      a kernel was compiled and ran, so the GPU works\n")?),
        Some(Err(error)) => bail!("the GPU does not work, and models need --device cpu until it does: {error}"),
    }
}
