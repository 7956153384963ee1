//! The choices of one request.

use super::row::{self, Scored};
use crate::{Sampling, Token};
use std::hash::{BuildHasher, RandomState};
use strata_gguf::Rng;

/// A choice depends on the seed, the position, the tokens before and the logits, and on nothing else. So a row that
/// was verified as a draft gives the token that it would have given alone, and drafts leave the distribution as it is.
pub(crate) struct Sampler {
    sampling: Sampling,
    /// The tokens before the reply.
    prompt: usize,
    rng: Rng,
}

impl Sampler {
    pub(crate) fn new(sampling: Sampling, prompt: usize) -> Self {
        Self { rng: Rng::new(sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(()))), sampling, prompt }
    }

    /// Whether the row's `best` token is certain to be chosen, so that its logits need not be fetched.
    pub(crate) fn takes(&self, best: Token, history: &[Token], mask: Option<&[u32]>) -> bool {
        let s = &self.sampling;
        let only_lowers = s.repeat_penalty >= 1.0 && s.presence_penalty >= 0.0 && s.frequency_penalty >= 0.0;
        self.is_greedy()
            && mask.is_none_or(|mask| allows(mask, best as usize))
            && s.logit_bias.iter().all(|&(token, bias)| token != best && bias <= 0.0)
            && only_lowers
            && !self.penalized(history).iter().any(|tokens| tokens.contains(&best))
    }

    /// The token that follows `history`, or `None` if the mask and the biases allow none.
    pub(crate) fn choose(&self, logits: &mut [f32], history: &[Token], mask: Option<&[u32]>) -> Option<Token> {
        self.adjust(logits, history, mask);
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let top = row::best(logits, top_k.filter(|_| !self.is_greedy()).unwrap_or(1), f32::MIN);
        let &(best, largest) = top.first()?;
        if self.is_greedy() {
            return Some(best);
        }
        let share = (self.rng.fork(history.len() as u64).next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        if top_k.is_none() && top_p == 1.0 && min_p == 0.0 {
            return Some(row::draw_from_all(logits, largest, temperature, share));
        }
        let kept = self.candidates(logits, top);
        let weights: Vec<f64> =
            kept.iter().map(|&(_, logit)| row::weight(logit, largest, temperature).into()).collect();
        Some(kept[row::draw(&weights, share).0].0)
    }

    fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0 || self.sampling.top_k == Some(1)
    }

    /// The tokens that the repeat penalty looks at, and those that presence and frequency count.
    fn penalized<'a>(&self, history: &'a [Token]) -> [&'a [Token]; 2] {
        let s = &self.sampling;
        let counted = s.reply_window.map_or(s.penalty_window, |window| window.min(history.len() - self.prompt));
        [
            (s.repeat_penalty != 1.0, s.penalty_window),
            (s.presence_penalty != 0.0 || s.frequency_penalty != 0.0, counted),
        ]
        .map(|(on, window)| &history[history.len().saturating_sub(if on { window } else { 0 })..])
    }

    fn adjust(&self, logits: &mut [f32], history: &[Token], mask: Option<&[u32]>) {
        let s = &self.sampling;
        for &(token, bias) in &s.logit_bias {
            logits[token as usize] += bias;
        }
        let [mut repeated, mut counted] = self.penalized(history).map(<[Token]>::to_vec);
        repeated.sort_unstable();
        repeated.dedup();
        for token in repeated {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / s.repeat_penalty } else { *logit * s.repeat_penalty };
        }
        counted.sort_unstable();
        for run in counted.chunk_by(|a, b| a == b) {
            logits[run[0] as usize] -= s.presence_penalty + s.frequency_penalty * run.len() as f32;
        }
        let Some(mask) = mask else { return };
        for (block, word) in logits.chunks_mut(32).zip(mask.iter().chain(std::iter::repeat(&0))) {
            for (bit, logit) in block.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    /// What top-p and min-p leave, the best first. `kept` is what top-k left, or without it the best token alone.
    fn candidates(&self, logits: &[f32], mut kept: Vec<Scored>) -> Vec<Scored> {
        let Sampling { top_k, top_p, min_p, .. } = self.sampling;
        let largest = kept[0].1;
        let floor = largest + min_p.ln();
        let weight = |&(_, logit): &Scored| f64::from(row::weight(logit, largest, 1.0));
        let wanted = match top_k {
            _ if top_p == 1.0 => f64::INFINITY,
            Some(_) => f64::from(top_p) * kept.iter().map(weight).sum::<f64>(),
            None => f64::from(top_p) * row::total_weight(logits, largest),
        };
        // The nucleus is nearly always small, so the row is sorted only as far as it must be.
        let mut count = 1;
        while top_k.is_none() && kept.len() == count && kept.iter().map(weight).sum::<f64>() < wanted {
            count *= 64;
            kept = row::best(logits, count, floor);
        }
        let mut sum = 0.0;
        let last = kept.iter().position(|scored| {
            sum += weight(scored);
            sum >= wanted
        });
        kept.truncate(last.map_or(kept.len(), |last| last + 1));
        kept.retain(|&(_, logit)| logit >= floor);
        kept
    }
}

fn allows(mask: &[u32], token: usize) -> bool {
    mask.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    /// How often each of five tokens, far apart in the row, is drawn over many positions.
    fn frequencies(sampling: Sampling) -> [f32; 5] {
        const DRAWS: usize = 8000;
        let sampler = Sampler::new(Sampling { seed: Some(1), ..sampling }, 0);
        let (history, mut counts) = (vec![0; DRAWS], [0.0; 5]);
        for position in 0..DRAWS {
            let mut logits = [-60.0; 100];
            logits.iter_mut().step_by(20).zip(PROBABILITIES).for_each(|(logit, p)| *logit = p.ln() + 3.0);
            counts[sampler.choose(&mut logits, &history[..position], None).unwrap() as usize / 20] += 1.0;
        }
        counts.map(|count| count / DRAWS as f32)
    }

    #[test]
    fn draws_follow_the_truncated_distribution() {
        let warm = Sampling { temperature: 1.0, ..Sampling::default() };
        let cases = [
            (warm.clone(), PROBABILITIES),
            (Sampling { temperature: 0.5, ..warm.clone() }, PROBABILITIES.map(|p| p * p)),
            (Sampling { top_k: Some(3), ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.15]),
            (Sampling { top_p: 0.8, ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.15]),
            (Sampling { top_k: Some(3), top_p: 0.8, ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.0]),
            (Sampling { min_p: 0.2, temperature: 0.5, ..warm.clone() }, [0.01, 0.16, 0.0, 0.09, 0.0225]),
            (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { logit_bias: vec![(20, f32::NEG_INFINITY)], ..warm }, [0.1, 0.0, 0.05, 0.3, 0.15]),
        ];
        for (sampling, weights) in cases {
            let (found, sum) = (frequencies(sampling.clone()), weights.iter().sum::<f32>());
            for (found, weight) in found.into_iter().zip(weights) {
                let tolerance = if weight == 0.0 { 0.0 } else { 0.02 };
                assert!((found - weight / sum).abs() <= tolerance, "{found} for {weight}/{sum} with {sampling:?}");
            }
        }
    }

    #[test]
    fn a_wide_nucleus_is_found_whole() {
        let sampler = Sampler::new(Sampling { temperature: 1.0, top_p: 0.5, ..Sampling::default() }, 0);
        assert_eq!(sampler.candidates(&[0.0; 3000], vec![(0, 0.0)]).len(), 1500);
    }

    #[test]
    fn penalties_and_masks_move_a_greedy_choice() {
        let choose = |sampling: Sampling, history: &[Token], mask: Option<&[u32]>| {
            let sampler = Sampler::new(sampling, 1);
            let token = sampler.choose(&mut [2.0, 1.5, 1.0], history, mask);
            assert!(!sampler.takes(0, history, mask) || token == Some(0));
            token
        };
        let plain = Sampling::default;
        assert_eq!(choose(plain(), &[0], None), Some(0));
        assert_eq!(choose(Sampling { repeat_penalty: 1.5, ..plain() }, &[0], None), Some(1));
        assert_eq!(choose(Sampling { repeat_penalty: 1.5, penalty_window: 1, ..plain() }, &[0, 2], None), Some(0));
        assert_eq!(choose(Sampling { presence_penalty: 0.4, ..plain() }, &[0, 0], None), Some(0));
        assert_eq!(choose(Sampling { frequency_penalty: 0.4, ..plain() }, &[0, 0], None), Some(1));
        assert_eq!(choose(Sampling { presence_penalty: -2.0, ..plain() }, &[2], None), Some(2));
        let of_reply = || Sampling { presence_penalty: 0.8, penalty_window: 1, reply_window: Some(9), ..plain() };
        assert_eq!(choose(of_reply(), &[0], None), Some(0));
        assert_eq!(choose(of_reply(), &[1, 0, 2], None), Some(1));
        assert_eq!(choose(Sampling { repeat_penalty: 1.5, ..of_reply() }, &[0], None), Some(1));
        assert_eq!(choose(Sampling { logit_bias: vec![(2, 5.0)], ..plain() }, &[], None), Some(2));
        assert_eq!(choose(plain(), &[], Some(&[0b110])), Some(1));
        assert_eq!(choose(plain(), &[], Some(&[])), None);
    }
}
