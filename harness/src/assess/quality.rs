//! Turns what quality oracles found into figures with intervals: for each text, and over all of an arm's texts.

use crate::evidence::{Finding, Quality, Run};
use crate::experiment::{Arm, Experiment, Oracle};
use crate::metric::{Figures, Metric};
use crate::stats::Estimate;
use crate::stats::batches::{self, Batch};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// One arm on one text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextResult {
    pub arm: String,
    pub text: String,
    pub prompt_tokens: usize,
    /// The arm that it was compared with. One that others answer to names itself.
    pub against: Option<String>,
    pub positions: usize,
    pub figures: Figures,
}

/// What one oracle found in an arm, and in the arm that it was compared with.
struct Scores<'a> {
    oracle: &'a Oracle,
    ours: &'a Quality,
    theirs: Option<(&'a str, &'a Quality)>,
}

impl Scores<'_> {
    fn against(&self) -> Option<&str> {
        self.theirs.map(|(name, _)| name)
    }

    fn has_the_text_of(&self, other: &Self) -> bool {
        let text = |Self { oracle, .. }: &Self| (oracle.text_name(), oracle.prompts, oracle.prompt_tokens, oracle.seed);
        text(self) == text(other)
    }
}

/// The scores of each arm of a run.
pub struct Qualities<'a>(HashMap<&'a str, Vec<Scores<'a>>>);

impl<'a> Qualities<'a> {
    pub fn new(experiment: &'a Experiment, run: &'a Run) -> Self {
        let mut arms: HashMap<&str, Vec<Scores>> = HashMap::new();
        let mut add = |arm: &'a str, scores: Scores<'a>| {
            let known = arms.entry(arm).or_default();
            // Oracles that differ only in their bounds find the same, and a comparison says more than none.
            known.retain(|other| !(other.has_the_text_of(&scores) && other.theirs.is_none()));
            let adds_nothing = |other: &Scores| scores.theirs.is_none() || other.against() == scores.against();
            if !known.iter().any(|other| other.has_the_text_of(&scores) && adds_nothing(other)) {
                known.push(scores);
            }
        };
        for check in experiment.checks.iter().filter(|check| run.covers(&check.arm)) {
            let found = |name: &'a str| match run.finding(check.oracle, experiment.arm(name)?.setup) {
                Some(Finding::Quality(quality)) => Some((name, quality)),
                _ => None,
            };
            let Some((oracle, (arm, ours))) = experiment.oracles.get(check.oracle).zip(found(&check.arm)) else {
                continue;
            };
            let other = check.against.arm().and_then(|name| found(name));
            let theirs = other.filter(|_| ours.is_compared());
            add(arm, Scores { oracle, ours, theirs });
            if let Some((name, ours)) = other {
                add(name, Scores { oracle, ours, theirs });
            }
        }
        Self(arms)
    }

    fn of(&self, arm: &Arm) -> &[Scores<'a>] {
        self.0.get(&*arm.name).map_or(&[], Vec::as_slice)
    }

    pub fn by_text(&self, arm: &Arm) -> impl Iterator<Item = TextResult> {
        self.of(arm).iter().map(|scores| TextResult {
            arm: arm.name.clone(),
            text: scores.oracle.text_name(),
            prompt_tokens: scores.oracle.prompt_tokens,
            against: scores.against().map(str::to_owned),
            positions: scores.ours.positions(),
            figures: figures(&arm.name, &[scores]),
        })
    }

    /// Over all the texts on which the arm was compared with one other arm: the first, if there are several.
    pub fn overall(&self, arm: &Arm) -> Figures {
        let all = self.of(arm);
        let first = all.iter().find(|scores| scores.against().is_some_and(|other| other != arm.name)).or(all.first());
        let against = first.and_then(Scores::against);
        figures(&arm.name, &all.iter().filter(|scores| scores.against() == against).collect::<Vec<_>>())
    }
}

fn figures(arm: &str, texts: &[&Scores]) -> Figures {
    let stretches = || texts.iter().flat_map(|scores| &scores.ours.stretches);
    let all = |figure| texts.iter().flat_map(|scores| scores.ours.batches(figure)).collect::<Vec<_>>();
    let perplexity = (Metric::Perplexity, batches::geometric_mean(&all(|stretch| Some(stretch.surprise))));
    let compared = if texts.first().and_then(|scores| scores.against()) == Some(arm) {
        [0.0, 0.0, 1.0, 1.0].map(|value| Some(Estimate::point(value)))
    } else {
        let tails: Vec<_> = stretches().map(|stretch| &stretch.each_kl[..]).collect();
        // Both arms read the same stretches, so their differences are far steadier than either's own figure.
        let theirs = texts.iter().filter_map(|scores| scores.theirs).flat_map(|(_, theirs)| &theirs.stretches);
        let rises: Vec<Batch> =
            stretches().zip(theirs).map(|(ours, theirs)| (ours.positions, ours.surprise - theirs.surprise)).collect();
        [
            batches::positive_mean(&all(|stretch| stretch.kl)),
            batches::tail(&tails, 0.99),
            batches::share(&all(|stretch| stretch.top1)),
            batches::geometric_mean(&rises),
        ]
    };
    let compared = [Metric::KlMean, Metric::KlTail, Metric::Top1, Metric::PerplexityRatio].into_iter().zip(compared);
    compared.chain([perplexity]).filter_map(|(metric, figure)| Some((metric, figure?))).collect()
}
