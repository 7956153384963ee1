//! The order of arithmetic that makes a product and an expert the same in every kind of batch and on every backend, bit
//! for bit.
//!
//! **A product** `matrix · x`, for one row of the matrix. The row is cut into spans of [`SPAN`] values; the last may be
//! shorter. Span `s` belongs to lane `s mod` [`LANES`]. Each lane starts at `+0` and takes its spans in order, and the
//! lanes that have a span are then added in order: `((l0 + l1) + l2) + …`.
//!
//! - With quantized weights, each [`GROUP`] of `x` becomes int8 through [`quantize`]. A weight is
//!   `scale · code + bias`, where the code is a signed integer with any fixed offset of the type taken off (`q − 8` in
//!   Q4_0, `q − 32` in Q6_K, `8 · grid ± 1` in the IQ1 types, the table's integer in the FP4 types), and scale and bias
//!   are exact in f32. Only Q4_1, Q5_1, Q2_K, Q4_K and Q5_K have a bias. For each run of values that share a scale (32,
//!   or 16 in Q2_K, Q3_K, Q6_K, IQ2_XS, IQ2_S, IQ1_M and NVFP4; a run never exceeds a group), in order:
//!
//!   ```text
//!   lane = fma(scale · f32(Σ code · x_code), x_scale, lane)
//!   lane = fma(bias, x_scale · f32(Σ x_code), lane)             only where the type has a bias
//!   ```
//! - With float weights `x` stays f32, and a lane has four chains, each starting at `+0`. Value `k` goes to chain
//!   `(k mod 16) div 4` as `chain = fma(weight, x, chain)`, in order, and the lane is `(c0 + c1) + (c2 + c3)`.
//!
//! A matrix with an [`Affine`](crate::Affine) map then gives `fma(sum, scale, bias)`.
//!
//! **Routing.** Under a softmax, experts are ranked by their logits `l`, and `p_i = exp((l_i − l_0) · sharpness)` for
//! those that are kept, from the largest down. Otherwise `p` is [`sigmoid`] or the square root of [`softplus`], and they
//! are ranked by `p + bias`, or come in the order in which they were chosen. The weight is
//! `w_i = p_i / (((p_0 + p_1) + p_2) + …) · scale` where they are renormalized. Otherwise it is `p_i · scale`, or under a
//! softmax `p_i / total · scale`: expert `e` adds its `p` to chain `e mod 8`, in order, and the total is
//! `((c0 + c1) + (c2 + c3)) + ((c4 + c5) + (c6 + c7))`.
//!
//! **Experts.** The hidden values are [`activate`]. `sum` starts at `+0`, and takes `sum = fma(w_i, result_i, sum)` in
//! the router's order and the shared expert last, weighed by [`sigmoid`]. Then `stream = fma(scale, sum, stream)`.
//!
//! Every `fma` is explicit, nothing else is contracted, and division rounds correctly. Some GPUs flush subnormal numbers,
//! so [`LEAST_HIDDEN`] keeps an expert clear of them.

use crate::Activation;

/// Activations that share one int8 scale.
pub const GROUP: usize = 32;

/// Consecutive values that go to one lane.
pub const SPAN: usize = 256;

/// Partial sums of a product.
pub const LANES: usize = 8;

/// `x · σ(QUICK_GELU · x)` is near `gelu(x)`.
pub const QUICK_GELU: f32 = 1.702;

/// A smaller hidden value becomes `+0`, as behind a gate that is far below zero. The last bit of the rest is at least
/// 2⁻⁹⁰, even in an int8 scale, so its product with any f16 scale or weight is a normal number, and so is a sum of those.
pub const LEAST_HIDDEN: f32 = 1e-18;

/// Turns a group into int8, and returns its scale, which is NaN if a value is.
#[inline(always)]
pub fn quantize(values: &[f32; GROUP], codes: &mut [i8; GROUP]) -> f32 {
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse).round_ties_even() as i8;
    }
    largest / 127.0
}

/// `e^x` to about one part in 10⁷, with `x` held to `[−87, 87]`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.clamp(-87.0, 87.0);
    let n = (x * std::f32::consts::LOG2_E).round_ties_even();
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let taylor = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let power = taylor.into_iter().fold(1.0 / 5040.0, |sum: f32, term| sum.mul_add(r, term));
    power * f32::from_bits(((n as i32 + 127) as u32) << 23)
}

/// `1 / (1 + e^−x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `silu(gate) · up`.
#[inline(always)]
pub fn swiglu(gate: f32, up: f32) -> f32 {
    gate / (1.0 + exp(-gate)) * up
}

/// A hidden value of a feed-forward network. A NaN passes through the limits.
#[inline(always)]
pub fn activate(activation: Activation, gate: f32, up: f32) -> f32 {
    let clamped = |limit: f32| {
        let below = |x: f32| if x > limit { limit } else { x };
        (below(gate), -below(-below(up)))
    };
    let hidden = match activation {
        Activation::Silu => swiglu(gate, up),
        Activation::ClampedSilu { limit } => {
            let (gate, up) = clamped(limit);
            swiglu(gate, up)
        }
        Activation::ClampedQuickGelu { limit } => {
            let (gate, up) = clamped(limit);
            gate / (1.0 + exp(-(gate * QUICK_GELU))) * (up + 1.0)
        }
        Activation::SquaredRelu => {
            let gate = if gate < 0.0 { 0.0 } else { gate };
            gate * gate * up
        }
        // `(1 + tanh u) / 2` is `σ(2u)`.
        Activation::Gelu => gate / (1.0 + exp(-(gate * (gate * gate).mul_add(0.071_354_814, 1.595_769_2)))) * up,
    };
    if hidden.abs() < LEAST_HIDDEN { 0.0 } else { hidden }
}

/// `ln(1 + e^x)`, through `ln(1 + t) = 2 · atanh(t / (2 + t))` with `t = e^−|x|`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let t = exp(-x.abs());
    let s = t / (2.0 + t);
    let series = [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0];
    let sum = series.into_iter().fold(1.0 / 13.0, |sum: f32, term| sum.mul_add(s * s, term));
    (s + s).mul_add(sum, if x > 0.0 { x } else { 0.0 })
}

#[cfg(test)]
mod tests {
    proptest::proptest! {
        #[test]
        fn exp_is_accurate(x in -87f32..87.0) {
            let error = f64::from(super::exp(x)) / f64::from(x).exp() - 1.0;
            proptest::prop_assert!(error.abs() < 2e-7, "{error}");
        }

        #[test]
        fn softplus_is_accurate(x in -80f32..80.0) {
            let error = f64::from(super::softplus(x)) / f64::from(x).exp().ln_1p() - 1.0;
            proptest::prop_assert!(error.abs() < 5e-7, "{error}");
        }

        #[test]
        fn gelu_is_its_tanh_form(x in -12f32..12.0) {
            let wide = f64::from(x);
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (wide + 0.044715 * wide.powi(3));
            let error = f64::from(super::activate(crate::Activation::Gelu, x, 2.0)) - wide * (1.0 + inner.tanh());
            proptest::prop_assert!(error.abs() < 1e-6 * wide.abs().max(1.0), "{error}");
        }
    }
}
