//! Fetches the NVRTC that a card lacks: NVIDIA's own package, which pip puts in Strata's cache.

use crate::card::Card;
use crate::nvrtc::{self, Needs, Unfit, places};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// For a CUDA 12 driver, and for a later one. CI compiles the kernels with both.
const PACKAGES: [&str; 2] = ["nvidia-cuda-nvrtc-cu12==12.9.86", "nvidia-cuda-nvrtc==13.0.88"];

const PYTHONS: [&str; 3] = if cfg!(windows) { ["py", "python", "python3"] } else { ["python3", "python", "py"] };

/// What [`setup`] came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There is no GPU that NVRTC would help, for this reason.
    NoGpu(String),
    /// This library serves already.
    Found(PathBuf),
    /// This library was fetched.
    Fetched(PathBuf),
}

/// Makes sure that the visible GPU of this index has an NVRTC. It needs no virtual environment and no root.
pub fn setup(index: usize) -> Result<Outcome, String> {
    let card = match Card::find(index) {
        Ok(card) => card,
        Err(why) => return Ok(Outcome::NoGpu(why)),
    };
    let needs = Needs::of(&card);
    match nvrtc::find(&needs) {
        Ok(nvrtc) => return Ok(Outcome::Found(nvrtc.path.clone())),
        Err(why) if nvrtc::named().is_some() => return Err(why),
        Err(_) => {}
    }
    let package = PACKAGES[usize::from(card.properties.driver.0 > 12)];
    let folder = places::own_folder().join(package.replace("==", "-"));
    fetch(package, &folder)?;
    let library =
        places::in_packages(&folder).pop().ok_or_else(|| format!("{package} holds no NVRTC for this system"))?;
    match needs.try_library(&library) {
        Ok(_) => Ok(Outcome::Fetched(library)),
        Err(Unfit::Unloadable(why) | Unfit::Version(why)) => Err(format!(
            "{why}; install the CUDA toolkit that fits the card and the driver, or name its NVRTC in STRATA_NVRTC"
        )),
    }
}

/// The folder takes its name only when it is whole.
fn fetch(package: &str, folder: &Path) -> Result<(), String> {
    let pip = |python: &str| {
        let mut command = Command::new(python);
        command.args(["-m", "pip"]).env("PIP_REQUIRE_VIRTUALENV", "0").stdin(Stdio::null());
        command
    };
    let has_pip = |python: &&str| pip(python).arg("--version").output().is_ok_and(|output| output.status.success());
    let python = PYTHONS.into_iter().find(has_pip).ok_or(
        "this needs Python with pip, and none is on the PATH; install it (python3-pip on Debian and Ubuntu, python.org's on Windows)",
    )?;
    let parent = folder.parent().expect("it lies in the cache");
    let unwritable = |cause| {
        format!("cannot write in {}: {cause}; set STRATA_CACHE to a folder that can be written", parent.display())
    };
    let partial = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent)).map_err(unwritable)?;
    tracing::info!("fetching {package}, about 90 MB, with pip");
    let options = ["--no-user", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--no-cache-dir"];
    let status = pip(python)
        .args(["install", package])
        .args(options)
        .arg("--target")
        .arg(partial.path())
        .stdout(std::io::stderr())
        .status();
    if !status.is_ok_and(|status| status.success()) {
        return Err(format!("pip could not fetch {package}; mend what it says above, and run `strata setup` again"));
    }
    // What has the name already did not serve.
    fs::remove_dir_all(folder).ok();
    fs::rename(partial.path(), folder).map_err(unwritable)
}
