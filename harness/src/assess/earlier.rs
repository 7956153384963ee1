//! Judges a finished run against an earlier one, for `compare`.

use super::figures::Measured;
use super::{Assessment, CheckResult, Comparison, LEVEL};
use crate::evidence::Run;
use crate::experiment::{Arm, Experiment, Kind};
use crate::metric::Metric;
use crate::oracle::{self, Outcome};
use crate::stats;
use serde::{Deserialize, Serialize};

/// The run that another is compared with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Earlier {
    pub experiment: Experiment,
    pub runs: Vec<Run>,
    /// Whether the later run must give its tokens.
    pub same_tokens: bool,
}

/// An arm, and the shard that has it.
type Side<'a> = (&'a Arm, &'a Measured<'a>);

fn side<'a>(shards: &'a [Measured<'a>], arm: &str) -> Option<Side<'a>> {
    let shard = shards.iter().find(|shard| shard.run.covers(arm))?;
    Some((shard.experiment.arm(arm)?, shard))
}

/// The comparisons, checks and failures that the earlier run adds to the later one's own.
pub fn judge(experiment: &Experiment, shards: &[Measured], earlier: &Earlier) -> Assessment {
    let base: Vec<_> = earlier.runs.iter().map(|run| Measured::new(&earlier.experiment, run)).collect();
    let ran = |(arm, shard): &Side| !shard.run.stops.contains_key(&arm.name);
    let mut added = Assessment::default();
    for ours in experiment.arms.iter().filter_map(|arm| side(shards, &arm.name)) {
        match side(&base, &ours.0.name).filter(ran) {
            Some(_) if !ran(&ours) => {
                added.failures.push(format!("`{}` ran in the base, and no longer does", ours.0.name))
            }
            Some(theirs) => {
                added.comparisons.extend(comparisons(ours, theirs, "base"));
                added.checks.extend(earlier.same_tokens.then(|| unchanged(ours, theirs)));
            }
            None => {
                if let Some(baseline) = ours.0.baseline.as_ref().and_then(|name| side(shards, name)).filter(ran) {
                    added.comparisons.extend(comparisons(ours, baseline, &baseline.0.name));
                }
            }
        }
    }
    added.count_failed_verdicts();
    added
}

fn comparisons(ours: Side, theirs: Side, against: &str) -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    for (&metric, &tolerance) in &ours.1.experiment.tolerances {
        let [a, b] = [ours, theirs].map(|(arm, shard)| shard.values(&arm.name, metric));
        let [ours_waits, theirs_waits] = [ours, theirs].map(|(arm, shard)| shard.run.counts_the_wait(arm));
        if !a.is_empty() || !b.is_empty() {
            let ratio = stats::unpaired_ratio(&a[..a.len().min(100)], &b[..b.len().min(100)], LEVEL);
            // Speeds that were measured in two ways have no ratio.
            let ratio = ratio.filter(|_| metric != Metric::Prefill || ours_waits == theirs_waits);
            comparisons.push(Comparison::new(metric, [&ours.0.name, against], [&a, &b], ratio, LEVEL, tolerance));
        }
    }
    comparisons
}

fn unchanged((arm, ours): Side, (_, theirs): Side) -> CheckResult {
    let (same, all) =
        oracle::same_outputs(ours.run.samples_of(&arm.name), &theirs.run.samples_of(&arm.name).collect::<Vec<_>>());
    CheckResult {
        oracle: Kind::Exact,
        arms: vec![arm.name.clone()],
        against: Some("base".to_owned()),
        outcome: if all > 0 { Outcome::of(same == all) } else { Outcome::NoReference },
        detail: format!("{same} of {all} timed samples have the same tokens"),
    }
}
