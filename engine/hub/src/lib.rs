//! Finds a model: Hugging Face downloads, safetensors imports and seeded models.

mod blueprint;
mod cache;
mod error;
mod progress;
mod shape;
mod synth;

pub use error::{Error, Result};
pub use synth::presets;

use std::path::{Path, PathBuf};
use strata_gguf::WeightType;

fn seeded(model: &str, quant: Option<WeightType>) -> Result<Option<synth::Synth>> {
    let Some(rest) = model.strip_prefix("synth:") else { return Ok(None) };
    match rest.split_once(':') {
        Some((name, ty)) => synth::Synth::new(name, Some(ty.parse().map_err(|error| Error::input(model, error))?)),
        None => synth::Synth::new(rest, quant),
    }
    .map(Some)
}

/// The GGUF file for `model`: a path, or `synth:preset[:quant]`.
pub fn resolve(model: &str) -> Result<PathBuf> {
    let Some(synth) = seeded(model, None)? else {
        return Path::new(model).metadata().map(|_| model.into()).map_err(Error::io("read", model.as_ref()));
    };
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/strata");
    let root = std::env::var_os("STRATA_CACHE").map_or_else(default, PathBuf::from);
    cache::get_or_make(&root, &synth.cache_name(), |path| synth.blueprint().write(path))
}

/// Writes a preset to `out`.
pub fn import(model: &str, out: impl AsRef<Path>, quant: Option<WeightType>) -> Result<()> {
    seeded(model, quant)?.ok_or_else(|| Error::input(model, "not a preset"))?.blueprint().write(out.as_ref())
}
