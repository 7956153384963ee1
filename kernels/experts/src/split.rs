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

/// What the CPU's share has gained. Estimates leave out the waits for a thread that lost its core, so this counts them,
/// and the CPU rests when they have cost more than it gave.
#[derive(Clone, Debug)]
struct Account {
    /// In seconds.
    credit: f64,
    /// What PCIe would have taken for all of the last layer's misses, and for its own share.
    alone: f64,
    beside: f64,
    /// The decisions that are left of a rest, and the length of the next.
    resting: u32,
    next_rest: u32,
}

impl Account {
    const MOST_CREDIT: f64 = 0.03;
    /// That with which the CPU comes back.
    const TRIAL_CREDIT: f64 = 0.002;
    const RESTS: (u32, u32) = (1 << 10, 1 << 16);

    fn new() -> Self {
        Self { credit: Self::MOST_CREDIT, alone: 0.0, beside: 0.0, resting: 0, next_rest: Self::RESTS.0 }
    }

    fn record(&mut self, time: Duration) {
        self.credit += self.alone - self.beside.max(time.as_secs_f64());
        if self.credit >= Self::MOST_CREDIT {
            (self.credit, self.next_rest) = (Self::MOST_CREDIT, Self::RESTS.0);
        } else if self.credit < 0.0 {
            (self.credit, self.resting) = (Self::TRIAL_CREDIT, self.next_rest);
            self.next_rest = Self::RESTS.1.min(2 * self.next_rest);
        }
    }
}

#[derive(Clone, Debug)]
enum Rule {
    Fixed { share: f64, owed: f64 },
    Measured { pcie: Side, cpu: Side, account: Account },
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
        Self(Rule::Measured { pcie: Side::default(), cpu: Side::default(), account: Account::new() })
    }

    /// Records how long some misses of one layer took to cross PCIe.
    pub fn record_pcie(&mut self, experts: usize, time: Duration) {
        if let Rule::Measured { pcie, .. } = &mut self.0 {
            pcie.record(experts, time);
        }
    }

    /// Records how long the CPU took over its share of the last layer, which was this much work.
    pub fn record_cpu(&mut self, work: usize, time: Duration) {
        if let Rule::Measured { cpu, account, .. } = &mut self.0
            && work > 0
        {
            cpu.record(work, time);
            account.record(time);
        }
    }

    /// Whether the CPU ever takes a share.
    pub fn uses_cpu(&self) -> bool {
        !matches!(self.0, Rule::Fixed { share: 0.0, .. })
    }

    /// How many misses go to the CPU, if each is one unit of work.
    pub(crate) fn cpu_count(&mut self, misses: usize) -> usize {
        self.cpu_count_of(misses, misses, |count| count)
    }

    /// How many misses go to the CPU, which can take the first `most`. `work` is that of so many.
    pub fn cpu_count_of(&mut self, misses: usize, most: usize, work: impl Fn(usize) -> usize) -> usize {
        match &mut self.0 {
            _ if misses == 0 => 0,
            Rule::Fixed { share, owed } => {
                *owed += *share * misses as f64;
                let count = (*owed as usize).min(misses);
                *owed -= count as f64;
                count.min(most)
            }
            Rule::Measured { account: Account { resting: left @ 1.., .. }, .. } => {
                *left -= 1;
                0
            }
            Rule::Measured { pcie, cpu, account } => {
                let time = |count: usize| cpu.time(work(count)).max(pcie.time(misses - count));
                let best = (0..=most).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0);
                // Until the CPU has been timed, it is not trusted with much.
                let trusted = if cpu.time(1) == 0.0 { misses.div_ceil(4) } else { misses };
                let count = best.max(usize::from(cpu.idle >= PATIENCE)).min(most).min(trusted);
                let count = count.min(misses - usize::from(pcie.idle >= PATIENCE));
                cpu.idle = if count == 0 { cpu.idle + 1 } else { 0 };
                pcie.idle = if count == misses { pcie.idle + 1 } else { 0 };
                (account.alone, account.beside) = (pcie.time(misses), pcie.time(misses - count));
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
    fn a_cpu_that_often_stalls_costs_next_to_nothing_and_comes_back_when_it_stops() {
        let mut split = Split::measured();
        let mut microseconds = |layers: u64, stall: u64| {
            let layer = |layer: u64| {
                let count = split.cpu_count(4) as u64;
                let (pcie, cpu) =
                    (40 * (4 - count), 30 * count + if count > 0 && layer.is_multiple_of(10) { stall } else { 0 });
                split.record_pcie(4 - count as usize, Duration::from_micros(pcie));
                split.record_cpu(count as usize, Duration::from_micros(cpu));
                pcie.max(cpu)
            };
            (0..layers).map(layer).sum::<u64>() / layers
        };
        assert!(microseconds(50_000, 3000) <= 161);
        microseconds(70_000, 0);
        assert_eq!(microseconds(1000, 0), 80);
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
