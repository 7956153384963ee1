//! The roundings that the interpreter can make in a backend's place.

use strata_ops::Roundings;
use strata_ops::exact::GROUP;

/// How far arithmetic in f32 may move a value, as a share of the largest value near it.
const SLACK: f64 = 3e-6;

/// What the interpreter rounds, besides the cells of the KV cache. By default, nothing.
///
/// A backend's roundings to int8 are defined to the bit, so the interpreter follows them, and bounds need no room for
/// them. What it cannot know is where attention rounds to f16, and which way a value falls that lies on the edge
/// between two codes. In `doubt` it rounds all that may be f16, and sends every such value the other way. The distance
/// between its two results is then what a right kernel may cost, on these very inputs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rounding {
    pub backend: Roundings,
    pub doubt: bool,
}

impl Rounding {
    pub fn has_half_attention(self) -> bool {
        self.doubt && self.backend.half_attention
    }

    /// For inputs that are the backend's own to the bit, and so fall as they did there.
    pub fn of_known_inputs(self) -> Self {
        Self { doubt: false, ..self }
    }

    pub fn in_attention(self, mut values: Vec<f64>) -> Vec<f64> {
        if self.has_half_attention() {
            halve(&mut values);
        }
        values
    }

    /// The numbers that a row of activations stands for as int8.
    pub fn int8(self, row: &[f64]) -> Vec<f64> {
        let round = |group: &[f64]| {
            let largest = group.iter().fold(0f32, |largest, &value| largest.max(value.abs() as f32));
            let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
            let code = |value: f32| (value * inverse).round_ties_even();
            let stands_for =
                |&value: &f64| f64::from(code_of(value as f32, largest, self.doubt, code)) * f64::from(largest / 127.0);
            group.iter().map(stands_for).collect::<Vec<_>>()
        };
        row.chunks(GROUP).flat_map(round).collect()
    }
}

/// How far a value may be from a backend's, among values up to `largest`.
pub(crate) fn slack(largest: f32) -> f32 {
    (SLACK * f64::from(largest.abs())) as f32
}

/// The code of a value among values up to `largest`. In `doubt`, the code across the edge if it lies on one.
pub(crate) fn code_of<T: PartialEq>(value: f32, largest: f32, doubt: bool, code: impl Fn(f32) -> T) -> T {
    let own = code(value);
    if !doubt {
        return own;
    }
    [value - slack(largest), value + slack(largest)].map(code).into_iter().find(|other| *other != own).unwrap_or(own)
}

/// Rounds to f16's precision, but not to its range: a backend that saturates is wrong.
#[inline(always)]
pub(crate) fn halve(values: &mut [f64]) {
    const EXPONENT: u64 = 0x7ff << 52;
    const SMALLEST_NORMAL: f64 = 1.0 / (1 << 14) as f64;
    for value in values {
        // The sum has the steps of an f16 of this size.
        let large = f64::from_bits(value.to_bits() & EXPONENT).max(SMALLEST_NORMAL) * (3u64 << 41) as f64;
        *value = (*value + large) - large;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::Rng;

    #[test]
    fn halving_is_f16_without_its_ceiling() {
        let mut rng = Rng::new(1);
        for power in -26..13 {
            let mut values: Vec<f64> = (0..64).map(|_| f64::from(rng.normal()) * 2f64.powi(power)).collect();
            let expected: Vec<f64> = values.iter().map(|&value| half::f16::from_f32(value as f32).to_f64()).collect();
            halve(&mut values);
            assert_eq!(values, expected);
        }
        let mut large = [1_000_001.0];
        halve(&mut large);
        assert_eq!(large, [999_936.0]);
    }

    #[test]
    fn doubt_moves_only_what_lies_on_an_edge() {
        let mut row = [0.0; GROUP];
        row[..4].copy_from_slice(&[127.0, 10.4999, 20.5001, 30.49]);
        let round = |doubt| Rounding { doubt, ..Rounding::default() }.int8(&row)[..4].to_vec();
        assert_eq!(round(false), [127.0, 10.0, 21.0, 30.0]);
        assert_eq!(round(true), [127.0, 11.0, 20.0, 30.0]);
    }
}
