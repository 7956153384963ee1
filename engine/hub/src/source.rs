//! The forms of a MODEL.

use crate::hf::{self, Address};
use crate::names::file_names;
use crate::{Error, Result};
use std::path::PathBuf;
use strata_gguf::WeightType;

pub(crate) enum Source<'a> {
    File(PathBuf),
    /// Safetensors, with `config.json` and a tokenizer.
    Folder(PathBuf),
    /// The label picks a GGUF file of the repository, or the type that its safetensors are imported as.
    Hf {
        address: Address<'a>,
        label: Option<&'a str>,
    },
    Synth {
        preset: &'a str,
        quant: Option<WeightType>,
    },
}

const FORMS: &str = "give a GGUF file, a safetensors folder, hf:owner/repo[:quant] or synth:preset[:quant]";

impl<'a> Source<'a> {
    pub(crate) fn parse(model: &'a str) -> Result<Self> {
        let with_label = |text: &'a str| text.split_once(':').map_or((text, None), |(name, label)| (name, Some(label)));
        match model.trim().split_once(':') {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("synth") => {
                let (preset, label) = with_label(rest);
                let quant = label.map(str::parse).transpose().map_err(|error| Error::input(model, error))?;
                Ok(Self::Synth { preset, quant })
            }
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("hf") => {
                let (name, label) = with_label(rest.trim_start_matches('/'));
                match Address::parse(name) {
                    Some(address) if label != Some("") => Ok(Self::Hf { address, label }),
                    _ => Err(Error::input(model, "the form is hf:owner/repo[@revision][:quant]")),
                }
            }
            Some(("http" | "https", _)) => Err(Error::input(model, format!("an address is not a model; {FORMS}"))),
            _ if model.is_empty() => Err(Error::input("the model's name is empty", FORMS)),
            _ => Self::local(model),
        }
    }

    fn local(model: &str) -> Result<Self> {
        let path = strata_system::expand_home(model);
        match path.metadata() {
            Ok(found) if found.is_dir() => Self::folder(path),
            Ok(_) => Ok(Self::File(path)),
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::io("read", &path)(cause)),
            Err(_) if crate::presets().any(|preset| preset == model) => {
                Err(Error::input(model, format!("no such file; for the preset, write synth:{model}")))
            }
            Err(_) => Err(Error::input(model, format!("no such file or folder; {FORMS}"))),
        }
    }

    fn folder(path: PathBuf) -> Result<Self> {
        let names = file_names(&path)?;
        if names.iter().any(|name| name.starts_with("out-") && name.ends_with(".safetensors")) {
            let problem = "this is a colibri container, which only colibri reads; give a GGUF of the model, or its \
                           original safetensors";
            return Err(Error::input(path.display(), problem));
        }
        if names.iter().any(|name| name.ends_with(".safetensors")) {
            return Ok(Self::Folder(path));
        }
        match hf::model_files(names.iter().map(String::as_str))[..] {
            [only] => Ok(Self::File(path.join(only))),
            [] => Err(Error::input(path.display(), format!("this folder holds no GGUF or safetensors file; {FORMS}"))),
            ref several => Err(Error::input(path.display(), format!("give one of its files: {}", several.join(", ")))),
        }
    }
}
