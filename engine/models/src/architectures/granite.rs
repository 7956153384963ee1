//! `granitemoe`: Mixtral with four scalars.

use super::llama::{self, Scales};
use crate::Result;
use crate::builder::Builder;
use crate::passes::Passes;
use crate::source::{FACTORS, Source};

pub(super) fn build(b: &mut Builder, source: &Source) -> Result<Passes> {
    let scales = Scales {
        embedding: source.optional_number("embedding_scale", FACTORS)?.unwrap_or(1.0),
        residual: source.optional_number("residual_scale", FACTORS)?.unwrap_or(1.0),
        attention: source.optional_number("attention.scale", FACTORS)?,
        logits: source.number("logit_scale", FACTORS)?.recip(),
    };
    llama::build_scaled(b, source, scales)
}
