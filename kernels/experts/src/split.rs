//! How a layer's misses are shared between PCIe and the CPU.

use std::time::Duration;

/// Times are kept apart for 1, 2, ... and this many or more experts at once, since each side has a fixed cost too.
const COUNTS: usize = 4;

/// The share of an estimate that one measurement replaces.
const RATE: f64 = 1.0 / 16.0;

/// A measurement counts as at most this many times the estimate: a thread that lost its core says little.
const OUTLIER: f64 = 3.0;

/// A side that has had no work for this many decisions gets one expert, so that its estimate can recover.
const PATIENCE: u32 = 256;

#[derive(Clone, Debug, Default)]
struct Side {
    /// Seconds for each expert, by how many there are at once.
    estimates: [Option<f64>; COUNTS],
    idle: u32,
}

impl Side {
    fn record(&mut self, experts: usize, time: Duration) {
        let Some(count) = experts.min(COUNTS).checked_sub(1) else { return };
        let each = time.as_secs_f64().max(1e-9) / experts as f64;
        let estimate = self.estimates[count].get_or_insert(each);
        // The first measurement may be that of a cold start, so one far below the estimate replaces it.
        *estimate = (*estimate + RATE * (each.min(OUTLIER * *estimate) - *estimate)).min(OUTLIER * each);
    }

    /// A side that was never measured seems free, and so is tried.
    fn time(&self, experts: usize) -> f64 {
        let (fewer, more) = self.estimates.split_at(experts.min(COUNTS));
        // More experts at once never cost more each, so a stale estimate cannot keep its own count from being tried.
        let each = fewer.iter().flatten().copied().reduce(f64::min).or_else(|| more.iter().find_map(|&each| each));
        each.unwrap_or(0.0) * experts as f64
    }
}

#[derive(Clone, Debug)]
enum Rule {
    Fixed { share: f64, owed: f64 },
    Measured { pcie: Side, cpu: Side },
}

/// Decides how many of a layer's misses the CPU computes.
#[derive(Clone, Debug)]
pub struct Split(Rule);

impl Split {
    /// The CPU takes a share from 0 to 1. What rounding leaves over is carried to the next layer.
    pub fn fixed(share: f64) -> Self {
        Self(Rule::Fixed { share: share.clamp(0.0, 1.0), owed: 0.5 })
    }

    /// PCIe and the CPU finish together, as nearly as the recorded times can tell.
    pub fn measured() -> Self {
        Self(Rule::Measured { pcie: Side::default(), cpu: Side::default() })
    }

    /// Records how long some misses of one layer took to cross PCIe.
    pub fn record_pcie(&mut self, experts: usize, time: Duration) {
        if let Rule::Measured { pcie, .. } = &mut self.0 {
            pcie.record(experts, time);
        }
    }

    /// Records how long the CPU took over some misses of one layer.
    pub fn record_cpu(&mut self, experts: usize, time: Duration) {
        if let Rule::Measured { cpu, .. } = &mut self.0 {
            cpu.record(experts, time);
        }
    }

    /// How many of one or more misses go to the CPU.
    pub(crate) fn cpu_count(&mut self, misses: usize) -> usize {
        match &mut self.0 {
            Rule::Fixed { share, owed } => {
                *owed += *share * misses as f64;
                let count = (*owed as usize).min(misses);
                *owed -= count as f64;
                count
            }
            Rule::Measured { pcie, cpu } => {
                let time = |count: usize| cpu.time(count).max(pcie.time(misses - count));
                let best = (0..=misses).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0);
                let count =
                    best.max(usize::from(cpu.idle >= PATIENCE)).min(misses - usize::from(pcie.idle >= PATIENCE));
                cpu.idle = if count == 0 { cpu.idle + 1 } else { 0 };
                pcie.idle = if count == misses { pcie.idle + 1 } else { 0 };
                count
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixed_share_never_strays_by_a_whole_expert() {
        for share in [0.0, 0.1, 0.5, 0.93, 1.0] {
            let (mut split, mut all, mut taken) = (Split::fixed(share), 0, 0);
            for misses in (1..=7).cycle().take(1000) {
                all += misses;
                taken += split.cpu_count(misses);
                assert!((taken as f64 - share * all as f64).abs() < 0.51, "{taken} of {all} at {share}");
            }
        }
    }

    /// The CPU's usual count of `misses`, after many layers with these microseconds for each expert.
    fn learn(split: &mut Split, misses: usize, pcie: u64, cpu: u64) -> usize {
        let mut counts = Vec::new();
        for _ in 0..8000 {
            let count = split.cpu_count(misses);
            split.record_pcie(misses - count, Duration::from_micros(pcie * (misses - count) as u64));
            split.record_cpu(count, Duration::from_micros(10 + cpu * count as u64));
            counts.push(count);
        }
        let last = &mut counts[7900..];
        last.sort_unstable();
        last[50]
    }

    #[test]
    fn measured_times_balance_the_sides_and_follow_a_change() {
        let mut split = Split::measured();
        assert_eq!(learn(&mut split, 8, 40, 120), 2);
        assert_eq!(learn(&mut split, 8, 300, 100), 6);
        assert_eq!(learn(&mut split, 2, 40, 1000), 0);
        assert_eq!(learn(&mut split, 2, 40, 30), 1);
        assert_eq!(learn(&mut split, 1, 300, 30), 1);
    }
}
