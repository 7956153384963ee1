//! DeepSeek-V4: four residual streams, and attention over a window and over pooled groups, with one head for keys and
//! values alike.

use super::Role::{self, *};
use super::layers::{AFTER_CHOICE, BIAS, Clamped, Indexer, ROOT_SOFTPLUS, STREAMS, Sinkhorn};
use super::layers::{draft, evenly_weighted_experts, norm, output_norm, router_bias};
use super::{Experts, Family, Keys, Layout, Part, Shape, part, whole};

/// Groups of this size overlap, and an indexer selects among them.
const SELECTED: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct DeepSeek4 {
    /// The size of each block's groups, or 0 if it has the window alone.
    ratios: &'static [usize],
    window: usize,
    query_rank: usize,
    output_groups: usize,
    output_rank: usize,
    rope_width: usize,
    /// The RoPE base of blocks with groups, which YaRN stretches from its original context.
    pooled_rope_base: f32,
    original_context: usize,
    stretch: f32,
    indexer: Indexer,
    streams: Sinkhorn,
    experts: Clamped,
    /// The first blocks, whose experts depend on the token alone.
    hashed_blocks: usize,
}

impl Layout for DeepSeek4 {
    fn architecture(&self, _: &Shape) -> &'static str {
        "deepseek4"
    }

    fn keys(&self, shape: &Shape) -> Keys {
        let own = vec![
            ("attention.compress_ratios", shape.per_block(|block| self.ratios[block] as i32)),
            ("attention.sliding_window", whole(self.window)),
            ("attention.q_lora_rank", whole(self.query_rank)),
            ("attention.output_group_count", whole(self.output_groups)),
            ("attention.output_lora_rank", whole(self.output_rank)),
            ("attention.compress_rope_freq_base", self.pooled_rope_base.into()),
            ("rope.dimension_count", whole(self.rope_width)),
            ("rope.scaling.type", "yarn".into()),
            ("rope.scaling.factor", self.stretch.into()),
            ("rope.scaling.original_context_length", whole(self.original_context)),
            ("hash_layer_count", whole(self.hashed_blocks)),
        ];
        [own, self.indexer.keys(), self.streams.keys(), self.experts.keys(shape, ROOT_SOFTPLUS)].concat()
    }

    fn outer(&self, shape: &Shape) -> Vec<Part> {
        Sinkhorn::mixer(shape, "output_hc", STREAMS, 1).into_iter().chain([output_norm(shape)]).collect()
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let (width, head, ratio) = (shape.width, shape.head_width, self.ratios[block]);
        let (queries, outputs) = (shape.heads * head, self.output_groups * self.output_rank);
        let mut parts = vec![
            norm("attn_norm", width),
            part("attn_q_a.weight", [width, self.query_rank], MixerIn),
            norm("attn_q_a_norm", self.query_rank),
            part("attn_q_b.weight", [self.query_rank, queries], MixerIn),
            part("attn_kv.weight", [width, head], MixerIn),
            part("attn_kv_a_norm.weight", [head], ScoreNorm),
            part("attn_sinks.weight", [shape.heads], Around { mean: 3.0, std: 1.0 }),
            part("attn_output_a.weight", [queries / self.output_groups, outputs], MixerIn),
            part("attn_output_b.weight", [outputs, width], MixerOut).times(if ratio == SELECTED {
                AFTER_CHOICE
            } else {
                0.6
            }),
            norm("ffn_norm", width),
        ];
        if ratio > 0 {
            parts.extend(compressor("attn", width, head, ratio, MixerIn));
        }
        if ratio == SELECTED {
            parts.extend(compressor("indexer", width, self.indexer.width, ratio, Index));
            parts.extend(self.indexer.weighted_queries(shape, self.query_rank));
        }
        parts.extend(Sinkhorn::block(shape).into_iter().chain(evenly_weighted_experts(shape)));
        let ids = |experts: Experts| part("ffn_gate_tid2eid.weight", [experts.used, shape.vocabulary], ExpertIds);
        parts.extend(if block < self.hashed_blocks { shape.experts.map(ids) } else { router_bias(shape, 0.5) });
        if block == shape.blocks {
            parts.extend(draft(shape));
        }
        parts
    }
}

fn compressor(name: &str, width: usize, head: usize, ratio: usize, role: Role) -> [Part; 4] {
    let values = if ratio == SELECTED { 2 * head } else { head };
    [
        part(format!("{name}_compressor_kv.weight"), [width, values], role),
        part(format!("{name}_compressor_gate.weight"), [width, values], role),
        part(format!("{name}_compressor_ape.weight"), [values, ratio], BIAS),
        part(format!("{name}_compressor_norm.weight"), [head], ScoreNorm),
    ]
}

/// Four of DeepSeek-V4-Flash's 43 blocks: the last with hashed routing, and the three after it.
pub(crate) const CUT: Shape = Shape {
    family: Family::DeepSeek4(DeepSeek4 {
        ratios: &[4, 128, 4, 128],
        window: 128,
        query_rank: 1024,
        output_groups: 8,
        output_rank: 1024,
        rope_width: 64,
        pooled_rope_base: 1.6e5,
        original_context: 65_536,
        stretch: 16.0,
        indexer: Indexer { heads: 64, width: 128, top_k: 512 },
        streams: Sinkhorn { rounds: 20, epsilon: 1e-6 },
        experts: Clamped { scale: 1.5, limit: 10.0 },
        hashed_blocks: 1,
    }),
    blocks: 4,
    draft_block: false,
    width: 4096,
    heads: 64,
    kv_heads: 1,
    head_width: 512,
    rope_base: 1e4,
    epsilon: 1e-6,
    ffn_width: 2048,
    experts: Some(Experts { count: 256, used: 6, shared_width: Some(2048) }),
    vocabulary: 129_280,
    context: 1 << 20,
    tied: false,
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::DeepSeek4(DeepSeek4 {
        ratios: &[0, 4, 128, 4, 0],
        window: 56,
        query_rank: 160,
        output_groups: 2,
        output_rank: 96,
        rope_width: 64,
        pooled_rope_base: 2e4,
        original_context: 1024,
        stretch: 6.0,
        indexer: Indexer { heads: 16, width: 128, top_k: 22 },
        streams: Sinkhorn { rounds: 3, epsilon: 0.01 },
        experts: Clamped { scale: 1.25, limit: 1.5 },
        hashed_blocks: 2,
    }),
    draft_block: true,
    width: 256,
    heads: 4,
    rope_base: 3e3,
    ffn_width: 64,
    experts: Some(Experts { count: 8, used: 5, shared_width: Some(128) }),
    vocabulary: 1024,
    context: 32_768,
    ..CUT
};
