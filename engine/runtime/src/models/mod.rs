//! The architectures. Each turns a file into a [`Program`], and knows nothing of devices, tiers or formats.

mod block;
mod builder;
mod deepseek4;
mod gemma4;
mod glm5_next;
mod granite;
mod lfm2moe;
mod llama;
mod parts;
mod qwen35;
mod qwen4exp;
mod source;
#[cfg(test)]
mod tests;
pub(crate) mod vision;

use self::builder::Builder;
pub(crate) use self::parts::ngrams::Ngrams;
use self::source::Source;
use self::vision::Vision;
use crate::Result;
use crate::error::refuse;
use std::sync::Arc;
use strata_gguf::{Gguf, Tensor};
use strata_ops::{Buffer, Program, StageId};

/// Some scratch memory grows with the context, and by default that is the model's own.
const MAX_CONTEXT: usize = 1 << 24;

type Build = fn(&mut Builder, &Source, WithMtp<&Source>) -> Result<Passes>;

const ARCHITECTURES: [(&str, Build); 9] = [
    ("qwen35moe", qwen35::build),
    ("qwen35", qwen35::build),
    ("qwen4exp", qwen4exp::build),
    ("lfm2moe", |b, source, _| lfm2moe::build(b, source)),
    ("gemma4", |b, source, _| gemma4::build(b, source)),
    ("deepseek4", deepseek4::build),
    ("glm5-next", glm5_next::build),
    ("granitemoe", |b, source, _| granite::build(b, source)),
    ("llama", |b, source, _| llama::build(b, source)),
];

/// Whether a model is built with an MTP block, and from which file.
#[derive(Clone, Copy)]
pub(crate) enum WithMtp<File> {
    No,
    /// With the model's own block, if it has one.
    Own,
    From(File),
}

/// The stages of a model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Passes {
    /// Reads prompts, and decodes.
    pub(crate) main: StageId,
    /// Takes the token that follows all that `main` has read, or its own last draft, and drafts the next.
    pub(crate) draft: Option<StageId>,
}

/// A model whose keys and shapes have been checked. No weight has been read.
pub(crate) struct Model {
    pub(crate) architecture: String,
    pub(crate) program: Program,
    pub(crate) passes: Passes,
    /// The table that feeds the main pass.
    pub(crate) ngrams: Option<Ngrams>,
    /// The encoder of its pictures, if it takes any.
    pub(crate) vision: Option<Arc<Vision>>,
    /// With pictures, the stream in which each batch feeds its rotary positions.
    pub(crate) positions: Option<Buffer>,
    pub(crate) vocabulary: usize,
    /// The context that it was trained for.
    pub(crate) context: usize,
    /// Keys in its file that have no effect in this architecture, though they have in others.
    pub(crate) unread_keys: Vec<String>,
    rope_divisors: Option<Tensor>,
}

impl Model {
    pub(crate) fn build(file: &Gguf, mtp: WithMtp<&Gguf>) -> Result<Self> {
        let source = Source::new(file)?;
        let side;
        let mtp = match mtp {
            WithMtp::No => WithMtp::No,
            WithMtp::Own => WithMtp::Own,
            WithMtp::From(file) => {
                side = Source::side(file)?;
                WithMtp::From(&side)
            }
        };
        let architecture = usual_name(&source);
        let Some((_, build)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
            return Err(source.error(format_args!(
                "the architecture `{architecture}` is not supported; the known ones are {known}"
            )));
        };
        if let WithMtp::From(side) = mtp
            && usual_name(side) != architecture
        {
            let (ours, theirs) = (source.architecture, side.architecture);
            return Err(side.error(format_args!("this is a {theirs} file, so it has no MTP block for a {ours} model")));
        }
        let mut builder = Builder::new(&source)?;
        if let WithMtp::From(side) = mtp {
            let (key, width) = ("embedding_length", builder.width);
            let rule = format_args!("the model's {width}; give the MTP file that came with the model");
            side.require_stored(key, side.size(key)? == width, rule)?;
        }
        let passes = build(&mut builder, &source, mtp)?;
        source.finish()?;
        if let (WithMtp::From(side), Some(_)) = (mtp, passes.draft) {
            side.finish()?;
        }
        Ok(Self {
            architecture: source.architecture.into(),
            vocabulary: builder.embedding.rows(),
            program: builder.program,
            passes,
            ngrams: builder.ngrams,
            vision: None,
            positions: None,
            context: source.within("context_length", 1..=MAX_CONTEXT)?,
            unread_keys: source.unread_keys(),
            rope_divisors: source.peek(parts::rope::DIVISORS).cloned(),
        })
    }

    /// Makes the model in `file` take pictures.
    pub(crate) fn add_vision(&mut self, file: &Gguf, mmproj: &Gguf, max_tokens: Option<usize>) -> Result<()> {
        let source = Source::new(file)?;
        if !vision::READERS.contains(&source.architecture) {
            let (ours, readers) = (source.architecture, vision::READERS.join(", "));
            refuse!("--mmproj cannot be used: the {ours} architecture takes no pictures here; {readers} do");
        }
        self.vision = Some(Vision::build(mmproj, source.size("embedding_length")?, max_tokens)?.into());
        self.positions = Some(vision::feed_positions(&mut self.program, &source)?);
        Ok(())
    }

    /// Checks what headers alone cannot tell, and a backend must be able to trust.
    pub(crate) fn check_contents(&self) -> Result<()> {
        self.rope_divisors.iter().try_for_each(parts::rope::check_divisors)?;
        parts::feed_forward::check_chosen_experts(&self.program)
    }
}

fn usual_name<'a>(source: &Source<'a>) -> &'a str {
    if source.architecture == "glm5next" { "glm5-next" } else { source.architecture }
}
