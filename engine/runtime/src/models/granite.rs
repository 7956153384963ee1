//! `granitemoe`: Mixtral with four scalars.

use super::Passes;
use super::builder::Builder;
use super::llama::{self, Scales};
use super::source::Source;
use crate::Result;

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    let scales = Scales {
        embedding: source.optional_positive("embedding_scale")?.unwrap_or(1.0),
        residual: source.optional_positive("residual_scale")?.unwrap_or(1.0),
        attention: source.optional_positive("attention.scale")?,
        logits: source.positive("logit_scale")?.recip(),
    };
    llama::build_scaled(b, source, scales)
}
