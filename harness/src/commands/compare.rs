//! `strata-bench compare`.

use super::gate::Leniency;
use crate::assess::{self, Assessment, Change, CheckResult, Comparison, LEVEL};
use crate::console::note;
use crate::error::refuse;
use crate::evidence::Run;
use crate::experiment::Arm;
use crate::host::files;
use crate::oracle::{self, Kind, Outcome};
use crate::report::{self, Report, document};
use crate::stats;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The earlier run
    base: PathBuf,
    /// The run to judge
    head: PathBuf,
    /// The folder for summary.md and junit.xml
    #[arg(short, long, value_name = "DIR", default_value = "out/compare")]
    out: PathBuf,
    #[command(flatten)]
    leniency: Leniency,
}

/// An arm, and the run that has it.
type Side<'a> = (&'a Arm, &'a Run);

fn side<'a>(report: &'a Report, arm: &str) -> Option<Side<'a>> {
    report.experiment.arm(arm).zip(report.run_of(arm))
}

pub fn compare(args: &Args) -> Result<bool> {
    let (base, head) = (Report::read(&args.base)?, Report::read(&args.head)?);
    if args.out.join(report::FILE).exists() {
        refuse!("{} holds a finished run; choose another --out", args.out.display());
    }
    // The verdict must not rest on what a report says of itself.
    let mut assessment = assess::assess(&head.experiment, &head.runs);
    let mut added = Assessment::default();
    let mut shared = 0;
    for ours in assessment.results.iter().filter_map(|result| side(&head, &result.arm)) {
        let theirs = side(&base, &ours.0.name);
        if let Some(difference) = theirs.and_then(|theirs| difference(theirs, ours)) {
            refuse!("the runs cannot be compared: in `{}` {difference}", ours.0.name);
        }
        shared += usize::from(theirs.is_some());
        let ran = |(arm, run): &Side| !run.stops.contains_key(&arm.name);
        match theirs.filter(ran) {
            Some(_) if !ran(&ours) => {
                added.failures.push(format!("`{}` ran in the base, and no longer does", ours.0.name))
            }
            Some(theirs) => {
                judge(&head, ours, theirs, "base", &mut added);
                added.checks.extend((!args.leniency.allow_changed_tokens).then(|| unchanged(ours, theirs)));
            }
            None => {
                let baseline = ours.0.baseline.as_ref().and_then(|name| side(&head, name)).filter(ran);
                baseline.into_iter().for_each(|baseline| judge(&head, ours, baseline, &baseline.0.name, &mut added));
            }
        }
    }
    if shared == 0 {
        let names =
            |report: &Report| report.experiment.arms.iter().map(|arm| &*arm.name).collect::<Vec<_>>().join("; ");
        refuse!(
            "the runs cannot be compared: their arms differ. One has {}, and the other {}",
            names(&base),
            names(&head)
        );
    }
    added.count_failed_verdicts();
    assessment.failures.extend(added.failures);
    assessment.checks.extend(added.checks);
    assessment.comparisons = added.comparisons;

    let mut report = Report { assessment, ..head };
    for run in &mut report.runs {
        let build = base.runs.first().and_then(|run| run.provenance.programs.get("head"));
        run.provenance.programs.extend(build.map(|build| ("base".to_owned(), build.clone())));
    }
    files::write_together(&report.verdict_files().map(|(name, text)| (args.out.join(name), text)))?;
    document::print(&report.brief());
    if report.assessment.has(Change::Inconclusive) {
        note!("To settle what is inconclusive, run both sides with more repeats (at least 4), or use `gate`.");
    }
    note!("For a pull request, paste {}", args.out.join(report::SUMMARY).display());
    Ok(args.leniency.accepts(&report.assessment))
}

/// What makes the two sides unlike, apart from the program and its options.
fn difference(base: Side, head: Side) -> Option<String> {
    let facts = |(arm, run): Side| {
        let digest = run.provenance.models.get(&arm.model).map(|model| model.digest.clone()).unwrap_or_default();
        let mut facts = vec![("model".to_owned(), digest), ("machine".to_owned(), run.provenance.machine.to_string())];
        if let Ok(serde_json::Value::Object(workload)) = serde_json::to_value(&arm.workload) {
            // A file may have moved; the prompts' hashes show whether its text is the same.
            let keys = workload.into_iter().filter(|(key, _)| key != "file");
            facts.extend(keys.map(|(key, value)| (format!("workload's {key}"), value.to_string())));
        }
        facts.extend(
            run.samples_of(&arm.name).take(1).map(|sample| ("workload's prompt".to_owned(), sample.prompt.clone())),
        );
        facts
    };
    let ((what, theirs), (_, ours)) = facts(base).into_iter().zip(facts(head)).find(|(theirs, ours)| theirs != ours)?;
    Some(format!("the {what} differs: {theirs} against {ours}"))
}

fn judge(head: &Report, ours: Side, theirs: Side, against: &str, added: &mut Assessment) {
    for (&metric, &tolerance) in &head.experiment.tolerances {
        let [a, b] = [ours, theirs].map(|(arm, run)| run.values(&arm.name, metric));
        if !a.is_empty() || !b.is_empty() {
            let ratio = stats::unpaired_ratio(&a[..a.len().min(100)], &b[..b.len().min(100)], LEVEL);
            added.comparisons.push(Comparison::new(metric, [&ours.0.name, against], [&a, &b], ratio, LEVEL, tolerance));
        }
    }
}

fn unchanged((arm, ours): Side, (_, theirs): Side) -> CheckResult {
    let (same, all) =
        oracle::same_outputs(ours.samples_of(&arm.name), &theirs.samples_of(&arm.name).collect::<Vec<_>>());
    CheckResult {
        oracle: Kind::Exact,
        arms: vec![arm.name.clone()],
        against: Some("base".to_owned()),
        outcome: Outcome::of(same == all),
        detail: format!("{same} of {all} timed samples have the same tokens"),
    }
}
