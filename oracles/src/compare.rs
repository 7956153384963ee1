//! When a kernel's result counts as right.

use crate::Rows;
use crate::math::size;
use std::fmt;

/// The errors that a result may have, each as a share of the root mean square of its expected row.
///
/// The median catches a small fault in every value, which a bound with room for the worst rounding would hide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound {
    /// Half of all values are at least this close.
    pub median: f64,
    /// Every value is at least this close.
    pub worst: f64,
}

/// The errors of all rows compared so far.
#[derive(Clone, Debug)]
pub struct Errors {
    bound: Bound,
    errors: Vec<f32>,
}

impl Errors {
    /// Starts a comparison.
    pub fn new(bound: Bound) -> Self {
        Self { bound, errors: Vec::new() }
    }

    /// Compares rows, which lie end to end in `actual`. A value that is not finite is always too far.
    pub fn add<T: Copy + Into<f64>>(&mut self, actual: &[T], expected: &Rows) -> Result<(), String> {
        let width = expected[0].len();
        if actual.len() != expected.len() * width {
            return Err(format!("got {} values, expected {} rows of {width}", actual.len(), expected.len()));
        }
        let start = self.errors.len();
        for (actual, expected) in actual.chunks(width).zip(expected) {
            let unit = size(expected) + f64::MIN_POSITIVE;
            let errors = actual.iter().zip(expected).map(|(&a, b)| ((a.into() - b).abs() / unit) as f32);
            self.errors.extend(errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }));
        }
        let errors = &self.errors[start..];
        let mut bad = (0..errors.len()).filter(|&index| f64::from(errors[index]) > self.bound.worst);
        let Some(first) = bad.next() else { return Ok(()) };
        let (row, column) = (first / width, first % width);
        Err(format!(
            "{} of {} values are beyond {:.1e}; the first is row {row} column {column}: got {:e}, expected {:e} ({self})",
            1 + bad.count(),
            errors.len(),
            self.bound.worst,
            actual[first].into(),
            expected[row][column],
        ))
    }

    /// Judges the median. A comparison of nothing fails.
    pub fn finish(&self) -> Result<(), String> {
        match self.measured() {
            Some(measured) if measured.median <= self.bound.median => Ok(()),
            _ => Err(self.to_string()),
        }
    }

    fn measured(&self) -> Option<Bound> {
        let worst = self.errors.iter().copied().reduce(f32::max)?.into();
        let median = *self.errors.clone().select_nth_unstable_by(self.errors.len() / 2, f32::total_cmp).1;
        Some(Bound { median: median.into(), worst })
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Bound { median, worst }) = self.measured() else { return f.write_str("nothing was compared") };
        write!(
            f,
            "median error {median:.1e} of {:.1e}, worst {worst:.1e} of {:.1e}",
            self.bound.median, self.bound.worst
        )
    }
}

/// Demands the same bits, in rows of `width` values. A value that is not finite never passes.
pub fn identical(actual: &[f32], expected: &[f32], width: usize) -> Result<(), String> {
    if actual.len() != expected.len() || actual.is_empty() {
        return Err(format!("got {} values to compare with {}", actual.len(), expected.len()));
    }
    let differs = |&index: &usize| actual[index].to_bits() != expected[index].to_bits() || !actual[index].is_finite();
    let mut bad = (0..actual.len()).filter(differs);
    let Some(first) = bad.next() else { return Ok(()) };
    Err(format!(
        "{} of {} values differ; the first is row {} column {}: got {:e}, expected {:e}",
        1 + bad.count(),
        actual.len(),
        first / width,
        first % width,
        actual[first],
        expected[first],
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(actual: [f32; 3]) -> Result<(), String> {
        let mut errors = Errors::new(Bound { median: 1e-3, worst: 0.1 });
        errors.add(&actual, &vec![vec![2.0, -2.0, 2.0]])?;
        errors.finish()
    }

    #[test]
    fn each_half_of_a_bound_can_fail() {
        assert_eq!(judge([2.0, -2.001, 2.1]), Ok(()));
        assert!(judge([2.0, -2.0, 2.3]).unwrap_err().contains("column 2"));
        assert!(judge([2.0, -2.01, 2.01]).unwrap_err().contains("median error 5.0e-3"));
    }

    #[test]
    fn neither_nan_nor_nothing_passes() {
        assert!(judge([2.0, f32::NAN, 2.0]).is_err());
        assert!(Errors::new(Bound { median: 1.0, worst: 1.0 }).finish().is_err());
        assert!(identical(&[f32::NAN], &[f32::NAN], 1).is_err());
        assert!(identical(&[], &[], 1).is_err());
        assert!(identical(&[0.0], &[-0.0], 1).is_err());
    }
}
