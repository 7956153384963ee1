//! Functions of vectors and rows. Rows are multiples of sixteen values long.

use crate::simd::{Floats, Ints, Line, Simd};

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

/// `out = silu(gate) ∘ up`.
#[inline(always)]
pub fn swiglu<S: Simd>(s: S, gate: &[Line], up: &[Line], out: &mut [Line]) {
    for ((gate, up), out) in gate.iter().zip(up).zip(out) {
        (gated(s, s.load(gate), s.load(gate)) * s.load(up)).store(out);
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, row: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for line in lines(row) {
        sum = s.load(line).mul_add(s.load(line), sum);
    }
    sum.sum()
}

/// `out = weight ∘ row / sqrt(mean(row²) + eps)`.
#[inline(always)]
pub fn rms_norm<S: Simd>(s: S, row: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let factor = s.splat(1.0 / (sum_of_squares(s, row) / row.len() as f32 + eps).sqrt());
    for ((line, weight), out) in lines(row).iter().zip(lines(weight)).zip(lines_mut(out)) {
        (s.load(line) * factor * s.load(weight)).store(out);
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
