//! When logits count as right: they are no further from the truth than a multiple of what rounding costs another engine.

use crate::math::{best, quantile};
use serde::{Deserialize, Serialize};

/// How many times the yardstick's distance ours may be.
pub const MULTIPLE: f64 = 2.0;

/// The quantile that stands for the tail. A router's near tie makes rare large errors, so the largest says little.
pub const TAIL: f64 = 0.9;

/// The least that the tail may be, as a multiple of the least that the median may be.
const TAIL_FLOOR: f64 = 4.0;

/// The least lead at which two right engines must choose the same token.
const LEAST_MARGIN: f64 = 0.05;

/// What an engine predicts at one position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// Its likeliest token.
    pub best: u32,
    /// The log-probabilities of the tokens that were asked for.
    pub logprobs: Vec<f64>,
}

impl Answer {
    /// From a row of logits.
    pub fn new(logits: &[f64], tokens: &[u32]) -> Self {
        let best = (0..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
        let total = logits[best] + logits.iter().map(|logit| (logit - logits[best]).exp()).sum::<f64>().ln();
        Self { best: best as u32, logprobs: tokens.iter().map(|&token| logits[token as usize] - total).collect() }
    }
}

/// The likeliest tokens of a row of logits, the best first.
pub(crate) fn likeliest(logits: &[f64], count: usize) -> Vec<u32> {
    let least = quantile(logits.iter().copied(), 1.0 - count.min(logits.len()) as f64 / logits.len() as f64);
    let tokens: Vec<usize> = (0..logits.len()).filter(|&token| logits[token] >= least).collect();
    let ranked = best(&tokens.iter().map(|&token| logits[token]).collect::<Vec<_>>(), count);
    ranked.into_iter().map(|place| tokens[place] as u32).collect()
}

/// The truth about two or more likely tokens at one position, beside an engine that rounds and is known to be right.
#[derive(Clone, Debug)]
pub struct Position {
    /// The tokens, among which is the truth's best.
    pub tokens: Vec<u32>,
    /// Their true log-probabilities.
    pub truth: Vec<f64>,
    /// Those of the engine that serves as the yardstick.
    pub yardstick: Vec<f64>,
}

impl Position {
    /// The truth's best token, and by how much it leads the next.
    pub fn leader(&self) -> (u32, f64) {
        let [first, second] = self.best_two();
        (self.tokens[first], self.truth[first] - self.truth[second])
    }

    fn best_two(&self) -> [usize; 2] {
        best(&self.truth, 2).try_into().expect("a position has two tokens")
    }

    /// By how much the yardstick misjudges the lead.
    fn error_of_lead(&self) -> f64 {
        let [first, second] = self.best_two();
        (self.yardstick[first] - self.yardstick[second] - self.leader().1).abs()
    }
}

/// The lead beyond which a token must match: a multiple of the most by which the yardstick misjudges one.
pub fn margin<'a>(positions: impl IntoIterator<Item = &'a Position>) -> f64 {
    tidy(LEAST_MARGIN + MULTIPLE * quantile(positions.into_iter().map(Position::error_of_lead), 1.0))
}

/// Rounds to four digits, so that a report is the same wherever it is read again. JSON has no NaN and no infinity.
pub(crate) fn tidy(value: f64) -> f64 {
    if value.is_finite() { format!("{value:.3e}").parse().expect("it is a number") } else { f64::MAX }
}

/// The median and the [`TAIL`] of the absolute differences between log-probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Distance {
    pub median: f64,
    pub tail: f64,
}

impl Distance {
    /// Between the two sides of some pairs of rows.
    pub fn between<'a>(pairs: impl Iterator<Item = (&'a [f64], &'a [f64])>) -> Self {
        let differences: Vec<f64> = pairs.flat_map(|(a, b)| a.iter().zip(b).map(|(a, b)| (a - b).abs())).collect();
        let [median, tail] = [0.5, TAIL].map(|share| tidy(quantile(differences.iter().copied(), share)));
        Self { median, tail }
    }

    /// The most that a distance may be where the yardstick's is this. The median may always be `floor`.
    pub fn allowance(self, floor: f64) -> Self {
        Self { median: tidy(MULTIPLE * self.median + floor), tail: tidy(MULTIPLE * self.tail + TAIL_FLOOR * floor) }
    }

    /// A limit on the median, with the room for the tail that goes with it.
    pub fn bounded(median: f64) -> Self {
        Self { median: 0.0, tail: 0.0 }.allowance(median)
    }

    /// Whether neither figure exceeds its limit.
    pub fn is_within(self, limit: Self) -> bool {
        self.median <= limit.median && self.tail <= limit.tail
    }
}

/// How an engine's answers compare with the truth.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    /// How many were compared.
    pub positions: usize,
    /// The engine's distance from the truth.
    pub ours: Distance,
    /// The yardstick's.
    pub yardstick: Distance,
    /// The most that the engine's may be.
    pub allowed: Distance,
    /// The lead beyond which a token must match.
    pub margin: f64,
    /// The positions with such a lead.
    pub sure: usize,
    /// Those among them at which the engine chose another token.
    pub wrong: usize,
}

impl Agreement {
    /// Compares an answer with each position.
    pub fn new(pairs: &[(Position, Answer)], floor: f64, margin: f64) -> Self {
        let yardstick = Distance::between(pairs.iter().map(|(at, _)| (&at.yardstick[..], &at.truth[..])));
        let sure = || pairs.iter().filter(|(at, _)| at.leader().1 > margin);
        Self {
            positions: pairs.len(),
            ours: Distance::between(pairs.iter().map(|(at, ours)| (&ours.logprobs[..], &at.truth[..]))),
            allowed: yardstick.allowance(floor),
            yardstick,
            margin,
            sure: sure().count(),
            wrong: sure().filter(|(at, ours)| ours.best != at.leader().0).count(),
        }
    }

    /// The share of its allowance that the distance uses.
    pub fn share(&self) -> f64 {
        (self.ours.median / self.allowed.median).max(self.ours.tail / self.allowed.tail)
    }

    /// The verdict. A comparison of nothing fails.
    pub fn passes(&self) -> bool {
        self.positions > 0 && self.wrong == 0 && self.ours.is_within(self.allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty positions with a lead of 1, of which the yardstick misjudges each token by 0.01.
    fn passes(ours: impl Fn(usize) -> (u32, f64)) -> bool {
        let position = Position { tokens: vec![7, 8], truth: vec![-1.0, -2.0], yardstick: vec![-1.01, -1.99] };
        let answer = |(best, error): (u32, f64)| Answer { best, logprobs: vec![error - 1.0, error - 2.0] };
        let pairs: Vec<_> = (0..20).map(|at| (position.clone(), answer(ours(at)))).collect();
        Agreement::new(&pairs, 0.001, margin([&position])).passes()
    }

    #[test]
    fn each_condition_can_fail_alone() {
        assert!(passes(|at| (7, if at == 0 { 0.5 } else { 0.02 })), "twice the yardstick, and one outlier");
        assert!(!passes(|_| (7, 0.022)), "the median");
        assert!(!passes(|at| (7, if at < 4 { 0.03 } else { 0.0 })), "the tail");
        assert!(!passes(|at| (if at == 3 { 8 } else { 7 }, 0.0)), "a token");
        assert!(!passes(|_| (7, f64::NAN)));
        assert!(!Agreement::new(&[], 1.0, 1.0).passes());
    }

    #[test]
    fn the_likeliest_tokens_come_in_order() {
        assert_eq!(likeliest(&[0.0, 3.0, -1.0, 5.0, 3.0, 1.0], 3), [3, 1, 4]);
        assert_eq!(likeliest(&[0.0, 3.0], 5), [1, 0]);
    }
}
