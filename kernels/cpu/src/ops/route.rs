//! The choice of a row's experts, in the order of [`strata_ops::exact`].

use crate::math::{gated, softplus};
use crate::simd::{Floats, Simd, WIDTH};
use crate::weights::Weights;
use strata_ops::{Error, Result, Router, Scoring, exact};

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
    gains: Option<&'a [f32]>,
}

impl<'a> Routing<'a> {
    pub fn new(weights: &'a Weights, router: &'a Router) -> Self {
        let [bias, gains] = [&router.bias, &router.gains].map(|tensor| Some(weights.vector(tensor.as_ref()?)));
        Self { router, bias, gains }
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
        for pick in picks {
            pick.weight = pick.weight / sum * self.router.scale * self.gains.map_or(1.0, |gains| gains[pick.expert]);
        }
    }

    /// Picks the best experts, from the best down. They are distinct even among NaNs.
    #[inline(always)]
    fn rank<S: Simd>(&self, s: S, logits: &[f32], picks: &mut [Pick]) {
        for (index, logits) in logits.chunks(WIDTH).enumerate() {
            let mut line = [0.0; WIDTH];
            line[..logits.len()].copy_from_slice(logits);
            match self.router.scoring {
                Scoring::Softmax { .. } => {}
                Scoring::Sigmoid => gated(s, s.splat(1.0), s.load(&line)).store(&mut line),
                Scoring::RootSoftplus => {
                    softplus(s, s.load(&line)).store(&mut line);
                    line.iter_mut().for_each(|score| *score = score.sqrt());
                }
            }
            for (expert, &score) in (index * WIDTH..).zip(&line[..logits.len()]) {
                insert(picks, Pick { expert, weight: self.bias.map_or(score, |bias| score + bias[expert]) });
            }
        }
    }
}

/// Gives an expert its place among the best of those before it.
#[inline(always)]
fn insert(picks: &mut [Pick], pick: Pick) {
    let mut place = pick.expert.min(picks.len());
    while place > 0 && pick.weight > picks[place - 1].weight {
        if place < picks.len() {
            picks[place] = picks[place - 1];
        }
        place -= 1;
    }
    if place < picks.len() {
        picks[place] = pick;
    }
}
