//! Which tensor has which type.

use crate::part::{Part, Role};
use serde::{Deserialize, Deserializer};
use strata_gguf::WeightType::{self, *};

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Mix {
    /// F32, or one type for every matrix.
    #[default]
    Uniform,
    /// As in Unsloth's UD-Q4_K_XL of Qwen3.6-35B-A3B.
    Q4kXl,
    /// As in the 2-bit GSQ file of Qwen3.6-35B-A3B.
    Gsq,
    /// Four-bit matrices with a wider down projection, as dense models usually come.
    DenseQ4k,
    /// One type for the experts' gate and up matrices, one for their down matrices, and Q8_0 for most others.
    Experts(#[serde(deserialize_with = "by_name")] WeightType, #[serde(deserialize_with = "by_name")] WeightType),
}

fn by_name<'a, D: Deserializer<'a>>(name: D) -> Result<WeightType, D::Error> {
    String::deserialize(name)?.parse().map_err(serde::de::Error::custom)
}

impl Mix {
    pub(super) fn main_type(&self) -> WeightType {
        match self {
            Self::Uniform => F32,
            Self::Q4kXl | Self::DenseQ4k => Q4_K,
            Self::Gsq => Q2_0,
            Self::Experts(inward, _) => *inward,
        }
    }

    /// `blocks` are those of the main pass.
    pub(super) fn weight_type(&self, blocks: usize, part: &Part) -> WeightType {
        // The real file has Q6_K in blocks 34, 38 and 39 of 40.
        let blocks_to_end = part.block.and_then(|block| blocks.checked_sub(block));
        match (self, part.role) {
            (_, Role::ExpertIds) => I32,
            (Self::Uniform, _) => F32,
            (Self::Q4kXl, Role::FfnIn) if part.block == Some(1) => Q5_K,
            (Self::Q4kXl, Role::FfnIn) => Q4_K,
            (Self::Q4kXl, Role::FfnOut) if matches!(blocks_to_end, Some(1 | 2 | 6)) => Q6_K,
            (Self::Q4kXl, Role::FfnOut) => Q5_K,
            (Self::Q4kXl, Role::Router | Role::SharedGate) if blocks_to_end == Some(0) => BF16,
            (Self::Gsq, Role::FfnIn | Role::FfnOut) => Q2_0,
            (Self::Gsq, Role::Embedding | Role::StateGate) => BF16,
            (Self::DenseQ4k, Role::FfnOut | Role::SharedOut | Role::Head) => Q6_K,
            (Self::DenseQ4k, Role::FfnIn | Role::SharedIn | Role::Score | Role::MixerIn | Role::MixerOut) => Q4_K,
            (Self::Experts(inward, _), Role::FfnIn) => *inward,
            (Self::Experts(_, outward), Role::FfnOut) => *outward,
            (_, Role::Ngrams) => IQ4_NL,
            (_, Role::Index) => BF16,
            (_, role) if role.is_matrix() => Q8_0,
            _ => F32,
        }
    }
}
