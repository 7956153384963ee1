//! Qwen3.5 and 3.6: DeltaNet blocks between gated attention blocks with partial RoPE.

use super::Role::*;
use super::layers::{attention, draft, feed_forward, norm, score_norms};
use super::{Experts, Family, Keys, Layout, Part, Shape, part, whole};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hybrid {
    pub(crate) attention_interval: usize,
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) state_width: usize,
    pub(crate) conv_taps: usize,
    pub(crate) rope_width: usize,
    pub(crate) rope_sections: [i32; 4],
}

impl Layout for Hybrid {
    fn architecture(&self, shape: &Shape) -> &'static str {
        if shape.experts.is_some() { "qwen35moe" } else { "qwen35" }
    }

    fn keys(&self, shape: &Shape) -> Keys {
        let shared_width = shape.experts.and_then(|experts| experts.shared_width);
        let mut keys = Keys::from_iter(shared_width.map(|width| ("expert_shared_feed_forward_length", whole(width))));
        keys.extend([
            ("rope.dimension_count", whole(self.rope_width)),
            ("rope.dimension_sections", self.rope_sections.to_vec().into()),
            ("ssm.conv_kernel", whole(self.conv_taps)),
            ("ssm.state_size", whole(self.state_width)),
            ("ssm.group_count", whole(self.key_heads)),
            ("ssm.time_step_rank", whole(self.value_heads)),
            ("ssm.inner_size", whole(self.value_heads * self.state_width)),
            ("full_attention_interval", whole(self.attention_interval)),
        ]);
        keys
    }

    fn block(&self, shape: &Shape, block: usize) -> Vec<Part> {
        let norm = |name| vec![norm(name, shape.width)];
        let draft = if block == shape.blocks { draft(shape) } else { Vec::new() };
        [norm("attn_norm"), self.mixer(shape, block), norm("post_attention_norm"), gated_feed_forward(shape), draft]
            .concat()
    }
}

impl Hybrid {
    pub(super) fn attends(&self, shape: &Shape, block: usize) -> bool {
        block == shape.blocks || (block + 1).is_multiple_of(self.attention_interval)
    }

    pub(super) fn mixer(&self, shape: &Shape, block: usize) -> Vec<Part> {
        if self.attends(shape, block) {
            return [attention(shape, true), score_norms(shape.head_width).into()].concat();
        }
        let (width, heads, values) = (shape.width, self.value_heads, self.value_heads * self.state_width);
        let channels = 2 * self.key_heads * self.state_width + values;
        vec![
            part("attn_qkv.weight", [width, channels], MixerIn),
            part("attn_gate.weight", [width, values], MixerIn),
            part("ssm_conv1d.weight", [self.conv_taps, channels], Conv),
            part("ssm_dt.bias", [heads], DecayBias),
            part("ssm_a", [heads], Decay),
            part("ssm_alpha.weight", [width, heads], StateGate),
            part("ssm_beta.weight", [width, heads], StateGate),
            norm("ssm_norm", self.state_width),
            part("ssm_out.weight", [values, width], MixerOut),
        ]
    }
}

/// The feed-forward tensors, with a gate before those of the shared expert.
pub(super) fn gated_feed_forward(shape: &Shape) -> Vec<Part> {
    let mut parts = feed_forward(shape);
    if let Some(shared) = parts.iter().position(|part| part.role == SharedIn) {
        parts.insert(shared, part("ffn_gate_inp_shexp.weight", [shape.width], SharedGate));
    }
    parts
}

pub(super) const REAL_HYBRID: Hybrid = Hybrid {
    attention_interval: 4,
    key_heads: 16,
    value_heads: 32,
    state_width: 128,
    conv_taps: 4,
    rope_width: 64,
    rope_sections: [11, 11, 10, 0],
};

/// Qwen3.6-35B-A3B.
pub(crate) const REAL: Shape = Shape {
    family: Family::Qwen35(REAL_HYBRID),
    blocks: 40,
    draft_block: true,
    width: 2048,
    heads: 16,
    kv_heads: 2,
    head_width: 256,
    rope_base: 1e7,
    epsilon: 1e-6,
    ffn_width: 512,
    experts: Some(Experts { count: 256, used: 8, shared_width: Some(512) }),
    vocabulary: 248_320,
    context: 262_144,
    tied: false,
};

pub(crate) const CUT: Shape = Shape { blocks: 4, vocabulary: 16_384, ..REAL };

/// Qwen3.5-4B.
pub(crate) const REAL_DENSE: Shape =
    Shape { blocks: 32, draft_block: false, width: 2560, kv_heads: 4, ffn_width: 9216, experts: None, ..REAL };

/// Every second block attends, which gives two KV caches in four blocks.
pub(super) const SMALL_HYBRID: Hybrid = Hybrid {
    attention_interval: 2,
    key_heads: 2,
    value_heads: 4,
    rope_width: 32,
    rope_sections: [6, 5, 5, 0],
    ..REAL_HYBRID
};

pub(crate) const SMALL: Shape = Shape {
    family: Family::Qwen35(SMALL_HYBRID),
    blocks: 4,
    width: 256,
    heads: 4,
    head_width: 64,
    rope_base: 1e6,
    ffn_width: 256,
    experts: Some(Experts { count: 16, used: 5, shared_width: Some(256) }),
    vocabulary: 1024,
    ..REAL
};

pub(crate) const SMALL_DENSE: Shape = Shape {
    family: Family::Qwen35(Hybrid { value_heads: 6, ..SMALL_HYBRID }),
    draft_block: false,
    head_width: 128,
    rope_base: 1e7,
    ffn_width: 512,
    experts: None,
    tied: true,
    ..SMALL
};
