//! Change points: where a series steps from one level to another.
//!
//! The series is cut so that its squared errors, plus a penalty for each cut, are least. That is optimal partitioning,
//! as in Jackson and others, 2005.

use super::median;

/// The places at which a new level starts. A level has at least two values, and the noise is taken to be at
/// least `least_noise`.
pub fn change_points(values: &[f64], least_noise: f64) -> Vec<usize> {
    let count = values.len();
    // Steps are few, so the differences between neighbours show the noise. Their median is 0.954 deviations.
    let noise = median(values.windows(2).map(|pair| (pair[1] - pair[0]).abs())).unwrap_or(0.0) / 0.954;
    let noise = noise.max(least_noise);
    let calmed = |at: usize| {
        // A lone spike is a busy machine, and no level. At an end, its two neighbours lie on one side.
        let around = &values[at.saturating_sub(1).min(count.saturating_sub(3))..];
        let usual = median(around.iter().take(3).copied()).unwrap_or_default();
        if (values[at] - usual).abs() > 3.0 * noise { usual } else { values[at] }
    };
    let mut sums = vec![(0.0, 0.0)];
    for value in (0..count).map(|at| (calmed(at) - values[0]) / noise) {
        let (sum, squares) = sums[sums.len() - 1];
        sums.push((sum + value, squares + value * value));
    }
    // The noise of a short series is known only roughly.
    let penalty = 4.0 * (count as f64).ln() * (1.0 + 6.0 / count as f64).powi(2);
    // For each length, the least cost of that many values and the start of their last level.
    let mut best = vec![(0.0, 0)];
    for end in 1..=count {
        let cost = |start: usize| {
            let (sum, squares) = (sums[end].0 - sums[start].0, sums[end].1 - sums[start].1);
            (best[start].0 + squares - sum * sum / (end - start) as f64 + penalty, start)
        };
        let least = (0..end - 1).map(cost).min_by(|a, b| a.0.total_cmp(&b.0));
        best.push(least.unwrap_or((f64::INFINITY, 0)));
    }
    let mut starts: Vec<_> =
        std::iter::successors(Some(best[count].1), |&end| Some(best[end].1)).take_while(|&start| start > 0).collect();
    starts.reverse();
    starts
}

#[cfg(test)]
mod tests {
    use super::*;
    use strata_gguf::Rng;

    /// Levels of these lengths, with 1% of noise and a spike in every seventeenth value.
    fn series(seed: u64, levels: &[(usize, f64)]) -> Vec<f64> {
        let (mut rng, levels) = (Rng::new(seed), levels.iter().flat_map(|&(length, level)| vec![level; length]));
        let spike = |at: u64| if (at + seed).is_multiple_of(17) { 0.3 } else { 0.0 };
        levels.zip(0..).map(|(level, at)| level + 0.01 * f64::from(rng.normal()) - spike(at)).collect()
    }

    #[test]
    fn steps_are_marked_and_noise_is_not() {
        let count = |levels: &[(usize, f64)], wanted: &[usize]| {
            let is_near = |found: Vec<usize>| {
                found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, at)| found.abs_diff(*at) <= 1)
            };
            (0..200).filter(|&seed| is_near(change_points(&series(seed, levels), 0.002))).count()
        };
        let quiet = [6, 12, 40, 200].map(|length| count(&[(length, 1.0)], &[]));
        let found = [count(&[(20, 1.0), (10, 0.95), (20, 1.0)], &[20, 30]), count(&[(5, 1.0), (4, 1.2)], &[5])];
        assert!(
            quiet.iter().all(|&count| count >= 190) && found.iter().all(|&count| count >= 180),
            "{quiet:?} {found:?}"
        );
    }

    #[test]
    fn a_short_series_has_none() {
        assert!([&[][..], &[1.0], &[1.0, 2.0], &[1.0, 1.0, 2.0]].iter().all(|it| change_points(it, 0.01).is_empty()));
    }
}
