//! A model, built from its file.

use crate::ngrams::Ngrams;
use crate::parts::{feed_forward, rope};
use crate::passes::{Passes, WithMtp};
use crate::source::Source;
use crate::vision::{self, Vision};
use crate::{Result, architectures};
use std::sync::Arc;
use strata_gguf::{Gguf, Tensor};
use strata_ops::{Buffer, Program};

/// Some scratch memory grows with the context, and by default that is the model's own.
const MAX_CONTEXT: usize = 1 << 24;

/// A model whose keys and shapes have been checked. No weight has been read.
#[derive(Clone)]
pub struct Model {
    /// As its file names it.
    pub architecture: String,
    /// Its operations.
    pub program: Program,
    /// The program's stages.
    pub passes: Passes,
    /// The table that feeds the main pass.
    pub ngrams: Option<Ngrams>,
    /// The encoder of its images, if it takes any.
    pub vision: Option<Arc<Vision>>,
    /// With images, the stream in which each batch feeds its rotary positions.
    pub positions: Option<Buffer>,
    /// How many tokens it knows.
    pub vocabulary: usize,
    /// The context that it was trained for.
    pub context: usize,
    /// Keys in its file that have no effect in this architecture, though they have in others.
    pub unread_keys: Vec<String>,
    rope_divisors: Option<Tensor>,
}

impl Model {
    /// Builds the architecture that `file` names. Headers alone will do.
    ///
    /// With `rope_scale`, YaRN by that factor takes the place of the file's own scaling.
    pub fn build(file: &Gguf, mtp: WithMtp<&Gguf>, rope_scale: Option<f32>) -> Result<Self> {
        let source = Source::new(file)?.with_rope_scale(rope_scale);
        let side;
        let mtp = match mtp {
            WithMtp::No => WithMtp::No,
            WithMtp::Own => WithMtp::Own,
            WithMtp::From(file) => {
                side = Source::side(file)?.with_rope_scale(rope_scale);
                WithMtp::From(&side)
            }
        };
        let (builder, passes) = architectures::build(&source, mtp)?;
        source.finish()?;
        let context = source.within("context_length", 1..=MAX_CONTEXT)?;
        let context = match rope_scale {
            Some(scale) => ((rope::trained_context(&source)? as f64 * f64::from(scale)) as usize).min(MAX_CONTEXT),
            None => context,
        };
        if let (WithMtp::From(side), Some(_)) = (mtp, passes.draft) {
            side.finish()?;
        }
        builder.program.validate().map_err(|error| source.error(error))?;
        Ok(Self {
            architecture: source.architecture.into(),
            vocabulary: builder.embedding.rows(),
            program: builder.program,
            passes,
            ngrams: builder.ngrams,
            vision: None,
            positions: None,
            context,
            unread_keys: source.unread_keys(),
            rope_divisors: file.tensor(rope::DIVISORS).cloned(),
        })
    }

    /// Makes the model in `file` take images, of at most `max_tokens` each.
    pub fn add_vision(&mut self, file: &Gguf, mmproj: &Gguf, max_tokens: Option<usize>) -> Result<()> {
        let source = Source::new(file)?;
        let (reader, width) = (Some(source.architecture), source.size("embedding_length")?);
        let vision = Vision::build(&Source::new(mmproj)?, reader, width, max_tokens)?;
        self.positions = vision::feed_positions(&mut self.program, &source, vision.style)?;
        self.vision = Some(vision.into());
        Ok(())
    }

    /// Checks what headers alone cannot tell, and a backend must be able to trust.
    pub fn check_contents(&self) -> Result<()> {
        self.rope_divisors.iter().try_for_each(rope::check_divisors)?;
        feed_forward::check_chosen_experts(&self.program)
    }
}
