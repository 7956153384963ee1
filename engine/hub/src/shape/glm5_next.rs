//! GLM-5.3-Flash: four residual streams, a delta rule that decays by key channel, and sparse latent attention.

use super::Role::*;
use super::layers::{
    AFTER_CHOICE, BIAS, Clamped, Indexer, SIGMOID, Sinkhorn, dense, draft, evenly_weighted_experts, norm, router_bias,
};
use super::{Experts, Family, Keys, Layout, Part, Shape, part, whole};

const DELTA_HEAD: usize = 128;
const DELTA_TAPS: usize = 4;

/// The head width of the [`Shape`] is that of the cached latent.
#[derive(Clone, Debug)]
pub(crate) struct Glm5Next {
    attention_interval: usize,
    /// The least that the logarithm of a decay can be.
    decay_floor: f32,
    query_rank: usize,
    key_width: usize,
    value_width: usize,
    indexer: Indexer,
    /// Positions that are selected together.
    pool: usize,
    /// The blocks that see what the attention block before them selected.
    reusing_blocks: &'static [usize],
    streams: Sinkhorn,
    experts: Clamped,
    dense_blocks: usize,
    dense_width: usize,
}

impl Layout for Glm5Next {
    fn architecture(&self, _: &Shape) -> &'static str {
        "glm5-next"
    }

    fn keys(&self, shape: &Shape) -> Keys {
        let selects: Vec<_> = (0..shape.blocks).map(|block| !self.reusing_blocks.contains(&block)).collect();
        let own = vec![
            ("attention.head_count_kv", shape.per_block(|block| i32::from(self.attends(shape, block)))),
            ("attention.layer_norm_epsilon", 1e-6f32.into()),
            ("attention.q_lora_rank", whole(self.query_rank)),
            ("attention.kv_lora_rank", whole(shape.head_width)),
            ("attention.key_length_mla", whole(self.key_width)),
            ("attention.value_length_mla", whole(self.value_width)),
            ("attention.indexer.kpool", whole(self.pool)),
            ("attention.indexer.kpool_select_tail", true.into()),
            ("attention.indexer.types", selects.into()),
            ("rope.dimension_count", whole(0)),
            ("ssm.conv_kernel", whole(DELTA_TAPS)),
            ("kda.head_dim", whole(DELTA_HEAD)),
            ("kda.gate_lower_bound", self.decay_floor.into()),
            ("leading_dense_block_count", whole(self.dense_blocks)),
            ("feed_forward_length", whole(self.dense_width)),
        ];
        [own, self.indexer.keys(), self.streams.keys(), self.experts.keys(shape, SIGMOID)].concat()
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let mut parts = vec![norm("attn_norm", shape.width), norm("ffn_norm", shape.width)];
        parts.extend(if self.attends(shape, block) { self.attention(shape, block) } else { delta_rule(shape) });
        if block < self.dense_blocks {
            parts.extend(dense(shape, self.dense_width));
        } else {
            parts.extend(evenly_weighted_experts(shape).into_iter().chain(router_bias(shape, 0.1)));
        }
        parts.extend(if block == shape.blocks { draft(shape) } else { Sinkhorn::block(shape) });
        parts
    }
}

impl Glm5Next {
    fn attends(&self, shape: &Shape, block: usize) -> bool {
        block == shape.blocks || (block + 1).is_multiple_of(self.attention_interval)
    }

    fn attention(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let (width, heads, latent, index) = (shape.width, shape.heads, shape.head_width, self.indexer.width);
        // Scores add up over the latent, but are scaled for a key.
        let key_gain = (self.key_width as f32 / latent as f32).sqrt();
        let mut parts = vec![
            part("attn_q_a.weight", [width, self.query_rank], MixerIn),
            part("attn_q_a_norm.weight", [self.query_rank], ScoreNorm),
            part("attn_q_b.weight", [self.query_rank, heads * self.key_width], MixerIn),
            part("attn_kv_a_mqa.weight", [width, latent], MixerIn),
            part("attn_kv_a_norm.weight", [latent], ScoreNorm),
            part("attn_k_b.weight", [self.key_width, latent, heads], MixerIn).times(key_gain),
            part("attn_v_b.weight", [latent, self.value_width, heads], MixerIn),
            part("attn_output.weight", [heads * self.value_width, width], MixerOut).times(AFTER_CHOICE),
        ];
        if !self.reusing_blocks.contains(&block) {
            parts.extend(self.indexer.weighted_queries(shape, self.query_rank));
            parts.extend([
                part("indexer.attn_k.weight", [width, index], Index),
                norm("indexer.k_norm", index),
                part("indexer.k_norm.bias", [index], Around { mean: 0.0, std: 0.3 }),
                part("indexer_compressor_gate.weight", [width, index], Index),
                part("indexer_compressor_ape.weight", [index, self.pool], BIAS),
            ]);
        }
        parts
    }
}

fn delta_rule(shape: &Shape) -> Vec<Part> {
    let (width, inner) = (shape.width, shape.heads * DELTA_HEAD);
    let mut parts = vec![
        part("ssm_beta.weight", [width, shape.heads], StateGate),
        // A channel then remembers anything from one token to hundreds.
        part("ssm_a", [shape.heads], Around { mean: -1.0, std: 0.25 }),
        part("ssm_dt.bias", [inner], Around { mean: -4.0, std: 2.0 }),
        norm("ssm_norm", DELTA_HEAD),
        part("attn_output.weight", [inner, width], MixerOut),
    ];
    for name in ["q", "k", "v"] {
        parts.push(part(format!("attn_{name}.weight"), [width, inner], MixerIn));
        parts.push(part(format!("ssm_conv1d_{name}.weight"), [DELTA_TAPS, 1, inner], Conv));
    }
    for name in ["f", "g"] {
        parts.push(part(format!("ssm_{name}_a.weight"), [width, DELTA_HEAD], MixerIn));
        parts.push(part(format!("ssm_{name}_b.weight"), [DELTA_HEAD, inner], MixerIn));
    }
    parts
}

/// Four of the 45 blocks: three with the delta rule, of which one is dense, and one that attends.
pub(crate) const CUT: Shape = Shape {
    family: Family::Glm5Next(Glm5Next {
        attention_interval: 4,
        decay_floor: -5.0,
        query_rank: 1536,
        key_width: 256,
        value_width: 256,
        indexer: Indexer { heads: 32, width: 128, top_k: 2048 },
        pool: 4,
        reusing_blocks: &[],
        streams: Sinkhorn { rounds: 20, epsilon: 1e-6 },
        experts: Clamped { scale: 2.5, limit: 10.0 },
        dense_blocks: 1,
        dense_width: 12_288,
    }),
    blocks: 4,
    draft_block: false,
    width: 4096,
    heads: 64,
    kv_heads: 1,
    head_width: 512,
    rope_base: 1e4,
    epsilon: 1e-5,
    ffn_width: 2048,
    experts: Some(Experts { count: 288, used: 8, shared_width: Some(2048) }),
    vocabulary: 154_880,
    context: 1 << 20,
    tied: false,
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::Glm5Next(Glm5Next {
        attention_interval: 2,
        decay_floor: -3.0,
        query_rank: 160,
        key_width: 64,
        value_width: 96,
        indexer: Indexer { heads: 14, width: 64, top_k: 112 },
        pool: 8,
        reusing_blocks: &[3],
        streams: Sinkhorn { rounds: 2, epsilon: 0.02 },
        experts: Clamped { scale: 1.75, limit: 1.25 },
        dense_blocks: 1,
        dense_width: 224,
    }),
    draft_block: true,
    width: 256,
    heads: 3,
    ffn_width: 64,
    experts: Some(Experts { count: 9, used: 6, shared_width: Some(64) }),
    vocabulary: 1024,
    context: 65_536,
    ..CUT
};
