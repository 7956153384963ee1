//! Passes over a whole row of logits. A row may have a quarter of a million, so each works in blocks that vectorize.

use crate::Token;

const BLOCK: usize = 32;

/// A token and its logit, weight or log-probability.
pub(super) type Scored = (Token, f32);

/// The `count` largest logits that are at least `floor` and not `-∞`, the best first and the lower id on a tie.
pub(super) fn best(logits: &[f32], count: usize, floor: f32) -> Vec<Scored> {
    let order = |a: &Scored, b: &Scored| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0));
    let count = count.min(logits.len());
    let mut kept = Vec::new();
    if count == 0 {
        return kept;
    }
    let mut floor = floor.max(f32::MIN);
    for (block, first) in logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        if block.iter().fold(false, |any, &logit| any | (logit >= floor)) {
            kept.extend((first..).zip(block.iter().copied()).filter(|&(_, logit)| logit >= floor));
            if kept.len() >= 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, order).1.1.next_up();
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

/// `e^x` for `x ≤ 0`, to a part in a million; 0 below -87. It needs neither a call nor FMA.
#[inline(always)]
fn exp(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = x - whole * 0.693_359_4 + whole * 2.121_944_4e-4;
    let terms = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let power = terms.into_iter().fold(1.0 / 720.0, |sum: f32, term| sum * rest + term);
    if x < -87.0 { 0.0 } else { power * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// The weight of a logit, where the largest weighs 1.
#[inline(always)]
pub(super) fn weight(logit: f32, largest: f32, temperature: f32) -> f32 {
    exp((logit - largest) / temperature)
}

/// The sum of the weights of each block.
fn block_sums(logits: &[f32], largest: f32, temperature: f32) -> impl Iterator<Item = f64> {
    logits.chunks(BLOCK).map(move |block| {
        let mut weights = [0.0; BLOCK];
        weights.iter_mut().zip(block).for_each(|(out, &logit)| *out = weight(logit, largest, temperature));
        let lanes = weights.as_chunks::<4>().0.iter().fold([0.0; 4], |a, b| std::array::from_fn(|i| a[i] + b[i]));
        f64::from(lanes.iter().sum::<f32>())
    })
}

/// The sum of all weights at temperature 1.
pub(super) fn total_weight(logits: &[f32], largest: f32) -> f64 {
    block_sums(logits, largest, 1.0).sum()
}

/// Draws from the softmax of a whole row. `share` is uniform in `0..1`.
pub(super) fn draw_from_all(logits: &[f32], largest: f32, temperature: f32, share: f64) -> Token {
    let (block, share) = draw(&block_sums(logits, largest, temperature).collect::<Vec<_>>(), share);
    let weights = logits[block * BLOCK..].iter().take(BLOCK).map(|&logit| weight(logit, largest, temperature).into());
    (block * BLOCK + draw(&weights.collect::<Vec<_>>(), share).0) as Token
}

/// The weight in which `share` of the sum falls, and the share of that weight before the point. One must be positive.
pub(super) fn draw(weights: &[f64], share: f64) -> (usize, f64) {
    let mut left = share * weights.iter().sum::<f64>();
    for (index, &weight) in weights.iter().enumerate() {
        if left < weight {
            return (index, left / weight);
        }
        left -= weight;
    }
    (weights.iter().rposition(|&weight| weight > 0.0).unwrap_or(0), 1.0)
}

/// The `count` likeliest tokens with their log-probabilities, and what to take from a logit to get its own.
pub(crate) fn log_probabilities(logits: &[f32], count: usize) -> (Vec<Scored>, f64) {
    let top = best(logits, count.max(1), f32::MIN);
    let largest = top.first().map_or(0.0, |best| best.1);
    let offset = f64::from(largest) + total_weight(logits, largest).ln();
    (top.into_iter().take(count).map(|(token, logit)| (token, (f64::from(logit) - offset) as f32)).collect(), offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_are_those_of_a_full_sort() {
        let mut rng = strata_gguf::Rng::new(1);
        let mut logits: Vec<f32> = (0..1000).map(|_| rng.below(200) as f32 - 100.0).collect();
        logits[7] = f32::NEG_INFINITY;
        let mut sorted: Vec<Scored> = (0..).zip(logits.iter().copied()).collect();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        for count in [0, 1, 2, 40, 999, usize::MAX] {
            assert_eq!(best(&logits, count, f32::MIN), sorted[..count.min(999)], "{count}");
        }
        assert!(best(&logits, 500, 90.0).iter().eq(sorted.iter().filter(|(_, logit)| *logit >= 90.0)));
    }

    #[test]
    fn exp_is_accurate() {
        for x in (0..8700).map(|step| step as f32 / -100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 1e-6, "{x}");
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }
}
