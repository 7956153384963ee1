//! What the options ask of drafts.

use crate::error::refuse;
use crate::{Options, Result};
use strata_models::Model;
use strata_ops::{MAX_DECODE_ROWS, MAX_WINDOW};

/// How many tokens are drafted. They come from the MTP block if it is loaded, and from the prompt if not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drafting {
    pub(crate) most: usize,
    /// Whether each step drafts as many as measurement says pay, and not always the most.
    pub(crate) paced: bool,
    pub(crate) min_probability: f32,
}

impl Drafting {
    pub(super) fn new(model: &Model, options: &Options, sequences: usize) -> Result<Self> {
        if model.passes.draft.is_none() {
            if let Some(drafts @ 1..) = options.mtp_drafts() {
                refuse!(
                    "--mtp {drafts} needs an MTP block, and the model has none; give one with --mtp FILE, or draft \
                     from the prompt with --spec {}",
                    drafts + 1
                );
            }
            if let Some(p) = options.spec_min_p.filter(|&p| p > 0.0) {
                refuse!("--spec-min-p {p} applies to an MTP block's drafts, and no such block is loaded; leave it out");
            }
        }
        let given = options.spec.map(|window| window - 1).or(options.mtp_drafts()).or(options.no_draft.then_some(0));
        let room = MAX_DECODE_ROWS / sequences - 1;
        if let Some(drafts) = given.filter(|&drafts| drafts > room) {
            refuse!(
                "--parallel {sequences} with {drafts} drafts exceeds the {MAX_DECODE_ROWS} rows of a step; at most \
                 {room} drafts fit"
            );
        }
        let min_probability = options.spec_min_p.unwrap_or(0.0);
        Ok(Self { most: given.unwrap_or(MAX_WINDOW - 1), paced: given.is_none(), min_probability })
    }
}
