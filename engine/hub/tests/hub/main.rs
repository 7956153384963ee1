//! The crate through its public interface. Downloads come from a server that each test starts on the loopback.

mod checkpoint;
mod download;
mod import;
#[cfg(unix)]
mod interrupted;
mod server;
mod sources;

use ring::digest;
use std::path::Path;
use strata_hub::Hub;

/// A hub that keeps everything under `dir`, and asks no server.
fn hub(dir: &Path) -> Hub {
    let mut hub = Hub::from_vars(|name| (name == "XDG_CACHE_HOME").then(|| dir.into()));
    hub.offline = true;
    hub
}

fn hash(algorithm: &'static digest::Algorithm, bytes: &[u8]) -> String {
    hex::encode(digest::digest(algorithm, bytes))
}

fn sha256(bytes: &[u8]) -> String {
    hash(&digest::SHA256, bytes)
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: strata_hub::Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains(cause), "{error}");
}
