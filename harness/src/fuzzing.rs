//! Entries for the targets in `.fuzz/`.

use crate::error::BadInput;
use crate::manifest::{self, Builds, Request};
use std::path::Path;

/// Reads a manifest for a run or a gate. It panics at an error that does not count as bad input.
pub fn load_manifest(path: &Path, set: Vec<String>, only: Vec<String>, gate: bool) {
    let builds = if gate { Builds::BaseWithSameTokens } else { Builds::Head };
    if let Err(error) = manifest::load(&Request { manifest: path.into(), model: Vec::new(), set, only }, builds) {
        assert!(error.is::<BadInput>(), "{error:#}");
    }
}

/// Reads a task's questions, or refuses them.
pub fn parse_task(text: &str) {
    drop(crate::oracle::task::parse(text));
}
