//! The keys and tensors that several families share.

use super::Role::{self, *};
use super::{Experts, Keys, Part, Shape, part, whole};

/// The number of residual streams, in the families that have several.
pub(super) const STREAMS: usize = 4;

/// The gain of a seeded branch that follows a choice whose last pick counts as much as the others: the cells that an
/// indexer selects, or experts without a softmax. Two correct engines now and then pick differently, and that must move
/// the logits by less than an oracle's margin.
pub(super) const AFTER_CHOICE: f32 = 0.3;

pub(super) const BIAS: Role = Around { mean: 0.0, std: 1.0 };
pub(super) const SCALE: Role = Around { mean: 1.0, std: 0.25 };

/// The numbers in `expert_gating_func`.
pub(super) const SIGMOID: usize = 2;
pub(super) const ROOT_SOFTPLUS: usize = 4;

pub(super) fn norm(name: &str, width: usize) -> Part {
    part(format!("{name}.weight"), [width], Norm)
}

pub(super) fn output_norm(shape: &Shape) -> Part {
    part("output_norm.weight", [shape.width], OutputNorm)
}

/// With `gated`, each query head comes with a gate.
pub(super) fn attention(shape: &Shape, gated: bool) -> Vec<Part> {
    let (width, queries, keys) = (shape.width, shape.heads * shape.head_width, shape.kv_heads * shape.head_width);
    vec![
        part("attn_q.weight", [width, if gated { 2 * queries } else { queries }], Score),
        part("attn_k.weight", [width, keys], Score),
        part("attn_v.weight", [width, keys], MixerIn),
        part("attn_output.weight", [queries, width], MixerOut).times(if gated { 2.5 } else { 1.0 }),
    ]
}

pub(super) fn score_norms(head_width: usize) -> [Part; 2] {
    ["attn_q_norm.weight", "attn_k_norm.weight"].map(|name| part(name, [head_width], ScoreNorm))
}

/// The routed experts and the shared one or, in a model without experts, the dense network.
pub(super) fn feed_forward(shape: &Shape) -> Vec<Part> {
    let Some(Experts { count, shared_width, .. }) = shape.experts else {
        return network("", shape.width, shape.ffn_width, [FfnIn, FfnOut]);
    };
    let mut parts = vec![part("ffn_gate_inp.weight", [shape.width, count], Router)];
    parts.extend(network("_exps", shape.width, shape.ffn_width, [FfnIn, FfnOut]));
    parts[1..].iter_mut().for_each(|part| part.shape.push(count));
    if let Some(inner) = shared_width {
        parts.extend(network("_shexp", shape.width, inner, [SharedIn, SharedOut]));
    }
    parts
}

/// The same under a router without a softmax.
pub(super) fn evenly_weighted_experts(shape: &Shape) -> Vec<Part> {
    // `FfnOut` is four times as strong under a tied head.
    let gain = if shape.tied { AFTER_CHOICE / 2.0 } else { AFTER_CHOICE };
    feed_forward(shape).into_iter().map(|part| part.times_if(FfnOut, gain)).collect()
}

/// A dense network in a model that has experts too.
pub(super) fn dense(shape: &Shape, inner: usize) -> Vec<Part> {
    network("", shape.width, inner, [SharedIn, SharedOut])
}

fn network(ending: &str, width: usize, inner: usize, [inward, outward]: [Role; 2]) -> Vec<Part> {
    vec![
        part(format!("ffn_gate{ending}.weight"), [width, inner], inward),
        part(format!("ffn_up{ending}.weight"), [width, inner], inward),
        part(format!("ffn_down{ending}.weight"), [inner, width], outward),
    ]
}

/// What a router adds to its scores when it chooses. `std` is large enough to change the choice for many tokens.
pub(super) fn router_bias(shape: &Shape, std: f32) -> Option<Part> {
    shape.experts.map(|experts| part("exp_probs_b.bias", [experts.count], Around { mean: 0.0, std }))
}

/// What a draft block has beyond the others.
pub(super) fn draft(shape: &Shape) -> Vec<Part> {
    vec![
        part("nextn.eh_proj.weight", [2 * shape.width, shape.width], DraftIn),
        norm("nextn.enorm", shape.width),
        norm("nextn.hnorm", shape.width),
        part("nextn.shared_head_norm.weight", [shape.width], OutputNorm),
    ]
}

/// What picks the cells that sparse attention sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Indexer {
    pub(super) heads: usize,
    pub(super) width: usize,
    pub(super) top_k: usize,
}

impl Indexer {
    pub(super) fn keys(self) -> Keys {
        vec![
            ("attention.indexer.head_count", whole(self.heads)),
            ("attention.indexer.key_length", whole(self.width)),
            ("attention.indexer.top_k", whole(self.top_k)),
        ]
    }

    /// Queries from the attention's own low-rank ones, and a weight for each head.
    pub(super) fn weighted_queries(self, shape: &Shape, query_rank: usize) -> [Part; 2] {
        [
            part("indexer.attn_q_b.weight", [query_rank, self.heads * self.width], Index),
            part("indexer.proj.weight", [shape.width, self.heads], Index),
        ]
    }
}

/// Residual streams that each sublayer mixes by a doubly stochastic matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sinkhorn {
    pub(super) rounds: usize,
    pub(super) epsilon: f32,
}

impl Sinkhorn {
    pub(super) fn keys(self) -> Keys {
        vec![
            ("hyper_connection.count", whole(STREAMS)),
            ("hyper_connection.sinkhorn_iterations", whole(self.rounds)),
            ("hyper_connection.epsilon", self.epsilon.into()),
        ]
    }

    /// For both sublayers: weights to read the streams, weights to write them, and the matrix.
    pub(super) fn block(shape: &Shape) -> Vec<Part> {
        ["hc_attn", "hc_ffn"]
            .into_iter()
            .flat_map(|name| Self::mixer(shape, name, (2 + STREAMS) * STREAMS, 3))
            .collect()
    }

    pub(super) fn mixer(shape: &Shape, name: &str, mixes: usize, scales: usize) -> [Part; 3] {
        [
            part(format!("{name}_fn.weight"), [STREAMS * shape.width, mixes], StateGate),
            part(format!("{name}_base.weight"), [mixes], BIAS),
            part(format!("{name}_scale.weight"), [scales], SCALE),
        ]
    }
}

/// Experts whose weights are renormalized and scaled, with a clamped activation and a shared expert that has no gate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clamped {
    pub(super) scale: f32,
    pub(super) limit: f32,
}

impl Clamped {
    pub(super) fn keys(self, shape: &Shape, gating: usize) -> Keys {
        let shared_width = shape.experts.and_then(|experts| experts.shared_width).unwrap_or(0);
        vec![
            ("expert_shared_count", whole(shared_width / shape.ffn_width)),
            ("expert_gating_func", whole(gating)),
            ("expert_weights_scale", self.scale.into()),
            ("expert_weights_norm", true.into()),
            ("swiglu_clamp_exp", shape.per_block(|_| self.limit)),
            ("swiglu_clamp_shexp", shape.per_block(|_| self.limit)),
        ]
    }
}
