//! The architectures. Each turns a file into a [`Program`], and knows nothing of devices, tiers or formats.

mod builder;
mod granite;
mod llama;
mod qwen35;
mod shapes;
mod source;
#[cfg(test)]
mod tests;

use self::builder::Builder;
use self::source::{Source, block_of};
use crate::Result;
use strata_gguf::Gguf;
use strata_ops::{Program, StageId};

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
    pub(crate) vocabulary: usize,
    /// The context that it was trained for.
    pub(crate) context: usize,
}

impl Model {
    pub(crate) fn build(file: &Gguf, mtp: WithMtp<&Gguf>) -> Result<Self> {
        let source = Source::new(file)?;
        let side;
        let mtp = match mtp {
            WithMtp::No => WithMtp::No,
            WithMtp::Own => WithMtp::Own,
            WithMtp::From(file) => {
                side = Source::new(file)?;
                WithMtp::From(&side)
            }
        };
        let build: fn(&mut Builder, &Source, WithMtp<&Source>) -> Result<Passes> = match source.architecture {
            "qwen35moe" | "qwen35" => qwen35::build,
            "granitemoe" => |b, source, _| granite::build(b, source),
            "llama" => |b, source, _| llama::build(b, source),
            other => {
                let known = "qwen35moe, qwen35, granitemoe and llama";
                return Err(source.error(format_args!("the architecture `{other}` is not supported; {known} are")));
            }
        };
        if let WithMtp::From(side) = mtp
            && side.architecture != source.architecture
        {
            let (ours, theirs) = (source.architecture, side.architecture);
            return Err(side.error(format_args!("this is a {theirs} file, so it has no MTP block for a {ours} model")));
        }
        let mut builder = Builder::new(&source)?;
        let passes = build(&mut builder, &source, mtp)?;
        source.finish()?;
        if let (WithMtp::From(side), Some(draft)) = (mtp, passes.draft) {
            // A side file repeats the model's embedding and head, or is a whole model.
            let used: Vec<_> = builder.program[draft].ops().flat_map(|op| op.matrices()).collect();
            side.skip(|name| block_of(name) != block_of(&used[0].tensor.name));
            side.finish()?;
        }
        Ok(Self {
            architecture: source.architecture.into(),
            vocabulary: builder.embedding.rows(),
            program: builder.program,
            passes,
            context: source.size("context_length")?,
        })
    }
}
