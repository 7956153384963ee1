//! How many tokens to draft: the number that gives most tokens a second, by measured acceptance and cost.

use strata_ops::MAX_WINDOW;

const DEPTHS: usize = MAX_WINDOW - 1;

/// The acceptance of a first draft, until it is measured. It weighs as much as one draft.
const PRIOR_ACCEPTANCE: f64 = 0.65;

/// Old results fade by this each step. So drafting that did not pay is tried again, for about 1% of the time.
const FADE: f64 = 0.99;

/// Steps between tries of a neighbouring number of drafts, once the first few are done.
const PROBE_INTERVAL: usize = 32;

/// The estimates for batches of one number of sequences.
///
/// Costs are learned only from the ratio of two consecutive steps, so a context that grows or a cache that warms up
/// does not make an old measurement look good.
#[derive(Clone)]
pub(crate) struct Pacer {
    /// For each depth, the drafts that came after accepted ones only, and those that were accepted too.
    tried: [f64; DEPTHS],
    accepted: [f64; DEPTHS],
    /// The logarithm of what each further draft multiplies a step's time by, and how often it was measured.
    costs: [(f64, u32); DEPTHS],
    /// The first step of each size sets up kernels, and says nothing.
    warm: [bool; MAX_WINDOW],
    previous: Option<(usize, f64)>,
    probes: usize,
    since_probe: usize,
}

impl Pacer {
    /// `draft_cost` is a guess at what a draft adds to a plain step, as a share of it.
    pub(crate) fn new(draft_cost: f64) -> Self {
        let time = |drafts: usize| 1.0 + draft_cost * drafts as f64;
        Self {
            tried: [0.0; DEPTHS],
            accepted: [0.0; DEPTHS],
            costs: std::array::from_fn(|depth| ((time(depth + 1) / time(depth)).ln(), 0)),
            warm: [false; MAX_WINDOW],
            previous: None,
            probes: 0,
            since_probe: 0,
        }
    }

    /// The drafts for the next step.
    pub(crate) fn choose(&mut self, most: usize) -> usize {
        let (mut best, mut best_rate) = (0, 1.0);
        let (mut acceptance, mut reach, mut tokens, mut cost) = (PRIOR_ACCEPTANCE, 1.0, 1.0, 0.0);
        for depth in 0..most {
            acceptance = (self.accepted[depth] + acceptance) / (self.tried[depth] + 1.0);
            reach *= acceptance;
            tokens += reach;
            cost += self.costs[depth].0;
            if tokens / f64::exp(cost) > best_rate {
                (best, best_rate) = (depth + 1, tokens / f64::exp(cost));
            }
        }
        self.since_probe += 1;
        if self.since_probe < PROBE_INTERVAL.min(4 + 2 * self.probes) {
            return best;
        }
        self.since_probe = 0;
        self.probes += 1;
        match self.probes % 4 {
            0 => 0,
            2 => best.saturating_sub(1),
            _ => most.min(best + 1),
        }
    }

    /// Notes how one sequence's drafts fared.
    pub(crate) fn verified(&mut self, drafts: usize, accepted: usize) {
        self.tried[..drafts.min(accepted + 1)].iter_mut().for_each(|count| *count += 1.0);
        self.accepted[..accepted].iter_mut().for_each(|count| *count += 1.0);
    }

    /// Notes the time of a step.
    pub(crate) fn stepped(&mut self, drafts: usize, seconds: f64) {
        self.tried.iter_mut().chain(&mut self.accepted).for_each(|count| *count *= FADE);
        let warm = std::mem::replace(&mut self.warm[drafts], true);
        let now = (warm && seconds > 0.0).then_some((drafts, seconds));
        let (Some(before), Some(now)) = (std::mem::replace(&mut self.previous, now), now) else { return };
        let (few, many) = if before.0 < now.0 { (before, now) } else { (now, before) };
        let costs = &mut self.costs[few.0..many.0];
        let error = (many.1 / few.1).ln() - costs.iter().map(|cost| cost.0).sum::<f64>();
        // One step that the system held up must not undo many measurements.
        let share = error.clamp(-0.4, 0.4) / costs.len() as f64;
        for (cost, samples) in costs {
            *samples = (*samples + 1).min(12);
            *cost = (*cost + share / f64::from(*samples + 1)).max(0.01);
        }
    }

    /// Notes that other work came after the last step, so that the next is not compared with it.
    pub(crate) fn interrupted(&mut self) {
        self.previous = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens for each unit of time, where steps are noisy and slow down as the run goes on.
    fn simulate(acceptance: f32, draft_cost: f64, fixed: Option<usize>) -> f64 {
        let (mut pacer, mut rng) = (Pacer::new(0.25), strata_gguf::Rng::new(1));
        let (mut tokens, mut time) = (0, 0.0);
        for step in 0..20_000 {
            let drafts = fixed.unwrap_or_else(|| pacer.choose(DEPTHS));
            let accepted = (0..drafts).take_while(|_| rng.uniform() < acceptance).count();
            let cost = 1.0 + draft_cost * drafts as f64;
            pacer.verified(drafts, accepted);
            pacer.stepped(drafts, cost * (1.0 + f64::from(step) / 5000.0) * f64::from(1.0 + 0.1 * rng.normal()));
            tokens += 1 + accepted;
            time += cost;
        }
        tokens as f64 / time
    }

    #[test]
    fn pacing_loses_under_three_percent_to_no_drafts_and_little_to_the_best_window() {
        for acceptance in [0.0, 0.3, 0.72, 0.95] {
            for draft_cost in [0.05, 0.2, 0.5, 1.0] {
                let paced = simulate(acceptance, draft_cost, None);
                let best =
                    (0..=DEPTHS).map(|drafts| simulate(acceptance, draft_cost, Some(drafts))).fold(0.0, f64::max);
                assert!(paced > 0.97 && paced > 0.94 * best, "{paced} of {best} at {acceptance} and {draft_cost}");
            }
        }
    }
}
