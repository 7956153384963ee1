//! Tests that need a way into the engine that users do not have.

mod desktop;
mod failing;
mod mtp;
mod stages;

use crate::Options;

/// The options for a preset, which is written once for all tests.
fn options(preset: &str) -> Options {
    let cache = std::env::temp_dir().join("strata-test-models");
    let hub = strata_hub::Hub::from_vars(|name| (name == "STRATA_CACHE").then(|| cache.clone().into()));
    let mut options = Options::new(hub.resolve(preset).unwrap().to_str().unwrap());
    options.threads = Some(1);
    options
}
