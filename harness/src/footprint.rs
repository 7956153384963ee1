//! Follows the memory of one process from sample to sample.

use crate::metric::{Metric, Metrics};

/// Compares each sample's memory with the plan, and with what the process held early on.
pub struct Footprint {
    /// The samples that still count as early. In them caches fill and kernels load, which is no leak.
    early_left: usize,
    /// The most that was held after any early sample.
    early: Metrics,
}

impl Footprint {
    /// For a process that is to take so many samples. The first quarter of them are early.
    pub fn new(samples: usize) -> Self {
        Self { early_left: samples / 4, early: Metrics::default() }
    }

    /// Adds to the next sample's figures those that follow from them.
    pub fn complete(&mut self, sample: &mut Metrics) {
        use Metric::*;
        for (share, peak, plan) in [(VramOfPlan, VramPeak, VramPlan), (RssOfPlan, RssPeak, RamPlan)] {
            sample.set(share, sample.get(peak).zip(sample.get(plan)).map(|(peak, plan)| peak / plan));
        }
        for (growth, held) in [(VramGrowth, VramHeld), (RssGrowth, RssHeld)] {
            let (now, early) = (sample.get(held), self.early.get(held));
            if self.early_left > 0 {
                self.early.set(held, now.into_iter().chain(early).reduce(f64::max));
            } else {
                sample.set(growth, now.zip(early).map(|(now, early)| (now - early).max(0.0)));
            }
        }
        self.early_left = self.early_left.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(held: &[f64]) -> Vec<Option<f64>> {
        let mut footprint = Footprint::new(held.len());
        let next = |&mib: &f64| {
            let mut sample = Metrics::default();
            sample.set(Metric::VramHeld, mib);
            footprint.complete(&mut sample);
            sample.get(Metric::VramGrowth)
        };
        held.iter().map(next).collect()
    }

    #[test]
    fn a_leak_is_growth_and_settling_is_not() {
        assert_eq!(growth(&[10.0, 11.0, 12.0, 13.0]), [None, Some(1.0), Some(2.0), Some(3.0)]);
        assert_eq!(growth(&[10.0, 90.0, 50.0, 90.0, 10.0, 90.0, 90.0, 90.0])[2..], [Some(0.0); 6]);
        assert_eq!(growth(&[10.0, 20.0, 30.0]), [None; 3], "too few to tell");
    }
}
