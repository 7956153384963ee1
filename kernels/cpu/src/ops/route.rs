//! The choice of a row's experts, in the order of [`strata_ops::exact`].

use crate::math::{gated, lines_mut, softplus};
use crate::simd::{Floats, Simd};
use crate::weights::Weights;
use strata_ops::{Error, ExpertGroups, MAX_EXPERTS, Result, Router, Scoring, exact};

/// An expert that a row takes.
#[derive(Clone, Copy, Default)]
pub struct Pick {
    pub expert: usize,
    pub weight: f32,
}

/// A router with its weights at hand.
pub struct Routing<'a> {
    router: &'a Router,
    bias: Option<&'a [f32]>,
}

impl<'a> Routing<'a> {
    pub fn new(weights: &'a Weights, router: &'a Router) -> Self {
        Self { router, bias: router.bias.as_ref().map(|bias| weights.vector(bias)) }
    }

    /// Takes the experts that a stream names. They come from the model's file.
    pub fn name(&self, chosen: &[f32], picks: &mut [Pick]) -> Result<()> {
        let count = self.router.matrix.rows.len();
        for (pick, &expert) in picks.iter_mut().zip(chosen) {
            if !(0.0..count as f32).contains(&expert) {
                return Err(Error::Refused(format!("the model names expert {expert}, and a layer has {count}")));
            }
            pick.expert = expert as usize;
        }
        Ok(())
    }

    /// Picks a row's experts, unless they were [named](Self::name), and weighs them.
    #[inline(always)]
    pub fn pick<S: Simd>(&self, s: S, logits: &[f32], picks: &mut [Pick]) {
        if self.router.chosen.is_none() {
            self.rank(s, logits, picks);
        }
        let (first, mut sum) = (logits[picks[0].expert], 0.0);
        for pick in &mut *picks {
            let logit = logits[pick.expert];
            pick.weight = match self.router.scoring {
                Scoring::Softmax { sharpness } => exact::exp((logit - first) * sharpness),
                Scoring::Sigmoid => exact::sigmoid(logit),
                Scoring::RootSoftplus => exact::softplus(logit).sqrt(),
            };
            sum += pick.weight;
        }
        let total = match self.router.scoring {
            _ if self.router.renormalized => sum,
            Scoring::Softmax { sharpness } => {
                let mut c = [0.0; 8];
                logits.iter().enumerate().for_each(|(at, logit)| c[at % 8] += exact::exp((logit - first) * sharpness));
                ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))
            }
            _ => 1.0,
        };
        picks.iter_mut().for_each(|pick| pick.weight = pick.weight / total * self.router.scale);
    }

    /// Picks the best experts, from the best down. They are distinct even among NaNs.
    #[inline(always)]
    fn rank<S: Simd>(&self, s: S, logits: &[f32], picks: &mut [Pick]) {
        let scores = &mut [0.0; MAX_EXPERTS][..logits.len().next_multiple_of(16)];
        scores[..logits.len()].copy_from_slice(logits);
        for line in lines_mut(scores) {
            match self.router.scoring {
                Scoring::Softmax { .. } => {}
                Scoring::Sigmoid => gated(s, s.splat(1.0), s.load(line)).store(line),
                Scoring::RootSoftplus => {
                    softplus(s, s.load(line)).store(line);
                    line.iter_mut().for_each(|score| *score = score.sqrt());
                }
            }
        }
        let scores = &mut scores[..logits.len()];
        scores.iter_mut().zip(self.bias.unwrap_or_default()).for_each(|(score, bias)| *score += bias);
        self.router.groups.into_iter().for_each(|groups| drop_groups(groups, scores));
        best(scores.iter().copied(), picks);
    }
}

/// Takes the experts of all but the best groups out of the running.
fn drop_groups(ExpertGroups { count, used }: ExpertGroups, scores: &mut [f32]) {
    let (size, kept) = (scores.len() / count, &mut [Pick::default(); ExpertGroups::MOST][..used]);
    let worth = |scores: &[f32]| {
        let mut two = [Pick::default(); 2];
        best(scores.iter().copied(), &mut two);
        two[0].weight + two[1].weight
    };
    best(scores.chunks(size).map(worth), kept);
    for (group, scores) in scores.chunks_mut(size).enumerate() {
        if kept.iter().all(|kept| kept.expert != group) {
            scores.fill(f32::NEG_INFINITY);
        }
    }
}

/// Fills `picks` with the places of the best scores, and those scores.
#[inline(always)]
fn best(scores: impl Iterator<Item = f32>, picks: &mut [Pick]) {
    for (expert, weight) in scores.enumerate() {
        let mut place = expert.min(picks.len());
        while place > 0 && weight > picks[place - 1].weight {
            if place < picks.len() {
                picks[place] = picks[place - 1];
            }
            place -= 1;
        }
        if place < picks.len() {
            picks[place] = Pick { expert, weight };
        }
    }
}
