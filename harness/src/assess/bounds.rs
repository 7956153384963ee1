//! Holds an arm to the limits of a `[[gate]]`.

use super::figures::{Measured, fold};
use crate::experiment::Bound;
use crate::format::number;
use crate::metric::Metric;
use crate::oracle::Outcome;
use crate::stats::Estimate;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoundResult {
    pub metric: Metric,
    pub arm: String,
    pub outcome: Outcome,
    pub detail: String,
}

pub fn judge(run: &Measured, Bound { metric, arm, against, limits }: &Bound) -> BoundResult {
    let within = |value: Option<Estimate>, least: Option<f64>, most: Option<f64>, of: String| {
        let limits = [("at least", least), ("at most", most)];
        let limits: Vec<_> =
            limits.iter().filter_map(|(words, limit)| Some(format!("{words} {}", (*limit)?))).collect();
        let value = value.map(|estimate| estimate.value);
        let holds = value.is_some_and(|x| least.is_none_or(|least| x >= least) && most.is_none_or(|most| x <= most));
        let shown = value.map_or("not measured".to_owned(), |value| number(value) + &of);
        (!limits.is_empty()).then(|| (Outcome::of(holds), format!("{shown}, must be {}", limits.join(" and "))))
    };
    let absolute = within(fold(*metric, &run.values(arm, *metric)), limits.min, limits.max, String::new());
    let relative = match against {
        Some(other) if limits.is_relative() && run.values(other, *metric).is_empty() => {
            Some((Outcome::of(false), format!("it was not measured in `{other}`, the arm to compare with")))
        }
        Some(other) => {
            within(run.ratio(*metric, [arm, other]), limits.min_ratio, limits.max_ratio, format!(" of `{other}`"))
        }
        None => limits.is_relative().then(|| (Outcome::NoReference, "there is no arm to compare it with".to_owned())),
    };
    let (outcomes, details): (Vec<_>, Vec<_>) = absolute.into_iter().chain(relative).unzip();
    let outcome = outcomes.into_iter().max().unwrap_or(Outcome::NoReference);
    BoundResult { metric: *metric, arm: arm.clone(), outcome, detail: details.join("; ") }
}
