//! Weights for oracles: no answer is built in, and every branch is strong enough that a fault in it shows.

use super::presets::Preset;
use super::{from_blocks, from_values, tokenizer, unit_gain};
use crate::blueprint::Fill;
use crate::part::{Part, Role};
use strata_gguf::{Rng, WeightType};

/// The deviation of attention scores. Flat attention would average the context away, and hide RoPE and KV formats.
const SCORE_STD: f32 = 1.5;
/// The deviation of router logits. The last expert kept then weighs little, so a near tie for its place moves little.
const ROUTER_STD: f32 = 3.0;
/// The deviation of the logit of an ordinary token.
const LOGIT_STD: f32 = 3.0;
/// One channel in this many is an outlier, as trained models have.
const OUTLIER_PERIOD: usize = 64;
const OUTLIER_GAIN: f32 = 2.5;
/// Matrices above this many values are random blocks, which are some fifty times faster to make than K-quants.
const MAX_QUANTIZED: usize = 1 << 26;

pub(super) fn fill(preset: &Preset, part: &Part, ty: WeightType, rng: Rng) -> Fill<'static> {
    let (vocabulary, tied, unit) = (preset.vocabulary(), preset.is_tied(), unit_gain(part));
    // The weights undo the multipliers that some architectures have.
    let [embedding, residual, logit] =
        ["embedding_scale", "residual_scale", "logit_scale"].map(|key| preset.number(key).unwrap_or(1.0));
    let (embedding_std, usual) = (1.0 / embedding, 1.0 / (preset.size("attention.key_length") as f32).sqrt());
    let score_gain = (SCORE_STD * usual / preset.number("attention.scale").unwrap_or(usual)).sqrt();
    let std = match part.role {
        Role::Norm | Role::BranchNorm => return norm(part, rng, part.gain),
        Role::ScoreNorm => return norm(part, rng, part.gain * score_gain),
        Role::OutputNorm => return output_norm(part, rng, part.gain * LOGIT_STD * logit * unit / embedding_std),
        Role::Decay => return decays(part, rng),
        Role::Around { mean, std } => return around(part, rng, mean, std),
        Role::DecayBias => 0.5,
        Role::Ngrams => 1.0,
        Role::Embedding | Role::Head => embedding_std,
        Role::Score => score_gain * unit,
        Role::Router => ROUTER_STD * unit,
        // Where the embedding dominates, a tied head is symmetric in its two tokens, and greedy decoding alternates.
        Role::FfnOut if tied => 4.0 * unit / residual,
        Role::MixerOut | Role::FfnOut | Role::SharedOut => unit / residual,
        _ => unit,
    } * part.gain;
    let is_head = part.role == if tied { Role::Embedding } else { Role::Head };
    let sizes = rng.fork(u64::MAX);
    let row_std = move |row| if is_head { std * token_size(row, vocabulary, &sizes) } else { std };

    // Q2_0's quantizer leaves out a code and negative scales, which real files use.
    if !ty.can_quantize() || ty == WeightType::Q2_0 || part.shape.iter().product::<usize>() > MAX_QUANTIZED {
        return from_blocks(part, ty, rng, row_std);
    }
    from_values(part.shape[0], ty, move |row, values| {
        let (mut rng, std) = (rng.fork(row as u64), row_std(row));
        values.fill_with(|| rng.normal() * std);
    })
}

/// The size of a token's row in the head. As in a trained model, a few tokens are common, which widens the gap between
/// the best two; and markers and broken characters are rare, so greedy decoding yields text and does not stop.
fn token_size(token: usize, vocabulary: usize, sizes: &Rng) -> f32 {
    const COMMON_TOKENS: usize = 192;
    let is_common = sizes.fork(token as u64).below(vocabulary) < COMMON_TOKENS;
    match tokenizer::is_plain_text(token, vocabulary) {
        true if is_common => 1.0,
        true => 0.4,
        false => 0.2,
    }
}

fn around(part: &Part, rng: Rng, mean: f32, std: f32) -> Fill<'static> {
    from_values(part.shape[0], WeightType::F32, move |row, values| {
        let mut rng = rng.fork(row as u64);
        values.fill_with(|| mean + std * rng.normal());
    })
}

fn norm(part: &Part, rng: Rng, gain: f32) -> Fill<'static> {
    from_values(part.shape[0], WeightType::F32, move |_, values| {
        let mut rng = rng.clone();
        for run in values.chunks_mut(OUTLIER_PERIOD) {
            run.fill_with(|| gain * (0.9 + 0.2 * rng.normal()));
            run[rng.below(run.len())] *= OUTLIER_GAIN;
        }
    })
}

/// Alternating signs keep a tied head from echoing the token that it was given. It has no outliers, since the rounding
/// of the head's input goes straight into the logits.
fn output_norm(part: &Part, rng: Rng, gain: f32) -> Fill<'static> {
    from_values(part.shape[0], WeightType::F32, move |_, values| {
        let mut rng = rng.clone();
        for (value, sign) in values.iter_mut().zip([1.0, -1.0].iter().cycle()) {
            *value = sign * gain * (1.0 + 0.1 * rng.normal());
        }
    })
}

/// Rates from a memory of hundreds of tokens in the first head to one of a single token in the last.
fn decays(part: &Part, rng: Rng) -> Fill<'static> {
    from_values(part.shape[0], WeightType::F32, move |_, values| {
        let (mut rng, last) = (rng.clone(), values.len() - 1);
        for (head, value) in values.iter_mut().enumerate() {
            *value = -(1.0 + rng.uniform()) * (1 << (9 * head / last)) as f32 / 512.0;
        }
    })
}
