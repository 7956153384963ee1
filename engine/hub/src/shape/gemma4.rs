//! Gemma 4: windowed and global attention, and a dense network beside the experts. Every branch ends in a norm.

use super::Role::*;
use super::layers::{SCALE, attention, dense, norm, output_norm, score_norms};
use super::{Experts, Family, Keys, Layout, Part, Shape, part, whole};

/// The heads and the RoPE base of the [`Shape`] are those of the global blocks.
#[derive(Clone, Debug)]
pub(crate) struct Gemma4 {
    global_interval: usize,
    window: usize,
    window_kv_heads: usize,
    window_head_width: usize,
    window_rope_base: f32,
    dense_width: usize,
    logit_cap: f32,
}

impl Gemma4 {
    fn has_window(&self, block: usize) -> bool {
        !(block + 1).is_multiple_of(self.global_interval)
    }

    fn of_block(&self, shape: &Shape, block: usize) -> Shape {
        match self.has_window(block) {
            true => Shape { kv_heads: self.window_kv_heads, head_width: self.window_head_width, ..shape.clone() },
            false => shape.clone(),
        }
    }
}

impl Layout for Gemma4 {
    fn architecture(&self, _: &Shape) -> &'static str {
        "gemma4"
    }

    fn keys(&self, shape: &Shape) -> Keys {
        vec![
            ("attention.head_count_kv", shape.per_block(|block| self.of_block(shape, block).kv_heads as i32)),
            ("attention.sliding_window", whole(self.window)),
            ("attention.sliding_window_pattern", shape.per_block(|block| self.has_window(block))),
            ("attention.key_length_swa", whole(self.window_head_width)),
            ("attention.value_length_swa", whole(self.window_head_width)),
            ("attention.shared_kv_layers", whole(0)),
            ("rope.dimension_count_swa", whole(self.window_head_width)),
            ("rope.freq_base_swa", self.window_rope_base.into()),
            ("embedding_length_per_layer_input", whole(0)),
            ("feed_forward_length", whole(self.dense_width)),
            ("final_logit_softcapping", self.logit_cap.into()),
        ]
    }

    fn outer(&self, shape: &Shape) -> Vec<Part> {
        vec![output_norm(shape), part("rope_freqs.weight", [shape.head_width / 2], RopeDivisors)]
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let shape = &self.of_block(shape, block);
        let (width, inner, count) = (shape.width, shape.ffn_width, shape.experts.map_or(0, |experts| experts.count));
        let mut parts = attention(shape, false);
        parts.retain(|part| self.has_window(block) || part.suffix != "attn_v.weight");
        // Scores have no scale of their own.
        parts.extend(
            score_norms(shape.head_width).map(|norm| norm.times(1.0 / (shape.head_width as f32).sqrt().sqrt())),
        );
        let norms = ["attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"];
        parts.extend(norms.map(|name| norm(name, width)));
        parts.extend(dense(shape, self.dense_width));
        parts.extend([
            part("ffn_gate_inp.scale", [width], Norm).times((width as f32).sqrt()),
            part("ffn_gate_inp.weight", [width, count], Router),
            part("ffn_gate_up_exps.weight", [width, 2 * inner, count], FfnIn),
            part("ffn_down_exps.weight", [inner, width, count], FfnOut),
            part("ffn_down_exps.scale", [count], SCALE),
            part("post_attention_norm.weight", [width], BranchNorm).times(0.2),
            part("post_ffw_norm.weight", [width], BranchNorm).times(0.5),
            part("layer_output_scale.weight", [1], SCALE),
        ]);
        parts
    }
}

/// Gemma 4 26B-A4B.
pub(crate) const REAL: Shape = Shape {
    family: Family::Gemma4(Gemma4 {
        global_interval: 6,
        window: 1024,
        window_kv_heads: 8,
        window_head_width: 256,
        window_rope_base: 1e4,
        dense_width: 2112,
        logit_cap: 30.0,
    }),
    blocks: 30,
    draft_block: false,
    width: 2816,
    heads: 16,
    kv_heads: 2,
    head_width: 512,
    rope_base: 1e6,
    epsilon: 1e-6,
    ffn_width: 704,
    experts: Some(Experts { count: 128, used: 8, shared_width: None }),
    vocabulary: 262_144,
    context: 262_144,
    tied: true,
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::Gemma4(Gemma4 {
        global_interval: 2,
        window: 72,
        window_kv_heads: 2,
        window_head_width: 128,
        window_rope_base: 3e4,
        dense_width: 160,
        logit_cap: 20.0,
    }),
    blocks: 3,
    width: 256,
    heads: 4,
    kv_heads: 1,
    rope_base: 4e5,
    ffn_width: 96,
    experts: Some(Experts { count: 10, used: 5, shared_width: None }),
    vocabulary: 1024,
    ..REAL
};
