//! Routed and shared experts.

use crate::Rows;
use crate::math::{activate, add_scaled, best, sigmoid, softmax, softplus, values};
use crate::product::product;
use crate::rounding::Rounding;
use rayon::prelude::*;
use strata_ops::{Experts, Matrix, Router, Scoring};

/// The experts that a row takes.
pub type Kept = Vec<usize>;

/// What ranks a router's experts, given one row's logits. It rises with each logit.
pub fn ranks(router: &Router, logits: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut ranks: Vec<f64> = logits.map(|logit| score(router.scoring, logit)).collect();
    router.bias.iter().for_each(|bias| add_scaled(&mut ranks, 1.0, &values(bias)));
    ranks
}

/// `p`, or under a softmax its logarithm.
fn score(scoring: Scoring, logit: f64) -> f64 {
    match scoring {
        Scoring::Softmax { sharpness } => f64::from(sharpness) * logit,
        Scoring::Sigmoid => sigmoid(logit),
        Scoring::RootSoftplus => softplus(logit).sqrt(),
    }
}

/// A row's experts: those that are `chosen` for it, or else the best by its logits.
pub fn keep(router: &Router, logits: &[f64], chosen: Option<&[f64]>) -> Kept {
    match chosen {
        Some(chosen) => chosen.iter().map(|&expert| expert as usize).collect(),
        None => best(&ranks(router, logits.iter().copied()), router.used),
    }
}

/// Each of a row's experts, with its weight.
pub fn weigh(router: &Router, logits: &[f64], kept: &Kept) -> Vec<(usize, f64)> {
    let scores: Vec<f64> = kept.iter().map(|&expert| score(router.scoring, logits[expert])).collect();
    let p = if let Scoring::Softmax { .. } = router.scoring { softmax(&scores) } else { scores };
    let (total, gains) = (p.iter().sum::<f64>(), router.gains.as_ref().map(values));
    let gain = |expert: usize| f64::from(router.scale) * gains.as_ref().map_or(1.0, |gains| gains[expert]);
    kept.iter().zip(p).map(|(&expert, p)| (expert, p / total * gain(expert))).collect()
}

/// What the operation adds to its stream, before the scale, given each row's experts and their weights.
pub fn mix(op: &Experts, rounding: Rounding, inputs: &Rows, routes: &[Vec<(usize, f64)>]) -> Rows {
    let feed_forward = |[gate, up, down]: [&Matrix; 3], inputs: &Rows| -> Rows {
        let [gate, up] = [gate, up].map(|matrix| product(matrix, inputs, rounding.of_known_inputs()));
        let hidden = gate.iter().zip(up).map(|(gate, up)| activate(op.activation, gate, &up));
        product(down, &hidden.collect(), rounding)
    };
    let mut takers = vec![Vec::new(); op.count()];
    for (row, route) in routes.iter().enumerate() {
        route.iter().for_each(|&(expert, weight)| takers[expert].push((row, weight)));
    }
    let results = takers.par_iter().enumerate().filter(|(_, takers)| !takers.is_empty()).map(|(expert, takers)| {
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(expert));
        (takers, feed_forward(matrices.each_ref(), &takers.iter().map(|&(row, _)| inputs[row].clone()).collect()))
    });
    let mut sums = vec![vec![0.0; op.down.rows.len()]; inputs.len()];
    for (takers, results) in results.collect::<Vec<_>>() {
        takers.iter().zip(results).for_each(|(&(row, weight), result)| add_scaled(&mut sums[row], weight, &result));
    }
    if let Some(shared) = &op.shared {
        let logits = shared.weight.as_ref().map(|weight| product(weight, inputs, rounding.of_known_inputs()));
        for (row, result) in feed_forward([&shared.gate, &shared.up, &shared.down], inputs).iter().enumerate() {
            add_scaled(&mut sums[row], logits.as_ref().map_or(1.0, |logits| sigmoid(logits[row][0])), result);
        }
    }
    sums
}
