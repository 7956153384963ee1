//! What a bisection looks for.

use crate::assess::Change;
use crate::experiment::{Against, Experiment, Kind, Program};
use crate::manifest::TOLERANCE;
use crate::metric::Metric;
use crate::oracle::Outcome;
use crate::report::Report;
use std::fmt::{self, Display, Formatter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symptom {
    /// An arm fails, or is refused although the base runs it.
    Stop,
    Oracle(Kind),
    /// A regression, or a broken bound.
    Metric(Metric),
}

impl Display for Symptom {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Stop => write!(f, "an arm that no longer runs"),
            Self::Oracle(kind) => write!(f, "a failure of the {kind} oracle"),
            Self::Metric(metric) => write!(f, "a regression in {}", metric.name()),
        }
    }
}

impl Symptom {
    /// Those of a gate, the gravest first. Tokens change on purpose now and then, so the exact oracle comes last.
    pub fn all_in(report: &Report) -> Vec<Self> {
        let oracles = [Kind::Truth, Kind::Reference, Kind::Invariance, Kind::Quality, Kind::Task].map(Self::Oracle);
        // A count has no noise, so it is the surer guide.
        let metrics =
            [false, true].into_iter().flat_map(|noisy| Metric::ALL.iter().filter(move |it| it.is_noisy() == noisy));
        let all = [Self::Stop].into_iter().chain(oracles).chain(metrics.copied().map(Self::Metric));
        all.chain([Self::Oracle(Kind::Exact)]).filter(|symptom| symptom.shows_in(report) == Some(true)).collect()
    }

    /// Whether a gate shows it, if the gate can tell.
    pub fn shows_in(self, Report { experiment, assessment, .. }: &Report) -> Option<bool> {
        let stop = |arm: &str| assessment.results.iter().find(|result| result.arm == arm)?.stop.as_ref();
        let mut heads = experiment.arms.iter().filter(|arm| arm.program == Program::Head);
        let has_stopped = heads.any(|arm| stop(&arm.name).is_some() && arm.base.as_deref().and_then(stop).is_none());
        let failed = |outcome: Outcome| (outcome != Outcome::NoReference).then_some(outcome == Outcome::Fail);
        let verdicts: Vec<_> = match self {
            Self::Stop => return Some(has_stopped),
            Self::Oracle(kind) => {
                let checks = assessment.checks.iter().filter(|check| check.oracle == kind);
                let ran = checks.filter(|check| check.arms.iter().all(|arm| stop(arm).is_none()));
                ran.filter_map(|check| failed(check.outcome)).map(Some).collect()
            }
            Self::Metric(metric) => {
                let bounds = assessment.bounds.iter().filter(|it| it.metric == metric && stop(&it.arm).is_none());
                let changes = assessment.comparisons.iter().filter(|it| it.metric == metric).map(|it| it.change);
                let changes =
                    changes.map(|change| (change != Change::Inconclusive).then_some(change == Change::Regressed));
                bounds.filter_map(|bound| failed(bound.outcome)).map(Some).chain(changes).collect()
            }
        };
        let is_clear = !has_stopped && !verdicts.is_empty() && !verdicts.contains(&None);
        if verdicts.contains(&Some(true)) { Some(true) } else { is_clear.then_some(false) }
    }

    /// The experiment without what cannot show it. Another regression would end the gate's rounds too soon.
    pub fn narrowed(self, whole: &Experiment) -> Experiment {
        let checks = whole.checks.iter().filter(|check| self == Self::Oracle(whole.oracles[check.oracle].kind));
        let mut part = whole.clone();
        if self != Self::Stop {
            part.checks = checks.cloned().collect();
        }
        part.bounds.retain(|bound| self == Self::Metric(bound.metric));
        part.tolerances.retain(|&metric, _| self == Self::Metric(metric));
        match self {
            Self::Metric(metric) if part.bounds.is_empty() => drop(part.tolerances.entry(metric).or_insert(TOLERANCE)),
            Self::Oracle(_) => (part.schedule.repeats, part.schedule.samples_per_load) = (1, 1),
            _ => {}
        }
        part
    }

    /// What could show it in the good commit, which cannot differ from itself.
    pub fn on_its_own(self, whole: &Experiment) -> Experiment {
        let mut part = self.narrowed(whole);
        part.tolerances.clear();
        let is_base = |against: &Against| {
            against.arm().and_then(|name| whole.arm(name)).is_some_and(|arm| arm.program == Program::Base)
        };
        part.checks = part.checks.iter().filter(|check| !is_base(&check.against)).cloned().collect();
        if part.bounds.is_empty() {
            (part.schedule.repeats, part.schedule.samples_per_load) = (1, 1);
        }
        part
    }
}
