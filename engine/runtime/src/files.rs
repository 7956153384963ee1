//! Finding and opening a model's files.

use crate::error::refuse;
use crate::hash::Hasher;
use crate::{Auto, Error, Mtp, Options, Result};
use std::io;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use strata_gguf::Gguf;
use strata_hub::Hub;
use strata_models::{Model, WithMtp};
use strata_system::{MappedFile, expand_home};
use strata_text::{ChatTemplate, Tokenizer};

/// The model, the side file with its MTP block, and its encoder of images.
pub(crate) struct Files {
    pub(crate) model: Gguf,
    side: Option<Gguf>,
    mmproj: Option<Gguf>,
}

impl Files {
    /// Opens the files, after downloading, importing or writing the model if it must.
    pub(crate) fn open(options: &Options) -> Result<Self> {
        Self::open_with(options, |model| Ok(Gguf::open(strata_hub::resolve(model)?)?))
    }

    /// Opens the files for their headers alone. Their tensors may have no bytes.
    pub(crate) fn headers(options: &Options) -> Result<Self> {
        Self::open_with(options, |model| Ok(strata_hub::headers(model)?))
    }

    /// The model that the headers describe, with all checked that they can show.
    pub(crate) fn outline(options: &Options) -> Result<Model> {
        let files = Self::headers(options)?;
        let model = files.model(options)?;
        files.text(model.vocabulary)?;
        Ok(model)
    }

    fn open_with(options: &Options, open: fn(&str) -> Result<Gguf>) -> Result<Self> {
        if options.model.trim().is_empty() {
            refuse!("no model is given; name one with -m, such as a GGUF file or synth:qwen35moe-small");
        }
        let side =
            if let Auto::Is(Mtp::File(path)) = &options.mtp { Some(Gguf::open(expand_home(path))?) } else { None };
        let mmproj = options.mmproj.as_deref().map(|mmproj| open(&strata_hub::mmproj(mmproj))).transpose()?;
        Ok(Self { model: open(&options.model)?, side, mmproj })
    }

    /// The model, with its MTP block only if it will draft.
    pub(crate) fn model(&self, options: &Options) -> Result<Model> {
        let off = options.no_draft || options.mtp_drafts() == Some(0) || options.spec == Some(1);
        let mtp = if off { WithMtp::No } else { self.side.as_ref().map_or(WithMtp::Own, WithMtp::From) };
        let mut model = Model::build(&self.model, mtp, options.rope_scale)?;
        if let Some(mmproj) = &self.mmproj {
            model.add_vision(&self.model, mmproj, options.image_max_tokens)?;
        }
        if !off && self.side.is_some() && model.passes.draft.is_none() {
            refuse!("--mtp {} cannot be used: the {} architecture has no MTP block", options.mtp, model.architecture);
        }
        if let (Some(mode), None) = (options.ple_io, &model.ngrams) {
            refuse!(
                "--ple-io {mode} cannot be used: this {} model has no n-gram table; leave it out",
                model.architecture
            );
        }
        Ok(model)
    }

    /// The tokenizer and the chat template, for a model with this many rows of logits.
    pub(crate) fn text(&self, vocabulary: usize) -> Result<(Tokenizer, ChatTemplate)> {
        let (metadata, path) = (self.model.metadata(), self.model.paths()[0].display());
        let tokenizer = Tokenizer::from_gguf(metadata)?;
        if tokenizer.len() > vocabulary {
            let tokens = tokenizer.len();
            return Err(Error::Model(format!(
                "{path}: the tokenizer has {tokens} tokens, but `token_embd.weight` has rows for only {vocabulary}"
            )));
        }
        let chat_template = ChatTemplate::from_gguf(metadata, &tokenizer)?;
        Ok((tokenizer, chat_template))
    }

    pub(crate) fn name(&self) -> String {
        let named = self.model.metadata().get("general.name").and_then(|name| name.as_str());
        named.map_or_else(
            || self.model.paths()[0].file_stem().unwrap_or_default().to_string_lossy().into(),
            String::from,
        )
    }

    /// Every file that is open, shards too.
    pub(crate) fn all(&self) -> Vec<Arc<MappedFile>> {
        std::iter::once(&self.model).chain(&self.side).chain(&self.mmproj).flat_map(Gguf::files).cloned().collect()
    }

    /// A hash of the files' names, sizes, dates and first MiB, and one of all their bytes.
    pub(crate) fn identity(&self) -> Result<(u64, u64)> {
        let (mut outline, mut contents, hub) = (Hasher::default(), Hasher::default(), Hub::from_env());
        for file in self.all() {
            hash_outline(&file, &mut outline)
                .map_err(|cause| Error::Failed(format!("cannot read {}: {cause}", file.path().display())))?;
            contents.write(&hub.digest(&file)?.to_le_bytes());
        }
        Ok((outline.finish(), contents.finish()))
    }
}

fn hash_outline(file: &MappedFile, hasher: &mut Hasher) -> io::Result<()> {
    let date = file.handle().metadata()?.modified().ok().and_then(|date| date.duration_since(UNIX_EPOCH).ok());
    let name = file.path().file_name().unwrap_or_default().to_string_lossy();
    hasher.write(format!("{name} {} {}", file.len(), date.unwrap_or_default().as_nanos()).as_bytes());
    hasher.write(&file[..file.len().min(1 << 20)]);
    Ok(())
}
