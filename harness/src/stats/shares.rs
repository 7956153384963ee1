//! Shares of independent questions, with 95% intervals.

use super::{Estimate, Interval, tidy};

/// The normal quantile of that confidence.
const Z: f64 = 1.959_964;

fn estimate(value: f64, [low, high]: [f64; 2]) -> Estimate {
    Estimate { value: tidy(value), interval: Some(Interval { low: tidy(low), high: tidy(high), confidence: 0.95 }) }
}

/// `right` of `all`, with Wilson's interval.
pub fn share(right: usize, all: usize) -> Estimate {
    let (share, pull) = (right as f64 / all as f64, Z * Z / all as f64);
    let reach = (pull * share * (1.0 - share) + pull * pull / 4.0).sqrt();
    estimate(share, [-reach, reach].map(|reach| ((share + pull / 2.0 + reach) / (1.0 + pull)).clamp(0.0, 1.0)))
}

/// The rise of a share between two tries of the same `all` questions. Only those that flipped count, so it is far
/// sharper than the two shares' own intervals. The interval is Bonett and Price's adjusted Wald one.
pub fn paired_rise(gained: usize, lost: usize, all: usize) -> Estimate {
    let [up, down] = [gained, lost].map(|count| (count + 1) as f64 / (all + 2) as f64);
    let reach = Z * ((up + down - (up - down).powi(2)) / (all + 2) as f64).sqrt();
    let ends = [-reach, reach].map(|reach| (up - down + reach).clamp(-1.0, 1.0));
    estimate((gained as f64 - lost as f64) / all as f64, ends)
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::Rng;

    #[test]
    fn intervals_hold_the_truth() {
        let holds = |estimate: Estimate, truth| estimate.interval.is_some_and(|it| (it.low..=it.high).contains(&truth));
        let (mut rng, mut held) = (Rng::new(1), [0; 2]);
        for _ in 0..1000 {
            let draws: Vec<_> = (0..100).map(|_| rng.below(100)).collect();
            let count = |range: std::ops::Range<usize>| draws.iter().filter(|draw| range.contains(draw)).count();
            held[0] += usize::from(holds(share(count(0..90), 100), 0.9));
            held[1] += usize::from(holds(paired_rise(count(0..3), count(3..12), 100), -0.06));
        }
        assert!(held.iter().all(|held| (920..990).contains(held)), "{held:?}");
    }
}
