//! How many tokens to draft: the number that gives most tokens a second, by measured acceptance and cost.

use super::cost::{Cost, Step};
use strata_ops::MAX_WINDOW;

const DEPTHS: usize = MAX_WINDOW - 1;

/// The acceptance of a first draft, until it is measured. It weighs as much as one draft.
const PRIOR_ACCEPTANCE: f64 = 0.7;

/// Old results fade by this each step. So drafting that did not pay is tried again, for about 1% of the time.
const FADE: f64 = 0.99;

/// What drafts must promise over plain steps, for each share of the time that goes to misses. Estimates are rough there.
const MARGIN: f64 = 0.08;

/// Steps between tries of a neighbouring number of drafts, once the first few are done.
const PROBE_INTERVAL: usize = 32;

/// The estimates for batches of one number of sequences.
#[derive(Clone)]
pub(crate) struct Pacer {
    /// For each depth, the drafts that came after accepted ones only, and those that were accepted too.
    tried: [f64; DEPTHS],
    accepted: [f64; DEPTHS],
    cost: Cost,
    probes: usize,
    since_probe: f64,
}

impl Pacer {
    pub(crate) fn new() -> Self {
        Self { tried: [0.0; DEPTHS], accepted: [0.0; DEPTHS], cost: Cost::new(), probes: 0, since_probe: 0.0 }
    }

    /// The drafts for the next step. After a prompt, a plain step first shows how the cache stands.
    pub(crate) fn choose(&mut self, most: usize) -> usize {
        let Some(miss_share) = self.cost.miss_share() else { return 0 };
        let (mut best, mut best_rate) = (0, 1.0 + MARGIN * miss_share);
        let (mut acceptance, mut reach, mut tokens) = (PRIOR_ACCEPTANCE, 1.0, 1.0);
        for depth in 0..most {
            // A deeper draft is taken to fare as the one before, until many say otherwise.
            let weight = if depth == 0 { 1.0 } else { 8.0 };
            acceptance = (self.accepted[depth] + weight * acceptance) / (self.tried[depth] + weight);
            reach *= acceptance;
            tokens += reach;
            let rate = tokens / self.cost.relative(depth + 1, miss_share);
            if rate > best_rate {
                (best, best_rate) = (depth + 1, rate);
            }
        }
        // The more of the time goes to misses, the less a probe can find.
        self.since_probe += 1.0 - miss_share;
        if self.since_probe < PROBE_INTERVAL.min(4 + 2 * self.probes) as f64 {
            return best;
        }
        self.since_probe = 0.0;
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

    /// Notes what a step took.
    pub(crate) fn stepped(&mut self, step: Step) {
        self.tried.iter_mut().chain(&mut self.accepted).for_each(|count| *count *= FADE);
        self.cost.learn(step);
    }

    /// Notes that a prompt was read since the last step.
    pub(crate) fn interrupted(&mut self) {
        self.cost.interrupt();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device whose plain step takes 1 if nothing misses.
    #[derive(Clone, Copy, Debug)]
    struct World {
        acceptance: f32,
        draft_cost: f64,
        miss_rate: f64,
        /// What a step in which everything misses adds.
        all_misses: f64,
        /// Whether the CPU computes the misses. Then a step's first ones cost more, and drafts leave the cache staler.
        on_cpu: bool,
    }

    /// Tokens for each unit of time, over many runs of a new pacer through answers of 256 tokens. Times are noisy, the
    /// first step of each size is slow, and where experts miss, their number varies widely, is high after a prompt,
    /// and rises with rejected rows.
    fn simulate(world: World, answers: usize, fixed: Option<usize>) -> f64 {
        const LOOKUPS: f64 = 320.0;
        let (mut rng, mut all_tokens, mut time) = (strata_gguf::Rng::new(1), 0, 0.0);
        for _ in 0..120 / answers {
            let (mut pacer, mut seen) = (Pacer::new(), [false; MAX_WINDOW]);
            for _ in 0..answers {
                pacer.interrupted();
                let (mut tokens, mut polluted, mut stale) = (0, 0.0, 0.0);
                while tokens < 256 {
                    let drafts = fixed.unwrap_or_else(|| pacer.choose(DEPTHS));
                    let accepted = (0..drafts).take_while(|_| rng.uniform() < world.acceptance).count();
                    polluted = 0.9 * polluted + 0.1 * (drafts - accepted) as f64 / (1 + drafts) as f64;
                    let cold = 1.0 + 2.0 * (tokens as f64 / -15.0).exp();
                    let rate = (world.miss_rate * cold * (1.0 + 0.25 * polluted + stale)).min(0.75);
                    stale = 0.7 * stale + if world.on_cpu { 0.3 * 0.1 * drafts as f64 } else { 0.0 };
                    let misses = (0..=drafts).map(|_| rate * LOOKUPS * (0.5 + f64::from(rng.uniform()))).sum::<f64>();
                    let usual = rate * LOOKUPS * (1 + drafts) as f64;
                    let waiting =
                        world.all_misses * if world.on_cpu { 0.4 * usual + 0.6 * misses } else { misses } / LOOKUPS;
                    let seconds = 1.0 + world.draft_cost * drafts as f64 + waiting;
                    let set_up = if std::mem::replace(&mut seen[drafts], true) { 0.0 } else { 2.0 };
                    let seconds = set_up + seconds * f64::from(1.0 + 0.05 * rng.normal());
                    pacer.verified(drafts, accepted);
                    let (cpu_misses, cpu_seconds) = if world.on_cpu { (misses, waiting) } else { (0.0, 0.0) };
                    let lookups = LOOKUPS * (1 + drafts) as f64;
                    pacer.stepped(Step { drafts, seconds, lookups, misses, cpu_misses, cpu_seconds });
                    tokens += 1 + accepted;
                    time += seconds;
                }
                all_tokens += tokens;
            }
        }
        all_tokens as f64 / time
    }

    #[test]
    fn pacing_loses_under_three_percent_to_no_drafts_and_little_to_the_best_window() {
        let tiers = [(0.0, 0.0), (0.06, 7.0), (0.22, 7.0), (0.22, 14.0), (0.22, 2.0), (0.4, 100.0)];
        let tiers = tiers.map(|tier| (tier, false)).into_iter().chain([((0.25, 6.0), true), ((0.08, 6.0), true)]);
        for ((miss_rate, all_misses), on_cpu) in tiers {
            for (acceptance, draft_cost) in [0.0, 0.4, 0.8].into_iter().flat_map(|a| [0.1, 0.35, 0.8].map(|c| (a, c))) {
                let world = World { acceptance, draft_cost, miss_rate, all_misses, on_cpu };
                let fixed: Vec<_> = (0..=DEPTHS).map(|drafts| simulate(world, 20, Some(drafts))).collect();
                let (plain, best) = (fixed[0], fixed.iter().copied().fold(0.0, f64::max));
                let [first, settled] = [1, 20].map(|answers| simulate(world, answers, None));
                assert!(settled > 0.98 * plain && settled > 0.94 * best, "{settled}, {plain}, {best} in {world:?}");
                // The first answer also pays for setting up each size, and for learning what drafts cost.
                let floor = if miss_rate * all_misses > 1.0 { 0.97 } else { 0.91 };
                assert!(first > floor * plain, "{first} and {plain} in {world:?}");
            }
        }
    }
}
