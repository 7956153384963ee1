//! The presets' shapes and weight types.

use crate::shape::{Experts, Family, Hybrid, Part, Role, Scales, Shape};
use strata_gguf::WeightType::{self, *};

pub(super) struct Preset {
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    pub(super) shape: Shape,
    pub(super) mix: Mix,
    pub(super) weights: Weights,
}

pub(super) enum Weights {
    /// For speed and memory.
    Planted,
    /// For oracles.
    Unplanted,
}

/// Which tensor has which type.
#[derive(PartialEq)]
pub(super) enum Mix {
    /// F32, or one type for every matrix.
    Uniform,
    /// As in Unsloth's UD-Q4_K_XL of Qwen3.6-35B-A3B.
    Q4kXl,
    /// As in the 2-bit GSQ file of Qwen3.6-35B-A3B.
    Gsq,
    /// Four-bit matrices with a wider down projection, as dense models usually come.
    DenseQ4k,
}

impl Mix {
    pub(super) fn main_type(&self) -> WeightType {
        match self {
            Self::Uniform => F32,
            Self::Q4kXl | Self::DenseQ4k => Q4_K,
            Self::Gsq => Q2_0,
        }
    }

    pub(super) fn weight_type(&self, shape: &Shape, part: &Part) -> WeightType {
        // The real file has Q6_K in blocks 34, 38 and 39 of 40.
        let blocks_to_end = part.block.and_then(|block| shape.blocks.checked_sub(block));
        match (self, part.role) {
            (Self::Uniform, _) => F32,
            (Self::Q4kXl, Role::FfnIn) if part.block == Some(1) => Q5_K,
            (Self::Q4kXl, Role::FfnIn) => Q4_K,
            (Self::Q4kXl, Role::FfnOut) if matches!(blocks_to_end, Some(1 | 2 | 6)) => Q6_K,
            (Self::Q4kXl, Role::FfnOut) => Q5_K,
            (Self::Q4kXl, Role::Router | Role::SharedGate) if blocks_to_end == Some(0) => BF16,
            (Self::Gsq, Role::FfnIn | Role::FfnOut) => Q2_0,
            (Self::Gsq, Role::Embedding | Role::StateGate) => BF16,
            (Self::DenseQ4k, Role::FfnOut | Role::Head) => Q6_K,
            (Self::DenseQ4k, Role::FfnIn | Role::Score | Role::MixerIn | Role::MixerOut) => Q4_K,
            (_, role) if role.is_matrix() => Q8_0,
            _ => F32,
        }
    }
}

const REAL_HYBRID: Hybrid = Hybrid {
    attention_interval: 4,
    key_heads: 16,
    value_heads: 32,
    state_width: 128,
    conv_taps: 4,
    rope_width: 64,
    rope_sections: [11, 11, 10, 0],
    draft_block: true,
};
const WITHOUT_DRAFTS: Family = Family::Qwen35(Hybrid { draft_block: false, ..REAL_HYBRID });

const QWEN_35B: Shape = Shape {
    family: Family::Qwen35(REAL_HYBRID),
    blocks: 40,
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
const QWEN_35B_CUT: Shape = Shape { blocks: 4, vocabulary: 16_384, ..QWEN_35B };

// The small shapes differ in every number that they can, so that no constant passes for a key. Every second block of
// the hybrids attends, which gives two KV caches in four blocks.
const SMALL_HYBRID: Hybrid = Hybrid {
    attention_interval: 2,
    key_heads: 2,
    value_heads: 4,
    rope_width: 32,
    rope_sections: [6, 5, 5, 0],
    ..REAL_HYBRID
};
const SMALL: Shape = Shape {
    family: Family::Qwen35(SMALL_HYBRID),
    blocks: 4,
    width: 256,
    heads: 4,
    head_width: 64,
    rope_base: 1e6,
    ffn_width: 256,
    experts: Some(Experts { count: 16, used: 5, shared_width: Some(256) }),
    vocabulary: 1024,
    ..QWEN_35B
};

const fn small(name: &'static str, title: &'static str, shape: Shape) -> Preset {
    Preset { name, title, shape, mix: Mix::Uniform, weights: Weights::Unplanted }
}

const fn stand_in(name: &'static str, title: &'static str, shape: Shape, mix: Mix) -> Preset {
    Preset { name, title, shape, mix, weights: Weights::Planted }
}

pub(super) static PRESETS: [Preset; 9] = [
    small("qwen35moe-small", "Seeded qwen35moe", SMALL),
    small(
        "qwen35-small",
        "Seeded qwen35",
        Shape {
            family: Family::Qwen35(Hybrid { value_heads: 6, draft_block: false, ..SMALL_HYBRID }),
            head_width: 128,
            rope_base: 1e7,
            ffn_width: 512,
            experts: None,
            tied: true,
            ..SMALL
        },
    ),
    small(
        "granitemoe-small",
        "Seeded granitemoe",
        Shape {
            family: Family::Granite(Scales { embedding: 12.0, attention: 1.0 / 64.0, residual: 0.22, logit: 6.0 }),
            blocks: 2,
            width: 512,
            heads: 8,
            kv_heads: 4,
            rope_base: 1.5e6,
            experts: Some(Experts { count: 8, used: 4, shared_width: None }),
            vocabulary: 1027,
            context: 131_072,
            tied: true,
            ..SMALL
        },
    ),
    small(
        "llama-small",
        "Seeded llama",
        Shape {
            family: Family::Llama,
            blocks: 2,
            heads: 6,
            head_width: 128,
            rope_base: 1e5,
            epsilon: 1e-5,
            ffn_width: 512,
            experts: None,
            context: 65_536,
            ..SMALL
        },
    ),
    Preset {
        name: "qwen35moe-4block",
        title: "Seeded qwen35moe, 4 blocks of the real width",
        shape: QWEN_35B_CUT,
        mix: Mix::Q4kXl,
        weights: Weights::Unplanted,
    },
    stand_in("qwen3.6-35b", "Qwen3.6-35B-A3B stand-in", QWEN_35B, Mix::Q4kXl),
    stand_in("qwen3.6-35b-cut", "Qwen3.6-35B-A3B stand-in, 4 blocks", QWEN_35B_CUT, Mix::Q4kXl),
    stand_in(
        "qwen3.6-35b-gsq",
        "Qwen3.6-35B-A3B 2-bit stand-in",
        Shape { family: WITHOUT_DRAFTS, ..QWEN_35B },
        Mix::Gsq,
    ),
    // The real model ties its head, but a tied head cannot tell a token's successor from its predecessor.
    stand_in(
        "qwen3.5-4b",
        "Qwen3.5-4B stand-in",
        Shape {
            family: WITHOUT_DRAFTS,
            blocks: 32,
            width: 2560,
            kv_heads: 4,
            ffn_width: 9216,
            experts: None,
            ..QWEN_35B
        },
        Mix::DenseQ4k,
    ),
];
