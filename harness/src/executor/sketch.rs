//! What one arm leaves of its distributions for another to be compared with: 10 KB a position, whatever the vocabulary.
//!
//! The divergence splits exactly into that over the likeliest tokens, that of the rest taken as one token, and that
//! within the rest. Only the last part is estimated, from tokens that are drawn in proportion to their probability.

use crate::error::Stop;
use anyhow::{Result, ensure};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use strata_text::Token;

const LIKELIEST: usize = 1024;
const DRAWS: usize = 256;

/// The start of a file of sketches.
const MAGIC: [u8; 8] = *b"sketch/1";

/// One position's tokens with their log-probabilities: the likeliest, the best first, and then the draws.
struct Sketch(Vec<(Token, f32)>);

impl Sketch {
    fn length(vocabulary: usize) -> usize {
        if vocabulary > LIKELIEST { LIKELIEST + DRAWS } else { vocabulary }
    }

    fn new(logprobs: &[f64]) -> Self {
        let mut ranked: Vec<(Token, f64)> = (0..).zip(logprobs.iter().copied()).collect();
        let order = |a: &(Token, f64), b: &(Token, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let kept = LIKELIEST.min(ranked.len());
        ranked.select_nth_unstable_by(kept - 1, order);
        let (likeliest, rest) = ranked.split_at_mut(kept);
        likeliest.sort_unstable_by(order);
        // The draws are evenly spaced along the running sum of the rest's probabilities.
        let add = |sum: &mut f64, entry: &(Token, f64)| {
            *sum += entry.1.exp();
            Some(*sum)
        };
        let sums: Vec<f64> = rest.iter().scan(0.0, add).collect();
        let draw = |draw: usize| {
            let mark = sums.last()? * (draw as f64 + 0.5) / DRAWS as f64;
            rest.get(sums.partition_point(|&sum| sum < mark))
        };
        let entries = likeliest.iter().chain((0..DRAWS).filter_map(draw));
        Self(entries.map(|&(token, logprob)| (token, logprob as f32)).collect())
    }

    /// KL(this || other) in nats, given all of the other's log-probabilities.
    fn divergence(&self, other: &[f64]) -> f64 {
        // Both sides are rounded alike, so that equal distributions give exactly zero.
        let pair = |&(token, logprob): &(Token, f32)| (f64::from(logprob), f64::from(other[token as usize] as f32));
        let (likeliest, draws) = self.0.split_at(LIKELIEST.min(self.0.len()));
        let (mut sum, mut rests) = (0.0, [1.0; 2]);
        for (p, q) in likeliest.iter().map(pair) {
            sum += term(p.exp(), q.exp(), p - q);
            rests = [rests[0] - p.exp(), rests[1] - q.exp()];
        }
        if draws.is_empty() {
            return sum;
        }
        // A rest that is smaller than this is lost in the rounding of the others.
        let [p, q] = rests.map(|rest: f64| rest.max(1e-7));
        let gains = || draws.iter().map(pair).map(|(p, q)| q - p);
        let (mean, most) = (gains().sum::<f64>() / DRAWS as f64, gains().fold(f64::MIN, f64::max));
        let within = most + (gains().map(|gain| (gain - most).exp()).sum::<f64>() / DRAWS as f64).ln() - mean;
        sum + term(p, q, (p / q).ln()) + p * within.max(0.0)
    }
}

/// One token's part of a divergence. The `q - p` cancel in the sum, and keep rounding from making a part negative.
fn term(p: f64, q: f64, log_ratio: f64) -> f64 {
    (p * log_ratio + q - p).max(0.0)
}

/// The files of one text: that for this arm's sketches, and that with another arm's.
pub struct Sketches {
    save: Option<File>,
    against: Option<File>,
}

impl Sketches {
    pub fn open(save: Option<&Path>, against: Option<&Path>) -> Result<Self, Stop> {
        let mut start = MAGIC;
        let create = |path| File::create(path).and_then(|mut file| file.write_all(&MAGIC).map(|()| file));
        let open = |path| File::open(path).and_then(|mut file| file.read_exact(&mut start).map(|()| file));
        let save = save.map(create).transpose().map_err(Stop::failed)?;
        let against = against.map(open).transpose().map_err(Stop::failed)?;
        if start != MAGIC {
            return Err(Stop::Refused("the other build saves its distributions in another form".to_owned()));
        }
        Ok(Self { save, against })
    }

    /// Takes the next position. Returns its divergence from the other arm, and that arm's best token.
    pub fn next(&mut self, logprobs: &[f64]) -> Result<Option<(f64, Token)>> {
        if let Some(file) = &mut self.save {
            let words = Sketch::new(logprobs).0.into_iter().flat_map(|(token, logprob)| [token, logprob.to_bits()]);
            file.write_all(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
        }
        let Some(file) = &mut self.against else { return Ok(None) };
        let mut entries = vec![[[0; 4]; 2]; Sketch::length(logprobs.len())];
        file.read_exact(entries.as_flattened_mut().as_flattened_mut())?;
        let entry = |[token, logprob]: [[u8; 4]; 2]| (Token::from_le_bytes(token), f32::from_le_bytes(logprob));
        let theirs = Sketch(entries.into_iter().map(entry).collect());
        ensure!(theirs.0.iter().all(|entry| (entry.0 as usize) < logprobs.len()), "the vocabularies differ");
        Ok(Some((theirs.divergence(logprobs), theirs.0[0].0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::Rng;

    fn normalized(logits: Vec<f64>) -> Vec<f64> {
        let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        logits.into_iter().map(|logit| logit - total).collect()
    }

    #[test]
    fn divergence_is_weighted_by_the_first_distribution() {
        let (even, skewed) = (normalized(vec![5.0, 5.0]), normalized(vec![0.0, 3f64.ln()]));
        assert!((Sketch::new(&even).divergence(&skewed) - 0.5 * (4f64 / 3.0).ln()).abs() < 1e-7);
        assert_eq!(Sketch::new(&skewed).divergence(&skewed), 0.0);
    }

    #[test]
    fn a_sketch_gives_the_divergence_over_the_whole_vocabulary() {
        let mut rng = Rng::new(1);
        // From a distribution whose likeliest tokens hold a tenth, to one where they hold nearly all.
        for (width, noise) in [(0.5, 0.1), (2.0, 0.5), (5.0, 0.2)] {
            let (mut sketched, mut exact) = (0.0, 0.0);
            for _ in 0..20 {
                let p = normalized((0..30_000).map(|_| width * f64::from(rng.normal())).collect());
                let q = normalized(p.iter().map(|logit| logit + noise * f64::from(rng.normal())).collect());
                let sketch = Sketch::new(&p);
                assert_eq!((sketch.0.len(), sketch.divergence(&p)), (Sketch::length(p.len()), 0.0));
                sketched += sketch.divergence(&q);
                exact += p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            }
            assert!((sketched / exact - 1.0).abs() < 0.04, "{sketched} for {exact}, at a width of {width}");
        }
    }
}
