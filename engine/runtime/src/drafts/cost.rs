//! What a step costs, by its number of drafts.
//!
//! ```text
//! seconds = base · growth(drafts) + miss_cost · misses
//! ```
//!
//! Where experts can miss, their number varies too much from step to step for times to be compared as they are. That
//! same variation gives `miss_cost`, by regression. A draft row misses about as many experts as a plain step, whether
//! or not it is accepted, so drafts pay only through the other term. Both are learned from pairs of consecutive steps,
//! so a context that grows or a cache that warms up does not make an old measurement look good.
//!
//! Where the CPU computes a GPU's misses, pairs of steps flatter drafts in two ways, which `terms` and `LATE_MISSES`
//! correct.

use strata_ops::MAX_WINDOW;

/// What a draft adds to a step without misses, until it is measured.
const PRIOR_GROWTH: f64 = 0.3;

/// What a step in which every expert misses adds to one in which none does, until it is measured.
const PRIOR_ALL_MISSES: f64 = 7.0;

/// The misses of a draft row beside a plain step's. Rejected rows also evict experts that are needed again.
const DRAFT_MISSES: f64 = 1.1;

/// What a draft row adds to that if the CPU takes every miss. An expert then reaches VRAM some steps after it was first
/// wanted, and longer steps pass more tokens meanwhile. Measured on the stand-in in 7 GiB.
const LATE_MISSES: f64 = 0.3;

/// One measured step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) drafts: usize,
    pub(crate) seconds: f64,
    /// The experts that it asked for, and those of them that the fastest tier lacked.
    pub(crate) lookups: f64,
    pub(crate) misses: f64,
    /// The misses that the CPU computed for a GPU, and the time that they took.
    pub(crate) cpu_misses: f64,
    pub(crate) cpu_seconds: f64,
}

/// Means over the last few steps.
#[derive(Clone, Copy)]
struct Recent {
    /// Seconds and misses, divided by the growth of their steps.
    seconds: f64,
    misses: f64,
    cpu_seconds: f64,
    cpu_misses: f64,
    /// What plain steps would have had.
    plain_lookups: f64,
    plain_misses: f64,
}

#[derive(Clone)]
pub(super) struct Cost {
    /// The logarithm of what each further draft multiplies the growth by, and how often it was measured.
    increments: [(f64, u32); MAX_WINDOW - 1],
    /// Fading sums of `Δmisses · Δseconds` and of `Δmisses²`, between steps of the same size.
    regression: [f64; 2],
    recent: Option<Recent>,
    previous: Option<Step>,
    /// The first step of each size sets up kernels, and says nothing.
    warm: [bool; MAX_WINDOW],
}

fn miss_growth(drafts: usize) -> f64 {
    1.0 + DRAFT_MISSES * drafts as f64
}

impl Cost {
    pub(super) fn new() -> Self {
        let growth = |drafts: usize| 1.0 + PRIOR_GROWTH * drafts as f64;
        let increments = std::array::from_fn(|depth| ((growth(depth + 1) / growth(depth)).ln(), 0));
        Self { increments, regression: [0.0; 2], recent: None, previous: None, warm: [false; MAX_WINDOW] }
    }

    fn growth(&self, drafts: usize) -> f64 {
        self.increments[..drafts].iter().map(|increment| increment.0).sum::<f64>().exp()
    }

    /// `base` and `miss_cost`.
    fn terms(&self, recent: Recent) -> (f64, f64) {
        if recent.misses < 0.01 {
            return (recent.seconds, 0.0);
        }
        // The prior weighs as much as a few pairs of steps.
        let prior = recent.seconds / (recent.plain_lookups / PRIOR_ALL_MISSES + recent.misses);
        let weight = (0.5 * recent.plain_misses).powi(2) + 25.0;
        let miss_cost = (self.regression[0] + weight * prior) / (self.regression[1] + weight);
        // The CPU's first miss in a layer costs more than the next, so the slope is below what misses take in all.
        let miss_cost =
            miss_cost.max(recent.cpu_seconds / recent.misses).clamp(0.0, 0.98 * recent.seconds / recent.misses);
        (recent.seconds - miss_cost * recent.misses, miss_cost)
    }

    /// The share of a plain step's time that goes to misses, once a step has been measured.
    pub(super) fn miss_share(&self) -> Option<f64> {
        let recent = self.recent?;
        let (base, miss_cost) = self.terms(recent);
        Some(1.0 - base / (base + miss_cost * recent.plain_misses))
    }

    /// The time of a step with drafts, where a plain one takes 1.
    pub(super) fn relative(&self, drafts: usize, miss_share: f64) -> f64 {
        let on_cpu = self.recent.map_or(0.0, |recent| recent.cpu_misses / recent.misses.max(0.01));
        let late = LATE_MISSES * strata_ops::experts::stale_misses(on_cpu, 1.0 - on_cpu) * drafts as f64;
        (1.0 - miss_share) * self.growth(drafts) + miss_share * (miss_growth(drafts) + late)
    }

    pub(super) fn learn(&mut self, mut step: Step) {
        let previous = self.previous.take();
        if !std::mem::replace(&mut self.warm[step.drafts], true) || step.seconds <= 0.0 {
            return;
        }
        if let (Some(recent), Some(previous)) = (self.recent, previous) {
            let (base, miss_cost) = self.terms(recent);
            let expected = |step: Step| base * self.growth(step.drafts) + miss_cost * step.misses;
            // One step that the system held up must not undo many measurements.
            step.seconds = step.seconds.min(2.0 * expected(step));
            let (few, many) = if previous.drafts < step.drafts { (previous, step) } else { (step, previous) };
            let error = (many.seconds / expected(many) / (few.seconds / expected(few))).ln().clamp(-0.4, 0.4);
            for (increment, samples) in &mut self.increments[few.drafts..many.drafts] {
                *samples = (*samples + 1).min(12);
                *increment =
                    (*increment + error / (many.drafts - few.drafts) as f64 / f64::from(*samples + 1)).max(0.01);
            }
            if few.drafts == many.drafts {
                let (misses, seconds) = (many.misses - few.misses, many.seconds - few.seconds);
                let [product, square] = self.regression.map(|sum| 0.98 * sum);
                self.regression = [product + misses * seconds, square + misses * misses];
            }
        }
        let growth = self.growth(step.drafts);
        let mean = |old: fn(Recent) -> f64, new: f64| self.recent.map_or(new, |recent| 0.9 * old(recent) + 0.1 * new);
        self.recent = Some(Recent {
            seconds: mean(|recent| recent.seconds, step.seconds / growth),
            misses: mean(|recent| recent.misses, step.misses / growth),
            cpu_seconds: mean(|recent| recent.cpu_seconds, step.cpu_seconds / growth),
            cpu_misses: mean(|recent| recent.cpu_misses, step.cpu_misses / growth),
            plain_lookups: mean(|recent| recent.plain_lookups, step.lookups / (1 + step.drafts) as f64),
            plain_misses: mean(|recent| recent.plain_misses, step.misses / miss_growth(step.drafts)),
        });
        self.previous = Some(step);
    }

    /// Forgets what a prompt makes untrue: the level of times, and the state of the cache.
    pub(super) fn interrupt(&mut self) {
        (self.recent, self.previous) = (None, None);
    }
}
