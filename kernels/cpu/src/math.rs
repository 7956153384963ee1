//! Functions of vectors and rows. Rows are multiples of sixteen values long.

use crate::simd::{Floats, Ints, Line, Simd};
use strata_ops::Activation;

#[inline(always)]
pub fn lines(values: &[f32]) -> &[Line] {
    values.as_chunks().0
}

#[inline(always)]
pub fn lines_mut(values: &mut [f32]) -> &mut [Line] {
    values.as_chunks_mut().0
}

/// [`strata_ops::exact::exp`], bit for bit.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.splat(87.0).min(s.splat(-87.0).max(x));
    let whole = (x * s.splat(std::f32::consts::LOG2_E)).round();
    let n = whole.to_floats();
    let r = n.mul_add(s.splat(2.121_944_4e-4), n.mul_add(s.splat(-0.693_359_4), x));
    let mut power = s.splat(1.0 / 5040.0);
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        power = power.mul_add(r, s.splat(term));
    }
    power * ((whole + s.splat_int(127)) << 23).cast()
}

/// The weight of a score that lies `x ≤ 0` from the largest. A negligible one is exactly zero, so that masked keys
/// change no bit and no product is subnormal, which is very slow.
#[inline(always)]
pub fn softmax_weight<S: Simd>(s: S, x: S::F) -> S::F {
    let limit = s.splat(-60.0);
    exp(s, limit.max(x)).unless_below(x, limit)
}

/// `value · σ(gate)`, in the order of [`strata_ops::exact::swiglu`].
#[inline(always)]
pub fn gated<S: Simd>(s: S, value: S::F, gate: S::F) -> S::F {
    value / (s.splat(1.0) + exp(s, s.splat(0.0) - gate))
}

/// [`strata_ops::exact::softplus`], bit for bit.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::F) -> S::F {
    let t = exp(s, (x.to_bits() | s.splat_int(1 << 31)).cast());
    let ratio = t / (s.splat(2.0) + t);
    let mut sum = s.splat(1.0 / 13.0);
    for term in [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0] {
        sum = sum.mul_add(ratio * ratio, s.splat(term));
    }
    (ratio + ratio).mul_add(sum, x.max(s.splat(0.0)))
}

/// [`strata_ops::exact::activate`], bit for bit.
#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, gate: S::F, up: S::F) -> S::F {
    let hidden = match activation {
        Activation::Silu => gated(s, gate, gate) * up,
        Activation::ClampedSilu { limit } => {
            let gate = s.splat(limit).min(gate);
            gated(s, gate, gate) * s.splat(-limit).max(s.splat(limit).min(up))
        }
        Activation::ClampedQuickGelu { limit } => {
            let (gate, up) = (s.splat(limit).min(gate), s.splat(-limit).max(s.splat(limit).min(up)));
            gated(s, gate, gate * s.splat(strata_ops::exact::QUICK_GELU)) * (up + s.splat(1.0))
        }
        Activation::SquaredRelu => {
            let gate = s.splat(0.0).max(gate);
            gate * gate * up
        }
        Activation::Gelu => {
            gated(s, gate, gate * (gate * gate).mul_add(s.splat(0.071_354_814), s.splat(1.595_769_2))) * up
        }
    };
    hidden.unless_below((hidden.to_bits() & 0x7fff_ffff).cast(), s.splat(strata_ops::exact::LEAST_HIDDEN))
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, row: &[f32], other: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for (line, other) in lines(row).iter().zip(lines(other)) {
        sum = s.load(line).mul_add(s.load(other), sum);
    }
    sum.sum()
}

/// An RMS norm with its weights at hand.
#[derive(Clone, Copy)]
pub struct Rms<'a> {
    pub weight: Option<&'a [f32]>,
    pub eps: f32,
}

/// `out = weight ∘ row / sqrt(mean(row²) + eps)`.
#[inline(always)]
pub fn rms_norm<S: Simd>(s: S, row: &[f32], norm: Rms, out: &mut [f32]) {
    let factor = s.splat(rms_factor(s, row, norm.eps));
    for (at, (line, out)) in lines(row).iter().zip(lines_mut(out)).enumerate() {
        (s.load(line) * factor * line_or(s, norm.weight, at, 1.0)).store(out);
    }
}

#[inline(always)]
pub fn rms_factor<S: Simd>(s: S, row: &[f32], eps: f32) -> f32 {
    1.0 / (dot(s, row, row) / row.len() as f32 + eps).sqrt()
}

/// A row's mean, and `1 / sqrt(variance + eps)`.
#[inline(always)]
pub fn moments<S: Simd>(s: S, row: &[f32], eps: f32) -> (f32, f32) {
    let (mut sum, mut squares) = (s.splat(0.0), s.splat(0.0));
    for line in lines(row) {
        sum = sum + s.load(line);
    }
    let mean = sum.sum() / row.len() as f32;
    for line in lines(row) {
        let deviation = s.load(line) - s.splat(mean);
        squares = deviation.mul_add(deviation, squares);
    }
    (mean, 1.0 / (squares.sum() / row.len() as f32 + eps).sqrt())
}

/// A line of a row that may be absent, and then has the same value throughout.
#[inline(always)]
pub fn line_or<S: Simd>(s: S, row: Option<&[f32]>, at: usize, absent: f32) -> S::F {
    match row {
        Some(row) => s.load(&lines(row)[at]),
        None => s.splat(absent),
    }
}

/// `row = cap · tanh(row / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, row: &mut [f32], cap: f32) {
    let one = s.splat(1.0);
    for line in lines_mut(row) {
        let x = s.load(line) / s.splat(cap);
        let (power, square) = (exp(s, x + x), x * x);
        // Near zero `power − 1` would lose its digits, and the series is short.
        let mut series = s.splat(62.0 / 2835.0);
        for term in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
            series = series.mul_add(square, s.splat(term));
        }
        let (near, edge) = (x * series, s.splat(1.0 / 16.0));
        let far = ((power - one) / (power + one)).unless_below(square, edge);
        let near = (near.to_bits() ^ near.unless_below(square, edge).to_bits()).cast();
        ((near + far) * s.splat(cap)).store(line);
    }
}

/// `row *= factor`.
#[inline(always)]
pub fn scale<S: Simd>(s: S, row: &mut [f32], factor: f32) {
    for line in lines_mut(row) {
        (s.load(line) * s.splat(factor)).store(line);
    }
}

/// `sum = fma(factor, row, sum)`.
#[inline(always)]
pub fn add_scaled<S: Simd>(s: S, sum: &mut [f32], factor: f32, row: &[f32]) {
    for (sum, line) in lines_mut(sum).iter_mut().zip(lines(row)) {
        s.splat(factor).mul_add(s.load(line), s.load(sum)).store(sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::simd::with_simd;
    use strata_gguf::Rng;
    use strata_ops::exact;

    /// Values of very different sizes.
    fn spread(seed: u64) -> Vec<f32> {
        let mut rng = Rng::new(seed);
        let edges = [0.0, -0.0, 87.5, -87.5, 1e10, -1e-40];
        edges.into_iter().chain(std::iter::repeat_with(|| rng.normal().powi(5))).take(4096).collect()
    }

    #[test]
    fn activations_and_softplus_have_the_bits_of_the_contract() {
        let (gate, up) = (spread(2), spread(3));
        for activation in [Activation::Silu, Activation::ClampedSilu { limit: 10.0 }, Activation::Gelu] {
            for isa in Isa::available() {
                let (mut hidden, mut soft) = (gate.clone(), gate.clone());
                with_simd!(isa.verify().unwrap(), |s| for (at, gate) in lines(&gate).iter().enumerate() {
                    activate(s, activation, s.load(gate), s.load(&lines(&up)[at]))
                        .store(&mut lines_mut(&mut hidden)[at]);
                    softplus(s, s.load(gate)).store(&mut lines_mut(&mut soft)[at]);
                });
                for (at, &gate) in gate.iter().enumerate() {
                    let expected = [exact::activate(activation, gate, up[at]), exact::softplus(gate)];
                    assert_eq!([hidden[at], soft[at]].map(f32::to_bits), expected.map(f32::to_bits), "{gate} on {isa}");
                }
            }
        }
    }

    #[test]
    fn a_cap_is_accurate_near_zero_and_far_from_it() {
        let logits = spread(4);
        for isa in Isa::available() {
            let mut capped = logits.clone();
            with_simd!(isa.verify().unwrap(), |s| soft_cap(s, &mut capped, 30.0));
            for (&logit, capped) in logits.iter().zip(capped) {
                let expected = 30.0 * (f64::from(logit) / 30.0).tanh();
                assert!((f64::from(capped) - expected).abs() <= 1e-6 * expected.abs() + 1e-30, "{logit} on {isa}");
            }
        }
    }
}
