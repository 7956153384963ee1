//! What the options ask of drafts, and the head that makes them.

use crate::error::refuse;
use crate::{Options, Result};
use strata_gguf::WeightType;
use strata_models::Model;
use strata_ops::{MAX_DECODE_ROWS, MAX_WINDOW, StageId};

/// The type of a coarse head. It is the smallest that is quick to make and nearly always keeps the best token.
pub(super) const COARSE_HEAD: WeightType = WeightType::Q4_0;

/// The least that a coarse head must save a draft. Reading less takes a GPU no longer than a few launches do.
const WORTHWHILE_BYTES: usize = 16 << 20;

/// The model with a coarse head for its MTP block, if that is worthwhile. The head is most of what a draft
/// reads, and a draft is only a guess, so this changes no token.
pub(super) fn with_coarse_head(model: &Model) -> Option<Model> {
    let (stage, mut model) = (model.passes.draft?, model.clone());
    let matrix = &mut model.program.stages[stage.index()].head.as_mut()?.matrix;
    let exact = std::mem::replace(matrix, matrix.requantized(COARSE_HEAD));
    (matrix.bytes() + WORTHWHILE_BYTES <= exact.bytes()).then_some(model)
}

/// Whether the MTP block has no head of its own, so that a coarse one is a copy and takes more memory.
pub(super) fn shares_head(model: &Model) -> bool {
    let key = |stage: StageId| model.program[stage].head.as_ref().map(|head| head.matrix.key());
    model.passes.draft.and_then(key) == key(model.passes.main)
}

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
