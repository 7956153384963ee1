//! Chooses the NVRTC that fits a card and its driver.

mod library;
pub mod places;

pub use library::Nvrtc;

use crate::card::Card;
use crate::driver::Version;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// The oldest that compiles the kernels.
const OLDEST: Version = Version(12, 2);

/// What an NVRTC must fit.
pub struct Needs {
    pub arch: u32,
    /// The CUDA version of the driver, if the kernels are to run.
    pub driver: Option<Version>,
    /// Whether the driver finishes the kernels from PTX.
    pub to_ptx: bool,
}

impl Needs {
    pub fn of(card: &Card) -> Self {
        Self { arch: card.arch, driver: Some(card.properties.driver), to_ptx: card.emulates() }
    }

    /// What keeps a version that compiles for these architectures from serving, if anything does.
    fn objection(&self, version: Version, archs: &[u32]) -> Option<String> {
        // A driver loads the machine code of any version with its own major number, but no PTX that is later than it.
        let too_new = |driver: &Version| if self.to_ptx { version > *driver } else { version.0 > driver.0 };
        match self.driver.filter(too_new) {
            Some(driver) => Some(format!("too new for a CUDA {driver} driver")),
            None if version < OLDEST => Some(format!("older than {OLDEST}")),
            None => (!archs.contains(&self.arch)).then(|| format!("which does not know sm_{}", self.arch)),
        }
    }

    /// The library at a path, if it serves, or else why not. Each is loaded once, and stays.
    pub fn try_library(&self, path: &Path) -> Result<Arc<Nvrtc>, Unfit> {
        static LOADED: Mutex<Vec<Arc<Nvrtc>>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let nvrtc = match loaded.iter().find(|nvrtc| nvrtc.path == path) {
            Some(nvrtc) => nvrtc.clone(),
            None => loaded.push_mut(Nvrtc::load(path).map_err(Unfit::Unloadable)?.into()).clone(),
        };
        match self.objection(nvrtc.version, &nvrtc.archs) {
            Some(why) => Err(Unfit::Version(format!("{} is version {}, {why}", path.display(), nvrtc.version))),
            None => Ok(nvrtc),
        }
    }
}

/// Why a library does not serve.
pub enum Unfit {
    Unloadable(String),
    Version(String),
}

/// The library that `STRATA_NVRTC` names, or else the first that fits in the usual places. The error ends a sentence,
/// and says what to do.
pub fn find(needs: &Needs) -> Result<Arc<Nvrtc>, String> {
    if let Some(path) = named() {
        return needs.try_library(&path).map_err(|(Unfit::Unloadable(why) | Unfit::Version(why))| {
            format!("STRATA_NVRTC does not name one that serves: {why}; unset it, and run `strata setup`")
        });
    }
    let mut objections = Vec::new();
    for path in places::candidates() {
        match needs.try_library(&path) {
            Ok(nvrtc) => return Ok(nvrtc),
            Err(Unfit::Version(why)) => objections.push(why),
            Err(Unfit::Unloadable(_)) => {}
        }
    }
    let why = if objections.is_empty() { "none was found".into() } else { objections.join(", and ") };
    Err(format!("{why}; run `strata setup`"))
}

/// The path in `STRATA_NVRTC`.
pub fn named() -> Option<PathBuf> {
    std::env::var_os("STRATA_NVRTC").filter(|path| !path.is_empty()).map(strata_system::expand_home)
}

#[test]
fn a_version_must_fit_the_driver_and_know_the_card() {
    let objection = |arch, driver, to_ptx, version| {
        Needs { arch, driver: Some(driver), to_ptx }.objection(version, &[80, 86, 90]).unwrap_or_default()
    };
    assert_eq!(objection(86, Version(12, 4), false, Version(13, 0)), "too new for a CUDA 12.4 driver");
    assert_eq!(objection(86, Version(12, 4), false, Version(12, 9)), "");
    assert_eq!(objection(86, Version(12, 4), true, Version(12, 9)), "too new for a CUDA 12.4 driver");
    assert_eq!(objection(86, Version(13, 0), false, Version(12, 2)), "");
    assert_eq!(objection(86, Version(13, 0), false, Version(12, 1)), "older than 12.2");
    assert_eq!(objection(120, Version(13, 0), false, Version(12, 6)), "which does not know sm_120");
}
