//! Choosing the scale of a group of values.
//!
//! Each search tries a few scales around the one that spans the group, rounds the values with it, refits the scale to
//! those codes by least squares, and keeps the smallest error.

use std::array::from_fn;

/// `1 / value`, or 0 where that is not finite, so that an all-zero group gets the code of zero.
#[inline]
pub fn inverse(value: f32) -> f32 {
    Some(1.0 / value).filter(|inverse| inverse.is_finite()).unwrap_or(0.0)
}

/// The nearest whole number in `low..=high`. Adding and removing 1.5 * 2^23 rounds without a library call.
#[inline]
pub fn nearest(value: f32, low: f32, high: f32) -> f32 {
    const SHIFT: f32 = 12_582_912.0;
    (value.clamp(low, high) + SHIFT) - SHIFT
}

/// The first value of the largest magnitude, with its sign.
#[inline]
pub fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best: f32, &value| if value.abs() > best.abs() { value } else { best })
}

/// The smallest and the largest value.
#[inline]
pub fn range(values: &[f32]) -> (f32, f32) {
    values.iter().fold((f32::MAX, f32::MIN), |(low, high), &value| (low.min(value), high.max(value)))
}

/// Sums in four lanes: an order that is fixed, and that vectorises.
#[inline]
fn sum<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let lanes = (0..N / 4).fold([0.0; 4], |lanes, step| from_fn(|lane| lanes[lane] + term(4 * step + lane)));
    (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])
}

/// The scale for `scale * level`, where `level` rounds to a set of levels that starts at `lowest`, below zero.
#[inline]
pub fn signed<const N: usize>(values: &[f32; N], lowest: f32, step: f32, level: impl Fn(f32) -> f32) -> f32 {
    let per_extreme = inverse(extreme(values));
    let (mut best_scale, mut best_gain) = (0.0, 0.0);
    for trial in -4..=4 {
        let to_level = (lowest + step * trial as f32) * per_extreme;
        let levels: [f32; N] = from_fn(|i| level(values[i] * to_level));
        let product = sum::<N>(|i| levels[i] * values[i]);
        let scale = product * inverse(sum::<N>(|i| levels[i] * levels[i]));
        if scale * product > best_gain {
            (best_scale, best_gain) = (scale, scale * product);
        }
    }
    best_scale
}

/// The scale and the minimum, neither negative, for `scale * code - minimum` with codes in `0..=top`.
#[inline]
pub fn affine<const N: usize>(values: &[f32; N], top: f32) -> (f32, f32) {
    let (low, high) = range(values);
    let (low, count, total) = (low.min(0.0), N as f32, sum::<N>(|i| values[i]));
    let (mut best, mut best_error) = (((high - low) / top, -low), f32::INFINITY);
    for trial in -4..=4 {
        let to_code = (top + 0.2 * trial as f32) * inverse(high - low);
        let codes: [f32; N] = from_fn(|i| nearest((values[i] - low) * to_code, 0.0, top));
        let (linear, square) = (sum::<N>(|i| codes[i]), sum::<N>(|i| codes[i] * codes[i]));
        let product = sum::<N>(|i| codes[i] * values[i]);
        let slope = (count * product - linear * total) * inverse(count * square - linear * linear);
        let (scale, min) = match (slope * linear - total) / count {
            min if min >= 0.0 => (slope, min),
            _ => (product * inverse(square), 0.0),
        };
        let misses: [f32; N] = from_fn(|i| scale * codes[i] - min - values[i]);
        let error = sum::<N>(|i| misses[i] * misses[i]);
        if scale >= 0.0 && error < best_error {
            (best, best_error) = ((scale, min), error);
        }
    }
    best
}
