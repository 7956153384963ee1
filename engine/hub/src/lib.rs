//! Finds a model: Hugging Face downloads, safetensors imports and seeded models.
//!
//! A MODEL is a GGUF file, a first shard, a safetensors folder, `hf:owner/repo[@revision][:quant]` or
//! `synth:preset[:quant]`. [`resolve`] turns any of them into the path of a GGUF file.

mod blueprint;
mod cache;
mod digest;
mod error;
mod hf;
mod import;
mod names;
mod part;
mod progress;
mod source;
mod stored;
mod synth;
mod token_type;

pub use error::{Error, Result};
pub use stored::{Stored, StoredKind};
pub use synth::presets;

use hf::{Choice, Repository};
use source::Source;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use strata_gguf::{Gguf, WeightType};
use synth::Synth;

/// The GGUF file for `model`, which is downloaded, imported or generated unless the cache has it.
pub fn resolve(model: &str) -> Result<PathBuf> {
    Hub::from_env().resolve(model)
}

/// The metadata and the tensor table of `model`, without its weights. See [`Hub::headers`].
pub fn headers(model: &str) -> Result<Gguf> {
    Hub::from_env().headers(model)
}

/// The MODEL for an encoder of images. In a repository, that is an mmproj file and not the model itself.
pub fn mmproj(name: &str) -> String {
    match Source::parse(name) {
        Ok(Source::Hf { label, .. }) => {
            let repository = label.map_or(name.trim(), |label| &name.trim()[..name.trim().len() - label.len() - 1]);
            format!("{repository}:{}{}", hf::MMPROJ, label.unwrap_or_default())
        }
        _ => name.into(),
    }
}

/// Writes `model` as the single GGUF file `out`, which must not exist yet. See [`Hub::import`].
pub fn import(model: &str, out: impl AsRef<Path>, quant: Option<WeightType>) -> Result<()> {
    Hub::from_env().import(model, out, quant)
}

/// Where models are kept and where they come from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The folder of imported and seeded models.
    pub cache: PathBuf,
    /// The folder of downloads, shared with other Hugging Face clients.
    pub hf_cache: PathBuf,
    /// The address of Hugging Face, or of a mirror.
    pub endpoint: String,
    /// The access token for private and gated repositories.
    pub token: Option<String>,
    /// Whether to use only what is already downloaded.
    pub offline: bool,
}

impl Hub {
    /// The settings of `STRATA_CACHE`, `XDG_CACHE_HOME` and the usual `HF_*` variables.
    pub fn from_env() -> Self {
        Self::from_vars(|name| std::env::var_os(name))
    }

    /// The same, with `lookup` in place of the environment.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let var = |name| lookup(name).filter(|value| !value.is_empty());
        let text = |name| var(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| var(name).map(strata_system::expand_home);
        let [cache, caches] = strata_system::cache_folders(&lookup);
        let hf_home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || strata_system::read_text(path("HF_TOKEN_PATH").unwrap_or(hf_home.join("token"))).ok();
        Self {
            cache,
            hf_cache: path("HF_HUB_CACHE").unwrap_or_else(|| hf_home.join("hub")),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: text("HF_TOKEN").or_else(|| Some(saved_token()?.trim().into())).filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|on| matches!(&*on.to_lowercase(), "1" | "true" | "yes" | "on")),
        }
    }

    /// The GGUF file for `model`, which is downloaded, imported or generated unless the cache has it.
    pub fn resolve(&self, model: &str) -> Result<PathBuf> {
        match Source::parse(model)? {
            Source::File(path) => Ok(path),
            Source::Folder(folder) => {
                let (title, state) = (import::folder_name(&folder), import::fingerprint(self, &folder)?);
                // The folder may have had another name when it was imported.
                let name = cache::name_ending_in(&self.cache, &import::cache_name("", &state, None))
                    .unwrap_or_else(|| import::cache_name(&title, &state, None));
                cache::get_or_make(&self.cache, &name, |out| import::folder(&folder, &title, None, out))
            }
            Source::Synth { preset, quant } => {
                let synth = Synth::new(preset, quant)?;
                cache::get_or_make(&self.cache, &synth.cache_name(), |out| synth.blueprint().write(out, &[]))
            }
            Source::Hf { address, label } => Repository::with(self, address, |repository| {
                let name = |quant| import::cache_name(address.id, repository.commit(), quant);
                let quant = import::parse_quant(model, label);
                // A finished import outlives the download that it was made from.
                if let Some(path) = quant.as_ref().ok().and_then(|&quant| cache::get(&self.cache, &name(quant))) {
                    return Ok(path);
                }
                match repository.choose(label)? {
                    Choice::Gguf(shards) => repository.download_gguf(&shards),
                    Choice::Safetensors => {
                        let quant = quant?;
                        cache::get_or_make(&self.cache, &name(quant), |out| {
                            import::folder(&repository.download_safetensors()?, address.name(), quant, out)
                        })
                    }
                }
            }),
        }
    }

    /// The metadata and the tensor table of `model`, without generating a preset or downloading a whole GGUF file.
    /// Safetensors are imported first.
    ///
    /// The result is for planning and inspection: its tensors may have no bytes, and its paths may not exist.
    pub fn headers(&self, model: &str) -> Result<Gguf> {
        let found = match Source::parse(model)? {
            Source::Synth { preset, quant } => {
                let synth = Synth::new(preset, quant)?;
                let outline = || synth.blueprint().outline(&cache::model_path(&self.cache, &synth.cache_name()));
                cache::get(&self.cache, &synth.cache_name()).is_none().then(outline).transpose()?
            }
            Source::Hf { address, label } => {
                Repository::peek(self, address, |repository| match repository.choose(label) {
                    Ok(Choice::Gguf(shards)) => repository.download_headers(&shards),
                    _ => Ok(None),
                })?
            }
            Source::File(_) | Source::Folder(_) => None,
        };
        found.map_or_else(|| Ok(Gguf::open(self.resolve(model)?)?), Ok)
    }

    /// Writes `model` as the single GGUF file `out`, which must not exist yet.
    ///
    /// `quant` means what `:quant` does in a MODEL. For a GGUF file it converts the matrices; without it, their bytes
    /// are kept, and shards are merged.
    pub fn import(&self, model: &str, out: impl AsRef<Path>, quant: Option<WeightType>) -> Result<()> {
        let out = out.as_ref();
        if out.symlink_metadata().is_ok() {
            return Err(Error::input(out.display(), "this exists already; remove it, or choose another name"));
        }
        if let Some(folder) = out.parent().filter(|folder| !Path::new(".").join(folder).is_dir()) {
            return Err(Error::input(out.display(), format!("there is no folder {}", folder.display())));
        }
        let agree = |named: Option<WeightType>| match (named, quant) {
            (Some(named), Some(quant)) if named != quant => {
                Err(Error::input(model, format!("this names {named}, but {quant} was asked for too; give one of them")))
            }
            _ => Ok(named.or(quant)),
        };
        match Source::parse(model)? {
            Source::File(path) => import::gguf(&Gguf::open(path)?, quant, out),
            Source::Folder(folder) => import::folder(&folder, &import::folder_name(&folder), quant, out),
            Source::Synth { preset, quant } => Synth::new(preset, agree(quant)?)?.blueprint().write(out, &[]),
            Source::Hf { address, label } => Repository::with(self, address, |repository| {
                match repository.choose(label.or(quant.map(WeightType::name)))? {
                    Choice::Gguf(shards) => {
                        let file = Gguf::open(repository.download_gguf(&shards)?)?;
                        import::gguf(&file, quant.filter(|_| label.is_some()), out)
                    }
                    Choice::Safetensors => {
                        let quant = agree(import::parse_quant(model, label.or(quant.map(WeightType::name)))?)?;
                        import::folder(&repository.download_safetensors()?, address.name(), quant, out)
                    }
                }
            }),
        }
    }
}
