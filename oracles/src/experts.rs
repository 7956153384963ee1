//! Routed and shared experts.

use crate::Rows;
use crate::math::{activate, add_scaled, best, product, scaled, sigmoid, softmax, softplus, values};
use strata_ops::exact::GROUP;
use strata_ops::{Experts, Matrix, Router, Scoring};

/// A row's experts, each with its weight.
pub type Route = Vec<(usize, f64)>;

/// The route of each row. With `int8`, quantized weights meet rounded inputs.
pub fn route(router: &Router, int8: bool, inputs: &Rows, chosen: Option<&Rows>) -> Vec<Route> {
    let count = router.matrix.rows.len();
    let bias = router.bias.as_ref().map_or_else(|| vec![0.0; count], values);
    let gains = router.gains.as_ref().map_or_else(|| vec![1.0; count], values);
    let route = |(row, logits): (usize, Vec<f64>)| {
        let p: Vec<f64> = match router.scoring {
            Scoring::Softmax { sharpness } => softmax(&scaled(sharpness, &logits)),
            Scoring::Sigmoid => logits.into_iter().map(sigmoid).collect(),
            Scoring::RootSoftplus => logits.into_iter().map(|logit| softplus(logit).sqrt()).collect(),
        };
        let kept = match chosen {
            Some(chosen) => chosen[row].iter().map(|&expert| expert as usize).collect(),
            None => best(&p.iter().zip(&bias).map(|(p, bias)| p + bias).collect::<Vec<_>>(), router.used),
        };
        let total: f64 = kept.iter().map(|&expert| p[expert]).sum();
        kept.into_iter().map(|expert| (expert, p[expert] / total * f64::from(router.scale) * gains[expert])).collect()
    };
    apply(&router.matrix, int8, inputs).into_iter().enumerate().map(route).collect()
}

/// What the operation adds to its stream, before the scale.
pub fn mix(op: &Experts, int8: bool, inputs: &Rows, routes: &[Route]) -> Rows {
    let feed_forward = |[gate, up, down]: [&Matrix; 3], inputs: &Rows| {
        let pairs = apply(gate, int8, inputs).into_iter().zip(apply(up, int8, inputs));
        apply(down, int8, &pairs.map(|(gate, up)| activate(op.activation, &gate, &up)).collect())
    };
    let mut sums = vec![vec![0.0; op.down.rows.len()]; inputs.len()];
    let mut takers = vec![Vec::new(); op.count()];
    for (row, route) in routes.iter().enumerate() {
        route.iter().for_each(|&(expert, weight)| takers[expert].push((row, weight)));
    }
    for (expert, takers) in takers.iter().enumerate().filter(|(_, takers)| !takers.is_empty()) {
        let inputs = takers.iter().map(|&(row, _)| inputs[row].clone()).collect();
        let matrices = [&op.gate, &op.up, &op.down].map(|stack| stack.matrix(expert));
        for (&(row, weight), result) in takers.iter().zip(feed_forward(matrices.each_ref(), &inputs)) {
            add_scaled(&mut sums[row], weight, &result);
        }
    }
    if let Some(shared) = &op.shared {
        let logits = shared.weight.as_ref().map(|weight| apply(weight, int8, inputs));
        for (row, result) in feed_forward([&shared.gate, &shared.up, &shared.down], inputs).iter().enumerate() {
            add_scaled(&mut sums[row], logits.as_ref().map_or(1.0, |logits| sigmoid(logits[row][0])), result);
        }
    }
    sums
}

fn apply(matrix: &Matrix, int8: bool, inputs: &Rows) -> Rows {
    if !int8 || matrix.tensor.ty.is_float() {
        return product(matrix, inputs);
    }
    let round = |group: &[f64]| -> Vec<f64> {
        let step = group.iter().fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs())) / 127.0;
        group.iter().map(|value| (value / step).round_ties_even() * step).collect()
    };
    product(matrix, &inputs.iter().map(|input| input.chunks(GROUP).flat_map(round).collect()).collect())
}
