//! Routed and shared experts.

use crate::Rows;
use crate::math::{activate, add_scaled, best, sigmoid, softmax, softplus, values};
use crate::product::product;
use crate::rounding::Rounding;
use rayon::prelude::*;
use strata_ops::{ExpertGroups, Experts, Matrix, Router, Scoring};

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

/// What each group of experts is worth.
pub fn worths(groups: ExpertGroups, ranks: &[f64]) -> Vec<f64> {
    let worth = |ranks: &[f64]| best(ranks, 2).into_iter().map(|expert| ranks[expert]).sum();
    ranks.chunks(ranks.len() / groups.count).map(worth).collect()
}

/// The groups that a row's experts come from. Without groups, all experts are one.
pub fn best_groups(router: &Router, ranks: &[f64]) -> Vec<usize> {
    router.groups.map_or(vec![0], |groups| best(&worths(groups, ranks), groups.used))
}

/// The group of an expert.
pub fn group_of(router: &Router, expert: usize) -> usize {
    router.groups.map_or(0, |groups| expert * groups.count / router.matrix.rows.len())
}

/// The best experts of some groups.
pub fn best_among(router: &Router, ranks: &[f64], groups: &[usize]) -> Kept {
    let mut all = best(ranks, ranks.len());
    all.retain(|&expert| groups.contains(&group_of(router, expert)));
    all[..router.used].into()
}

/// A row's experts: those that are `chosen` for it, or else the best by its logits.
pub fn keep(router: &Router, logits: &[f64], chosen: Option<&[f64]>) -> Kept {
    let ranks = ranks(router, logits.iter().copied());
    match chosen {
        Some(chosen) => chosen.iter().map(|&expert| expert as usize).collect(),
        None => best_among(router, &ranks, &best_groups(router, &ranks)),
    }
}

/// Each of a row's experts, with its weight.
pub fn weigh(router: &Router, logits: &[f64], kept: &Kept) -> Vec<(usize, f64)> {
    let scores: Vec<f64> = logits.iter().map(|&logit| score(router.scoring, logit)).collect();
    let p = if let Scoring::Softmax { .. } = router.scoring { softmax(&scores) } else { scores };
    let total = if router.renormalized { kept.iter().map(|&expert| p[expert]).sum() } else { 1.0 };
    kept.iter().map(|&expert| (expert, p[expert] / total * f64::from(router.scale))).collect()
}

/// What the operation adds to its stream, before the scale, given each row's experts and their weights.
pub fn mix(op: &Experts, rounding: Rounding, inputs: &Rows, routes: &[Vec<(usize, f64)>]) -> Rows {
    let feed_forward = |gate: &Matrix, up: Option<&Matrix>, down: &Matrix, inputs: &Rows| -> Rows {
        let inward = |matrix| product(matrix, inputs, rounding.of_known_inputs());
        let (gate, up) = (inward(gate), up.map_or_else(|| vec![vec![1.0; gate.rows.len()]; inputs.len()], inward));
        let hidden = gate.iter().zip(up).map(|(gate, up)| activate(op.activation, gate, &up));
        product(down, &hidden.collect(), rounding)
    };
    let mut takers = vec![Vec::new(); op.count()];
    for (row, route) in routes.iter().enumerate() {
        route.iter().for_each(|&(expert, weight)| takers[expert].push((row, weight)));
    }
    let results = takers.par_iter().enumerate().filter(|(_, takers)| !takers.is_empty()).map(|(expert, takers)| {
        let (up, inputs) =
            (op.up.as_ref().map(|up| up.matrix(expert)), takers.iter().map(|&(row, _)| inputs[row].clone()));
        (takers, feed_forward(&op.gate.matrix(expert), up.as_ref(), &op.down.matrix(expert), &inputs.collect()))
    });
    let mut sums = vec![vec![0.0; op.down.rows.len()]; inputs.len()];
    for (takers, results) in results.collect::<Vec<_>>() {
        takers.iter().zip(results).for_each(|(&(row, weight), result)| add_scaled(&mut sums[row], weight, &result));
    }
    if let Some(shared) = &op.shared {
        let logits = shared.weight.as_ref().map(|weight| product(weight, inputs, rounding.of_known_inputs()));
        for (row, result) in feed_forward(&shared.gate, shared.up.as_ref(), &shared.down, inputs).iter().enumerate() {
            add_scaled(&mut sums[row], logits.as_ref().map_or(1.0, |logits| sigmoid(logits[row][0])), result);
        }
    }
    sums
}
