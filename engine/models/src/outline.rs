//! The tensors of a file that is not written yet.

use crate::passes::WithMtp;
use crate::source::{Choices, Described, Source, block_of};
use crate::vision::{self, Vision};
use crate::{Result, architectures};
use strata_gguf::Metadata;

/// The tensors that a model or an encoder with these keys has, in the order in which its architecture asks for them.
///
/// The keys are the caller's own, so they are not held to what the kernels can run. It has the MTP blocks that they
/// announce.
pub fn outline(metadata: &Metadata, choices: Choices) -> Result<Vec<Described>> {
    let source = Source::outline(metadata, choices)?;
    if source.architecture == vision::ARCHITECTURE {
        Vision::build(&source, None, source.size("vision.projection_dim")?, None)?;
        return Ok(source.described());
    }
    let blocks = source.size("block_count")?;
    let mtp = blocks.saturating_sub(source.optional_size("nextn_predict_layers")?.unwrap_or(0))..blocks;
    let has = |name: &str| match name.ends_with(".nextn.eh_proj.weight") {
        true => block_of(name).is_some_and(|block| mtp.contains(&block)),
        false => (choices.has)(name),
    };
    let source = Source::outline(metadata, Choices { has: &has, ..choices })?;
    architectures::build(&source, WithMtp::Own)?;
    Ok(source.described())
}
