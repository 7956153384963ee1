//! LFM2: gated short convolutions, with attention in a few blocks.

use super::Role::*;
use super::layers::{SIGMOID, attention, dense, evenly_weighted_experts, norm, router_bias, score_norms};
use super::{Experts, Family, Keys, Layout, Part, Shape, part, whole};

#[derive(Clone, Debug)]
pub(crate) struct Lfm2Moe {
    attention_blocks: &'static [usize],
    conv_taps: usize,
    dense_blocks: usize,
    dense_width: usize,
}

impl Layout for Lfm2Moe {
    fn architecture(&self, _: &Shape) -> &'static str {
        "lfm2moe"
    }

    fn keys(&self, shape: &Shape) -> Keys {
        let kv_heads = |block| if self.attention_blocks.contains(&block) { shape.kv_heads as i32 } else { 0 };
        vec![
            ("attention.head_count_kv", shape.per_block(kv_heads)),
            ("shortconv.l_cache", whole(self.conv_taps)),
            ("leading_dense_block_count", whole(self.dense_blocks)),
            ("feed_forward_length", whole(self.dense_width)),
            ("expert_gating_func", whole(SIGMOID)),
        ]
    }

    fn outer(&self, shape: &Shape) -> Vec<Part> {
        vec![part("token_embd_norm.weight", [shape.width], OutputNorm)]
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let width = shape.width;
        let mut parts = vec![norm("attn_norm", width), norm("ffn_norm", width)];
        if self.attention_blocks.contains(&block) {
            parts.extend(attention(shape, false).into_iter().chain(score_norms(shape.head_width)));
        } else {
            parts.extend([
                part("shortconv.in_proj.weight", [width, 3 * width], MixerIn),
                part("shortconv.conv.weight", [self.conv_taps, width], Conv),
                part("shortconv.out_proj.weight", [width, width], MixerOut).times(0.4),
            ]);
        }
        if block < self.dense_blocks {
            parts.extend(dense(shape, self.dense_width));
        } else {
            parts.extend(evenly_weighted_experts(shape).into_iter().chain(router_bias(shape, 0.1)));
        }
        parts
    }
}

/// LFM2-8B-A1B.
pub(crate) const REAL: Shape = Shape {
    family: Family::Lfm2Moe(Lfm2Moe {
        attention_blocks: &[2, 6, 10, 14, 18, 21],
        conv_taps: 3,
        dense_blocks: 2,
        dense_width: 7168,
    }),
    blocks: 24,
    draft_block: false,
    width: 2048,
    heads: 32,
    kv_heads: 8,
    head_width: 64,
    rope_base: 1e6,
    epsilon: 1e-5,
    ffn_width: 1792,
    experts: Some(Experts { count: 32, used: 4, shared_width: None }),
    vocabulary: 65_536,
    context: 128_000,
    tied: true,
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::Lfm2Moe(Lfm2Moe { attention_blocks: &[1, 3], conv_taps: 5, dense_blocks: 1, dense_width: 320 }),
    blocks: 4,
    width: 256,
    heads: 4,
    kv_heads: 2,
    rope_base: 3e5,
    ffn_width: 96,
    experts: Some(Experts { count: 9, used: 6, shared_width: None }),
    vocabulary: 1024,
    ..REAL
};
