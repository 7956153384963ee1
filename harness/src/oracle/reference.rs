//! Finds the recording from llama.cpp that belongs to a model.

use crate::error::BadInput;
use crate::experiment::{Against, Experiment};
use crate::host::{files, hash};
use crate::model::Model;
use crate::{stock, version};
use anyhow::Result;
use std::path::Path;
use strata_oracles::recording::Reference;

fn parse(text: &str) -> Result<Reference, String> {
    let reference: Reference = version::REFERENCE.parse(text)?;
    if !reference.is_whole() {
        return Err("some of its rows are missing; delete it, and record it again".to_owned());
    }
    Ok(reference)
}

/// References, each with its file's name.
#[derive(Default)]
pub struct References(Vec<(String, Reference)>);

impl References {
    /// Those that an experiment's oracles may need: its folder's, and then any built-in ones.
    pub fn of(experiment: &Experiment) -> Result<Self> {
        if experiment.checks.iter().all(|check| check.against != Against::Recording) {
            return Ok(Self::default());
        }
        let mut references = Self::read(&experiment.references)?;
        for (name, text) in stock::references().filter(|_| experiment.stock_references) {
            if references.0.iter().all(|(known, _)| known != name) {
                references.0.push((name.to_owned(), parse(text).map_err(anyhow::Error::msg)?));
            }
        }
        Ok(references)
    }

    /// Those in a folder, if there is one.
    pub fn read(folder: &Path) -> Result<Self> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> = entries.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
        paths.sort();
        let mut references = Vec::new();
        for path in paths {
            let unreadable = |problem| BadInput(format!("cannot read the reference {}: {problem}", path.display()));
            let reference = parse(&files::read_text(&path)?).map_err(unreadable)?;
            references.push((path.file_name().unwrap_or_default().to_string_lossy().into_owned(), reference));
        }
        Ok(Self(references))
    }

    /// The model is hashed only if a reference has its size.
    pub fn find(&self, model: &Model, kv: &str) -> Result<Option<&(String, Reference)>> {
        for found @ (_, reference) in &self.0 {
            let may_be = reference.kv == kv && reference.model_bytes == model.bytes;
            if may_be && reference.model_sha256 == hash::of_files(&model.paths)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}
