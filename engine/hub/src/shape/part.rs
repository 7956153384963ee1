//! One tensor of a model.

/// What a tensor does, which decides its type and, in a seeded model, its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Embedding,
    Head,
    OutputNorm,
    Norm,
    /// The norm of each query or key head.
    ScoreNorm,
    /// The norm of what is about to join the residual stream.
    BranchNorm,
    /// The query or key projection.
    Score,
    /// Any other matrix on the way into attention, a delta rule or a convolution.
    MixerIn,
    MixerOut,
    /// The gate and up matrices of routed experts or of a dense network.
    FfnIn,
    FfnOut,
    /// The same of a network that stands beside routed experts, or in their place in the first blocks.
    SharedIn,
    SharedOut,
    Router,
    SharedGate,
    /// A projection to a few gates: those of a delta rule's heads, or of the residual streams.
    StateGate,
    /// A projection of the indexer that picks what sparse attention sees.
    Index,
    Conv,
    Decay,
    DecayBias,
    DraftIn,
    /// The hashed n-gram embedding.
    Ngrams,
    /// The experts of each token.
    ExpertIds,
    /// What each RoPE frequency is divided by.
    RopeDivisors,
    /// Biases and scales, with the spread that they have in a seeded model.
    Around {
        mean: f32,
        std: f32,
    },
}

impl Role {
    /// Whether it is large enough, and tolerant enough, to quantize.
    pub(crate) fn is_matrix(self) -> bool {
        use Role::*;
        matches!(
            self,
            Embedding | Head | Score | MixerIn | MixerOut | FfnIn | FfnOut | SharedIn | SharedOut | DraftIn | Ngrams
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) block: Option<usize>,
    /// The name without its block's prefix.
    pub(crate) suffix: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
    /// The size of a seeded matrix or norm, against others of its role.
    pub(crate) gain: f32,
}

pub(super) fn part(suffix: impl Into<String>, shape: impl Into<Vec<usize>>, role: Role) -> Part {
    Part { block: None, suffix: suffix.into(), shape: shape.into(), role, gain: 1.0 }
}

impl Part {
    pub(super) fn times(self, gain: f32) -> Self {
        Self { gain: self.gain * gain, ..self }
    }

    pub(super) fn times_if(self, role: Role, gain: f32) -> Self {
        if self.role == role { self.times(gain) } else { self }
    }

    pub(crate) fn name(&self) -> String {
        self.block.map_or(self.suffix.clone(), |block| format!("blk.{block}.{}", self.suffix))
    }
}
