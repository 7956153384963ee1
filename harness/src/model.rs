//! A model as the harness sees it from outside: its files, their hash and its tokenizer.

use crate::error::{BadInput, Stop};
use crate::evidence::ModelId;
use crate::experiment::{Experiment, PageCache};
use crate::host::{files, hash};
use crate::table::is_path;
use anyhow::Result;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use strata_gguf::Gguf;
use strata_text::{ChatTemplate, Token, Tokenizer};

pub struct Model {
    /// Its shards, the first one first.
    pub paths: Vec<PathBuf>,
    pub bytes: u64,
    /// The state in which its files were opened.
    stamp: String,
    pub quantized: bool,
    pub tokenizer: Tokenizer,
    pub template: ChatTemplate,
    /// The tokens that stand for text, in order.
    pub ordinary: Vec<Token>,
}

/// Models by their names in a manifest.
pub type Models = BTreeMap<String, Model>;

fn classified(error: impl std::fmt::Display, is_bad_input: bool) -> anyhow::Error {
    if is_bad_input { BadInput(error.to_string()).into() } else { anyhow::anyhow!("{error}") }
}

/// Finds, downloads or makes the models of some arms.
pub fn open_all(experiment: &Experiment, arms: &[String]) -> Result<Models> {
    let mut models = Models::new();
    for arm in experiment.named(arms) {
        if !models.contains_key(&arm.model) {
            let path = files::resolve(&experiment.root, &arm.model).display().to_string();
            models
                .insert(arm.model.clone(), Model::open(if is_path("model", &arm.model) { &path } else { &arm.model })?);
        }
    }
    Ok(models)
}

impl Model {
    pub fn open(name: &str) -> Result<Self> {
        let path = strata_hub::resolve(name).map_err(|error| classified(&error, error.is_bad_input()))?;
        let file = Gguf::open(std::path::absolute(path)?).map_err(|error| classified(&error, error.is_bad_input()))?;
        let tokenizer = Tokenizer::from_gguf(file.metadata()).map_err(|error| classified(error, true))?;
        let is_text = |&token: &Token| {
            !tokenizer.is_control(token) && !tokenizer.is_end(token) && !tokenizer.token_bytes(token).is_empty()
        };
        let ordinary: Vec<Token> = (0..tokenizer.len() as Token).filter(is_text).collect();
        if ordinary.is_empty() {
            return Err(classified(format!("{name} has no tokens that stand for text"), true));
        }
        Ok(Self {
            paths: file.paths().to_vec(),
            bytes: file.paths().iter().map(|path| Ok(path.metadata()?.len())).sum::<Result<_>>()?,
            stamp: hash::stamp(file.paths())?,
            quantized: file.tensors().iter().any(|tensor| !tensor.ty.is_float()),
            template: ChatTemplate::from_gguf(file.metadata(), &tokenizer).map_err(|error| classified(error, true))?,
            ordinary,
            tokenizer,
        })
    }

    pub fn id(&self) -> Result<ModelId> {
        Ok(ModelId { bytes: self.bytes, digest: hash::identity(&self.paths, self.bytes)? })
    }

    /// Whether its files still hold what they held when they had this id. They are read only if they were touched.
    pub fn is_still(&self, id: &ModelId) -> Result<bool> {
        Ok(hash::stamp(&self.paths)? == self.stamp || self.id()? == *id)
    }

    /// Puts the page cache into the wanted state, and returns the share of the model that is then in it.
    pub fn prepare_cache(&self, wanted: PageCache) -> Result<Option<f64>, Stop> {
        let mut share = Some(0.0);
        for path in &self.paths {
            let prepare = || -> std::io::Result<_> {
                let mut file = File::open(path)?;
                match wanted {
                    PageCache::Cold => strata_system::evict(&file)?,
                    PageCache::Warm if strata_system::cached_share(&file) != Some(1.0) => {
                        std::io::copy(
                            &mut std::io::BufReader::with_capacity(1 << 20, &mut file),
                            &mut std::io::sink(),
                        )?;
                    }
                    _ => {}
                }
                let weight = file.metadata()?.len() as f64 / self.bytes as f64;
                Ok(strata_system::cached_share(&file).map(|share| share * weight))
            };
            let part = prepare().map_err(|error| Stop::failed(format!("page cache of {}: {error}", path.display())))?;
            share = share.zip(part).map(|(share, part)| share + part);
        }
        if wanted == PageCache::Cold && share.is_some_and(|share| share > 0.5) {
            let why = "the model stays in the page cache: it is on a RAM disk, or another process has it mapped";
            return Err(Stop::Refused(why.to_owned()));
        }
        Ok(share)
    }
}
