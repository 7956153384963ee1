//! The choices of one request.

use super::penalties::Penalties;
use crate::{Sampling, Token};
use std::hash::{BuildHasher, RandomState};
use strata_gguf::Rng;
use strata_ops::Result;
use strata_ops::sift::{Draw, Scored, Sieve, Sifted, allows, draw, weight};

/// One pass over the row in hand.
type Sift<'a> = &'a mut dyn FnMut(&Sieve) -> Result<Sifted>;

/// A choice depends on the seed, the position, the tokens before and the logits, and on nothing else. So a row that
/// was verified as a draft gives the token that it would have given alone, and drafts leave the distribution as it is.
pub(crate) struct Sampler {
    sampling: Sampling,
    penalties: Penalties,
    rng: Rng,
}

fn share(rng: &mut Rng) -> f64 {
    (rng.next_u64() >> 11) as f64 / (1u64 << 53) as f64
}

impl Sampler {
    /// `prompt` counts the tokens before the reply.
    pub(crate) fn new(sampling: Sampling, prompt: usize) -> Self {
        let rng = Rng::new(sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(())));
        Self { rng, penalties: Penalties::new(&sampling, prompt), sampling }
    }

    /// The token that follows `history`, which only grows, or `None` if the mask and the biases allow none. `best` has
    /// the row's largest logit.
    pub(crate) fn choose(
        &mut self,
        sift: Sift,
        best: Token,
        history: &[Token],
        mask: Option<&[u32]>,
    ) -> Result<Option<Token>> {
        self.penalties.follow(&self.sampling, history);
        let top_k = if self.sampling.temperature == 0.0 { Some(1) } else { self.sampling.top_k };
        if top_k == Some(1) && self.penalties.spare(best) && mask.is_none_or(|mask| allows(mask, best)) {
            return Ok(Some(best));
        }
        let (changes, mut rng) = (self.penalties.changes(&self.sampling), self.rng.fork(history.len() as u64));
        let sieve = Sieve { changes: &changes, mask, count: top_k.unwrap_or(1), ..Sieve::default() };
        match top_k {
            Some(_) => Ok(self.among(sift(&sieve)?.best, share(&mut rng))),
            None => self.among_all(sift, sieve, rng),
        }
    }

    /// Draws from what top-p and min-p leave of some tokens, which come in order.
    fn among(&self, mut kept: Vec<Scored>, share: f64) -> Option<Token> {
        let (Sampling { temperature, top_p, min_p, .. }, &(best, largest)) = (&self.sampling, kept.first()?);
        let weights = |kept: &[Scored], temperature| -> Vec<f64> {
            kept.iter().map(|&(_, logit)| weight(logit, largest, temperature).into()).collect()
        };
        let plain = weights(&kept, 1.0);
        let mut wanted = if *top_p == 1.0 { f64::INFINITY } else { f64::from(*top_p) * plain.iter().sum::<f64>() };
        let last = plain.iter().position(|weight| {
            wanted -= weight;
            wanted <= 0.0
        });
        kept.truncate(last.map_or(kept.len(), |last| last + 1));
        kept.retain(|&(_, logit)| logit >= largest + min_p.ln());
        Some(if kept.len() < 2 { best } else { kept[draw(&weights(&kept, *temperature), share)].0 })
    }

    /// Without top-k, nothing is sorted. A token is drawn from all, and kept if the better ones fall short of top-p.
    /// The pass that weighs those also draws one of them, which is the next to be tried.
    fn among_all(&self, sift: Sift, sieve: Sieve, mut rng: Rng) -> Result<Option<Token>> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let mut pass = |above| {
            let draw = Some(Draw { temperature, shares: [share(&mut rng), share(&mut rng)] });
            sift(&Sieve { above, draw, ..sieve })
        };
        let all = pass(None)?;
        let Some(&best) = all.best.first() else { return Ok(None) };
        let (floor, mut drawn) = (best.1 + min_p.ln(), all.drawn);
        while let Some(tried) = drawn.filter(|&tried| tried != best) {
            let is_likely = tried.1 >= floor;
            if is_likely && top_p == 1.0 {
                return Ok(Some(tried.0));
            }
            let better = pass(Some(if is_likely { tried } else { (Token::MAX, floor) }))?;
            if is_likely && (better.log_mass - all.log_mass).exp() < f64::from(top_p) {
                return Ok(Some(tried.0));
            }
            drawn = better.drawn;
        }
        Ok(Some(best.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn choose(sampler: &mut Sampler, logits: &[f32], history: &[Token], mask: Option<&[u32]>) -> Option<Token> {
        let best = Sieve { count: 1, ..Sieve::default() }.row(logits).best[0].0;
        sampler.choose(&mut |sieve| Ok(sieve.row(logits)), best, history, mask).unwrap()
    }

    /// How often each of five tokens, in two tiles of a row, is drawn over many positions.
    fn frequencies(sampling: Sampling) -> [f32; 5] {
        const DRAWS: usize = 5000;
        const APART: usize = 1025;
        let mut sampler = Sampler::new(Sampling { seed: Some(1), ..sampling }, 0);
        let (history, mut counts, mut logits) = (vec![0; DRAWS], [0.0; 5], [-60.0; 4 * APART + 1]);
        logits.iter_mut().step_by(APART).zip(PROBABILITIES).for_each(|(logit, p)| *logit = p.ln() + 3.0);
        for position in 0..DRAWS {
            counts[choose(&mut sampler, &logits, &history[..position], None).unwrap() as usize / APART] += 1.0;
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
            (Sampling { top_p: 0.8, temperature: 2.0, ..warm.clone() }, [0.0, 0.632, 0.0, 0.548, 0.387]),
            (Sampling { top_p: 0.9, min_p: 0.5, ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.0]),
            (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { logit_bias: vec![(1025, f32::NEG_INFINITY)], ..warm }, [0.1, 0.0, 0.05, 0.3, 0.15]),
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
        let mut sampler =
            Sampler::new(Sampling { temperature: 1.0, top_p: 0.5, seed: Some(1), ..Sampling::default() }, 0);
        let drawn = (0..400).filter_map(|position| choose(&mut sampler, &[0.0; 3000], &[0; 400][..position], None));
        assert!((1480..1500).contains(&drawn.max().unwrap()));
    }

    #[test]
    fn penalties_and_masks_move_a_greedy_choice() {
        let choose = |sampling: Sampling, history: &[Token], mask: Option<&[u32]>| {
            choose(&mut Sampler::new(sampling, 1), &[2.0, 1.5, 1.0], history, mask)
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
