//! `strata-bench compare`.

use super::gate::Leniency;
use super::{destination, verify};
use crate::assess::{Change, Earlier};
use crate::console::note;
use crate::error::refuse;
use crate::evidence::Run;
use crate::experiment::Arm;
use crate::host::files;
use crate::report::{self, Report};
use anyhow::Result;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// The earlier run
    #[arg(value_parser = files::path_argument())]
    base: PathBuf,
    /// The run to judge
    #[arg(value_parser = files::path_argument())]
    head: PathBuf,
    /// The folder for the report, with summary.md and junit.xml
    #[arg(short, long, value_name = "DIR", default_value = "out/compare", value_parser = files::path_argument())]
    out: PathBuf,
    /// Replace the report's files in that folder, whoever wrote them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    leniency: Leniency,
}

/// An arm, and the run that has it.
type Side<'a> = (&'a Arm, &'a Run);

fn side<'a>(report: &'a Report, arm: &str) -> Option<Side<'a>> {
    report.experiment.arm(arm).zip(report.run_of(arm))
}

pub fn compare(args: &Args) -> Result<bool> {
    let (base, mut head) = (Report::read(&args.base)?, Report::read(&args.head)?);
    check_alike(&base, &head)?;
    for run in &mut head.runs {
        let build = base.runs.first().and_then(|run| run.provenance.programs.get("head"));
        run.provenance.programs.extend(build.map(|build| ("base".to_owned(), build.clone())));
    }
    let same_tokens = !args.leniency.allow_changed_tokens;
    // The verdict must not rest on what a report says of itself.
    let earlier = Some(Earlier { experiment: base.experiment, runs: base.runs, same_tokens });
    let report = Report { earlier, ..head }.recomputed();
    if !args.force {
        check_room(&report, &args.out)?;
    }
    report.write(&args.out)?;
    report.print();
    if report.assessment.has(Change::Inconclusive) {
        note!("To settle what is inconclusive, run both sides with more repeats (at least 4), or use `gate`.");
    }
    note!("For a pull request, paste {}", args.out.join(report::SUMMARY).display());
    Ok(args.leniency.accepts(&report.assessment))
}

/// A comparison that was not edited holds nobody's work, so the next one takes its place. All else is refused.
fn check_room(report: &Report, folder: &Path) -> Result<()> {
    let adds_up = |old: &Report| verify::problems(old, folder).is_ok_and(|problems| problems.is_empty());
    let Some(old) = Report::read(folder).ok().filter(|old| old.earlier.is_some() && adds_up(old)) else {
        return destination::check_no_run(folder);
    };
    let (old, new) = (old.files()?, report.files()?);
    let added = new.iter().map(|(name, _)| &**name).filter(|name| old.iter().all(|(known, _)| known != name));
    destination::check_free(folder, &added.collect::<Vec<_>>())
}

fn check_alike(base: &Report, head: &Report) -> Result<()> {
    let both = |arm: &Arm| side(base, &arm.name).zip(side(head, &arm.name));
    let shared: Vec<_> = head.experiment.arms.iter().filter_map(both).collect();
    if shared.is_empty() {
        let [base, head] = [base, head]
            .map(|report| report.experiment.arms.iter().map(|arm| &*arm.name).collect::<Vec<_>>().join("; "));
        refuse!("the runs cannot be compared: their arms differ. One has {base}, and the other {head}");
    }
    for (theirs, ours) in shared {
        if let Some(difference) = difference(theirs, ours) {
            refuse!("the runs cannot be compared: in `{}` {difference}", ours.0.name);
        }
    }
    Ok(())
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
        facts.extend(run.samples_of(&arm.name).map(|sample| ("workload's prompt".to_owned(), sample.prompt.clone())));
        facts
    };
    let ((what, theirs), (_, ours)) = facts(base).into_iter().zip(facts(head)).find(|(theirs, ours)| theirs != ours)?;
    Some(format!("the {what} differs: {theirs} against {ours}"))
}
