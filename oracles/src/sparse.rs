//! Pooling and selection.

use crate::Rows;
use crate::attention::{Decoded, prepare};
use crate::math::{best, dot, row, softmax, values};
use crate::pages::Side;
use crate::rounding::halve;
use crate::sequence::{Sequence, View};
use rayon::prelude::*;
use strata_ops::{LayerNorm, Pool, Select};

impl Sequence {
    /// Stores the cells of the groups that end in the segment, and gives no rows.
    pub fn pool(&mut self, op: &Pool, view: &View) -> Rows {
        let n = view.program[op.cache].group();
        for position in view.positions() {
            let scores = op.scores.as_ref().map_or(&[][..], |scores| view.row(scores.scores, position));
            self.rings.insert((op.ring, position), [view.row(op.values, position), scores].concat());
            if (position + 1) % n == 0 {
                let first = position + 1 - n;
                let cell =
                    prepare(&self.pooled(op, view, first), &op.norm, &op.rope, &view.rotary(&op.rope, position, first));
                view.codec.write(self.page_mut(view.codec, position), op.cache, Side::Key, first / n, &cell);
            }
        }
        Vec::new()
    }

    /// Pools the group that starts at `first`.
    fn pooled(&self, op: &Pool, view: &View, first: usize) -> Vec<f64> {
        let (spec, wide) = (view.program[op.cache], view.program[op.values].width);
        let (n, width) = (spec.group(), spec.width);
        let overlap = wide == 2 * width;
        let (mut xs, mut scores) = (Vec::new(), Vec::new());
        for j in if overlap { first.saturating_sub(n) } else { first }..first + n {
            let half = if overlap && j >= first { width..wide } else { 0..width };
            let (raw, raw_scores) = self.rings[&(op.ring, j)].split_at(wide);
            let x = op.value_norm.as_ref().map_or_else(|| raw.to_vec(), |norm| layer_norm(raw, norm));
            xs.push(x[half.clone()].to_vec());
            scores.push(match &op.scores {
                Some(scores) => {
                    let bias = row(&scores.bias, j % n);
                    half.map(|channel| raw_scores[channel] + bias[channel]).collect()
                }
                None => vec![0.0; width],
            });
        }
        let column = |rows: &Rows, channel: usize| -> Vec<f64> { rows.iter().map(|row| row[channel]).collect() };
        (0..width).map(|channel| dot(&softmax(&column(&scores, channel)), &column(&xs, channel))).collect()
    }

    /// For each row, the scores of the cells whose groups end at or before it.
    pub fn score(&self, op: &Select, view: &View) -> Rows {
        let (spec, cells) = (view.program[op.cache], Decoded::new(view, self.readable(), op.cache));
        let score = |position: usize| {
            let heads = view.row(op.q, position).chunks(spec.width);
            let mut queries: Rows = heads
                .map(|head| prepare(head, &op.q_norm, &op.rope, &view.rotary(&op.rope, position, position)))
                .collect();
            if view.rounding.doubt {
                queries.iter_mut().for_each(|query| halve(query));
            }
            let weight = |head: usize| op.weights.map_or(1.0, |weights| view.row(weights, position)[head]);
            let score = |key: &[f64]| -> f64 {
                queries.iter().enumerate().map(|(head, query)| weight(head) * dot(query, key).max(0.0)).sum()
            };
            let distinct: Vec<f64> = cells.distinct.iter().map(|cell| score(&cell.key)).collect();
            cells.places[..(position + 1) / spec.group()].iter().map(|&place| distinct[place]).collect()
        };
        view.positions().into_par_iter().map(score).collect()
    }
}

/// A row of a selection that is `width` wide. What it need not hold is NaN.
pub fn select(scores: &[f64], width: usize) -> Vec<f64> {
    let mut kept = best(scores, width);
    kept.sort();
    kept.into_iter().map(|cell| cell as f64).chain(std::iter::repeat(f64::NAN)).take(width).collect()
}

pub fn layer_norm(x: &[f64], norm: &LayerNorm) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
    let (weight, bias, root) = (values(&norm.weight), values(&norm.bias), (variance + f64::from(norm.eps)).sqrt());
    (0..x.len()).map(|i| weight[i] * (x[i] - mean) / root + bias[i]).collect()
}
