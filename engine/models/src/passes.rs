//! The stages that an architecture builds.

use strata_ops::StageId;

/// Whether a model is built with an MTP block, and from which file.
#[derive(Clone, Copy)]
pub enum WithMtp<File> {
    /// With none.
    No,
    /// With the model's own block, if it has one.
    Own,
    /// With the block of a file beside the model's.
    From(File),
}

/// The stages of a model.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    /// Reads prompts, and decodes.
    pub main: StageId,
    /// How many of its first layers are the model's blocks. The others prepare the head and the drafts.
    pub blocks: usize,
    /// Takes the token that follows all that `main` has read, or its own last draft, and drafts the next.
    pub draft: Option<StageId>,
}
