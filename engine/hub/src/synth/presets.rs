//! The presets. The small shapes differ in every number that they can, so that no constant passes for a key.

use super::mix::Mix;
use crate::shape::{Shape, deepseek4, gemma4, glm5_next, lfm2moe, llama, qwen4exp, qwen35};
use strata_gguf::WeightType::*;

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

const fn small(name: &'static str, title: &'static str, shape: Shape) -> Preset {
    Preset { name, title, shape, mix: Mix::Uniform, weights: Weights::Unplanted }
}

/// Its head is never tied, since a tied head cannot tell a token's successor from its predecessor.
const fn stand_in(name: &'static str, title: &'static str, shape: Shape, mix: Mix) -> Preset {
    Preset { name, title, shape: Shape { tied: false, ..shape }, mix, weights: Weights::Planted }
}

/// For experts whose width is no multiple of 256.
const Q4_K_Q5_1: Mix = Mix::Experts { inward: Q4_K, outward: Q5_1 };

pub(super) static PRESETS: [Preset; 19] = [
    small("qwen35moe-small", "Seeded qwen35moe", qwen35::SMALL),
    small("qwen35-small", "Seeded qwen35", qwen35::SMALL_DENSE),
    small("granitemoe-small", "Seeded granitemoe", llama::SMALL_GRANITE),
    small("llama-small", "Seeded llama", llama::SMALL),
    small("qwen4exp-small", "Seeded qwen4exp", qwen4exp::SMALL),
    small("lfm2moe-small", "Seeded lfm2moe", lfm2moe::SMALL),
    small("gemma4-small", "Seeded gemma4", gemma4::SMALL),
    small("deepseek4-small", "Seeded deepseek4", deepseek4::SMALL),
    small("glm5-next-small", "Seeded glm5-next", glm5_next::SMALL),
    Preset {
        name: "qwen35moe-4block",
        title: "Seeded qwen35moe, 4 blocks of the real width",
        shape: qwen35::CUT,
        mix: Mix::Q4kXl,
        weights: Weights::Unplanted,
    },
    stand_in("qwen3.6-35b", "Qwen3.6-35B-A3B stand-in", qwen35::REAL, Mix::Q4kXl),
    stand_in("qwen3.6-35b-cut", "Qwen3.6-35B-A3B stand-in, 4 blocks", qwen35::CUT, Mix::Q4kXl),
    stand_in(
        "qwen3.6-35b-gsq",
        "Qwen3.6-35B-A3B 2-bit stand-in",
        Shape { draft_block: false, ..qwen35::REAL },
        Mix::Gsq,
    ),
    stand_in("qwen3.5-4b", "Qwen3.5-4B stand-in", qwen35::REAL_DENSE, Mix::DenseQ4k),
    stand_in("qwen3.8-flash-cut", "Qwen3.8-Flash-Next stand-in, 12 blocks", qwen4exp::CUT, Q4_K_Q5_1),
    stand_in("lfm2-8b", "LFM2-8B-A1B stand-in", lfm2moe::REAL, Mix::DenseQ4k),
    stand_in("gemma4-26b", "Gemma 4 26B-A4B stand-in", gemma4::REAL, Q4_K_Q5_1),
    stand_in(
        "deepseek4-flash-cut",
        "DeepSeek-V4-Flash 2-bit stand-in, 4 blocks",
        deepseek4::CUT,
        Mix::Experts { inward: IQ2_XXS, outward: Q2_K },
    ),
    stand_in(
        "glm5.3-flash-cut",
        "GLM-5.3-Flash stand-in, 4 blocks",
        glm5_next::CUT,
        Mix::Experts { inward: Q4_K, outward: Q5_K },
    ),
];
