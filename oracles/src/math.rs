//! The formulas that several operations share.

use strata_gguf::{Tensor, dequantize};
use strata_ops::{Activation, Norm};

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    // Several sums, since a single one would make the tests wait on the latency of addition.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|i| sums[i] + a[i] * b[i]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// `sum += factor · values`.
pub fn add_scaled(sum: &mut [f64], factor: f64, values: &[f64]) {
    assert_eq!(sum.len(), values.len());
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub fn scaled(scale: f32, values: &[f64]) -> Vec<f64> {
    values.iter().map(|value| f64::from(scale) * value).collect()
}

/// `a ∘ b`.
pub fn times(a: &[f64], b: &[f64]) -> Vec<f64> {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn activate(activation: Activation, gate: &[f64], up: &[f64]) -> Vec<f64> {
    assert_eq!(gate.len(), up.len());
    let join = |(&gate, &up): (&f64, &f64)| match activation {
        Activation::Silu => silu(gate) * up,
        Activation::ClampedSilu { limit } => silu(gate.min(limit.into())) * up.clamp((-limit).into(), limit.into()),
        Activation::ClampedQuickGelu { limit } => {
            let (gate, up) = (gate.min(limit.into()), up.clamp((-limit).into(), limit.into()));
            gate * sigmoid(1.702 * gate) * (up + 1.0)
        }
        Activation::SquaredRelu => gate.max(0.0).powi(2) * up,
        Activation::Gelu => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (gate + 0.044715 * gate.powi(3));
            0.5 * gate * (1.0 + inner.tanh()) * up
        }
    };
    gate.iter().zip(up).map(join).collect()
}

/// The places of the `count` largest scores, or of all if there are fewer. The earlier place wins a tie.
pub fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<usize> = (0..scores.len()).collect();
    // Adding zero makes −0 equal to +0.
    places.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    places.truncate(count);
    places
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let powers: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total: f64 = powers.iter().sum();
    powers.into_iter().map(|power| power / total).collect()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_f32().into_iter().map(f64::from).collect()
}

pub fn rms(x: &[f64], norm: &Norm) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + f64::from(norm.eps)).sqrt();
    let unit: Vec<f64> = x.iter().map(|x| x / root).collect();
    if let Some(weight) = &norm.weight { times(&values(weight), &unit) } else { unit }
}

pub fn maybe_rms(x: &[f64], norm: &Option<Norm>) -> Vec<f64> {
    norm.as_ref().map_or_else(|| x.to_vec(), |norm| rms(x, norm))
}

/// One row of a tensor.
pub fn row(tensor: &Tensor, index: usize) -> Vec<f64> {
    let bytes = tensor.ty.row_bytes(tensor.columns());
    let mut row = vec![0.0; tensor.columns()];
    dequantize(tensor.ty, &tensor.data()[index * bytes..][..bytes], &mut row);
    row.into_iter().map(f64::from).collect()
}

/// The root mean square.
pub fn size(values: &[f64]) -> f64 {
    (dot(values, values) / values.len() as f64).sqrt()
}

/// The value that this share of some values does not exceed, or 0 if there are none.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * share).round() as usize, f64::total_cmp).1
}
