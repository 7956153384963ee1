//! A tensor that an architecture asks for, and what its name says that it does.

use serde::Deserialize;
use strata_models::{Described, block_of};

/// What a tensor does, which decides its type and, in a seeded model, its values.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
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

/// The role of the first pattern that matches. What none matches is a [`Role::MixerIn`].
const ROLES: [(&[&str], Role); 25] = [
    (&["token_embd"], Role::Embedding),
    (&["output"], Role::Head),
    (&["output_norm", "token_embd_norm", "nextn.shared_head_norm"], Role::OutputNorm),
    (&["attn_q_norm", "attn_k_norm", "attn_kv_a_norm", "*_compressor_norm"], Role::ScoreNorm),
    (&["ple_norm_conv"], Role::BranchNorm),
    (&["ssm_dt.bias"], Role::DecayBias),
    (&["*.bias", "*_ape", "*_base"], Role::Around { mean: 0.0, std: 1.0 }),
    (&["*scale"], Role::Around { mean: 1.0, std: 0.25 }),
    (&["*norm*"], Role::Norm),
    (&["attn_q", "attn_k"], Role::Score),
    (&["attn_output", "attn_output_b", "ssm_out", "shortconv.out_proj", "ple_value"], Role::MixerOut),
    (&["ffn_down_exps", "ffn_down"], Role::FfnOut),
    (&["ffn_*_exps", "ffn_gate", "ffn_up"], Role::FfnIn),
    (&["ffn_gate_inp"], Role::Router),
    (&["ffn_gate_inp_shexp"], Role::SharedGate),
    (&["ffn_down_shexp"], Role::SharedOut),
    (&["ffn_*_shexp"], Role::SharedIn),
    (&["ssm_alpha", "ssm_beta*", "ssm_ba", "*_fn", "hc_attn_inject", "hc_ffn_inject"], Role::StateGate),
    (&["indexer*"], Role::Index),
    (&["*_conv1d*", "shortconv.conv"], Role::Conv),
    (&["ssm_a"], Role::Decay),
    (&["nextn.eh_proj"], Role::DraftIn),
    (&["per_layer_token_embd"], Role::Ngrams),
    (&["ffn_gate_tid2eid"], Role::ExpertIds),
    (&["rope_freqs"], Role::RopeDivisors),
];

#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) block: Option<usize>,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
    /// The size of a seeded matrix or norm, against others of its role.
    pub(crate) gain: f32,
}

impl Part {
    /// `has_experts` says whether the model has routed experts in any block.
    pub(crate) fn new(Described { name, shape }: Described, has_experts: bool) -> Self {
        let found = ROLES.iter().find(|(patterns, _)| patterns.iter().any(|pattern| matches(pattern, &name)));
        let role = match found.map_or(Role::MixerIn, |&(_, role)| role) {
            Role::FfnIn if has_experts && shape.len() < 3 => Role::SharedIn,
            Role::FfnOut if has_experts && shape.len() < 3 => Role::SharedOut,
            role => role,
        };
        Self { block: block_of(&name), name, shape, role, gain: 1.0 }
    }
}

/// A tensor's name without its block and without `.weight`.
pub(crate) fn stem(name: &str) -> &str {
    let within_block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    within_block.map_or(name, |(_, rest)| rest).trim_end_matches(".weight")
}

/// Whether a tensor's [`stem`] fits a pattern, in which `*` stands for any text.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    wildmatch::WildMatch::new(pattern).matches(stem(name))
}
