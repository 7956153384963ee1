//! Weights for measuring speed and memory at a real model's shape.
//!
//! Plain random weights give false speeds: greedy text falls into a loop, so every expert hits the cache, and no draft
//! is ever accepted. Three things are therefore planted, in the weights alone:
//!
//! - **Successor.** The head's row for token t + 1 is token t's private noise, so greedy decoding counts upward.
//! - **Routing.** An embedding is a constant, plus a topic that drifts with the id, plus that noise. Neighbouring
//!   tokens then share experts about as often as in real text.
//! - **Drafts.** The draft block passes on only the first three quarters of an embedding. For a share of the tokens
//!   the successor is written in the last quarter alone, so their drafts are wrong.
//!
//! The margins are so wide that these models say nothing about numerics.

use super::{from_blocks, from_values, stream, unit_gain};
use crate::blueprint::Fill;
use crate::part::{Part, Role};
use strata_gguf::{Rng, WeightType, quantize};

const CONSTANT_GAIN: f32 = 0.5;
const TOPIC_GAIN: f32 = 1.1;
/// The share of its topic that a token hands to the next.
const DRIFT: f32 = 0.97;
/// Tokens after which a topic is forgotten (to 0.04%), so that any rows can be made without all those before them.
const TOPIC_MEMORY: usize = 256;
/// The chance that one draft is right.
const ACCEPTANCE: f32 = 0.8;
const HEAD_GAIN: f32 = 0.1;
/// Keeps 80 residual branches from drowning what is planted in the embedding.
const BRANCH_GAIN: f32 = 0.1;

fn numbers(purpose: &str) -> Rng {
    stream("planted", purpose)
}

fn drafted_width(width: usize) -> usize {
    width * 3 / 4
}

pub(super) fn fill(part: &Part, ty: WeightType) -> Fill<'static> {
    let constant = |value| from_values(part.shape[0], ty, move |_, values| values.fill(value));
    let random = |std| from_blocks(part, ty, numbers(&part.name), move |_| std);
    match part.role {
        Role::Embedding => embedding(part.shape[0], ty),
        Role::Head => head(part, ty),
        Role::DraftIn => from_values(part.shape[0], ty, |row, values| {
            values.fill(0.0);
            values[row] = f32::from(row < drafted_width(values.len() / 2));
        }),
        Role::Norm | Role::ScoreNorm | Role::OutputNorm => constant(part.gain),
        Role::BranchNorm => constant(BRANCH_GAIN),
        Role::Around { mean, .. } => constant(mean),
        Role::Decay => constant(-1.0),
        Role::DecayBias => constant(-2.0),
        Role::MixerOut | Role::FfnOut | Role::SharedOut => random(BRANCH_GAIN * unit_gain(part)),
        _ => random(unit_gain(part)),
    }
}

fn embedding(width: usize, ty: WeightType) -> Fill<'static> {
    let (noise, steps, mut rng) = (numbers("noise"), numbers("topic"), numbers("constant"));
    let constant: Vec<_> = (0..width).map(|_| CONSTANT_GAIN * rng.normal()).collect();
    let step_std = (1.0 - DRIFT * DRIFT).sqrt();
    Box::new(move |rows, bytes| {
        let (mut topic, mut values) = (vec![0.0; width], vec![0.0; width]);
        let drift = |topic: &mut [f32], step: usize| {
            let mut rng = steps.fork(step as u64);
            topic.iter_mut().for_each(|value| *value = DRIFT * *value + step_std * rng.normal());
        };
        (rows.start..rows.start + TOPIC_MEMORY).for_each(|step| drift(&mut topic, step));
        for (token, bytes) in rows.zip(bytes.chunks_exact_mut(ty.row_bytes(width))) {
            drift(&mut topic, token + TOPIC_MEMORY);
            let mut noise = noise.fork(token as u64);
            for ((value, constant), topic) in values.iter_mut().zip(&constant).zip(&topic) {
                *value = noise.normal() + constant + TOPIC_GAIN * topic;
            }
            quantize(ty, &values, bytes);
        }
        Ok(())
    })
}

fn head(part: &Part, ty: WeightType) -> Fill<'static> {
    let (noise, drafts) = (numbers("noise"), numbers("drafts"));
    from_values(part.shape[0], ty, move |token, values| {
        let Some(previous) = (token as u64).checked_sub(1) else { return values.fill(0.0) };
        let mut noise = noise.fork(previous);
        values.fill_with(|| HEAD_GAIN * noise.normal());
        if drafts.fork(previous).uniform() >= ACCEPTANCE {
            let hidden = drafted_width(values.len());
            values[..hidden].fill(0.0);
        }
    })
}
