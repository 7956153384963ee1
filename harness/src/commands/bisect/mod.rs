//! `strata-bench bisect`: drives `git bisect` with the gate.
//!
//! The bisection runs in a clone that shares the repository's objects, so it disturbs none of the user's own. Each step
//! is a gate against the good commit, with a folder of its own. A resumed search starts over, and finds its verdicts there.

mod symptom;

use super::destination::{Destination, check_free};
use super::run;
use crate::console::{note, say};
use crate::error::{BadInput, refuse};
use crate::experiment::{Experiment, Kind};
use crate::format::plain;
use crate::host::files;
use crate::manifest::{self, Builds};
use crate::metric::Metric;
use crate::programs::Programs;
use crate::report::{self, Report};
use crate::revisions::{self, git};
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use symptom::Symptom;

/// Has a line for each verdict.
const LOG: &str = "bisect.txt";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: manifest::Request,
    /// A revision from before the fault
    #[arg(long, value_name = "REV")]
    good: String,
    /// A later revision that has it
    #[arg(long, value_name = "REV")]
    bad: String,
    /// Look for a regression or a broken bound in this metric [default: what the gate finds between the two]
    #[arg(long, value_name = "NAME", value_parser = named::<Metric>)]
    metric: Option<Metric>,
    /// Look for a failure of this kind of oracle; `exact` finds changed tokens
    #[arg(long, value_name = "KIND", value_parser = named::<Kind>, conflicts_with = "metric")]
    oracle: Option<Kind>,
    #[command(flatten)]
    destination: Destination,
}

pub fn named<T: DeserializeOwned>(name: &str) -> Result<T, String> {
    let name = name.trim().to_lowercase().replace('-', "_");
    serde_json::from_value(name.into()).map_err(|error| error.to_string().replace("variant", "name"))
}

struct Search<'a> {
    folder: PathBuf,
    good: &'a str,
    base: PathBuf,
    resume: bool,
    log: String,
}

impl Search<'_> {
    /// The gate of a commit against the good one, in the folder `name`, or `None` if it gives no usable program.
    fn gate(&self, experiment: &Experiment, commit: &str, name: &str) -> Result<Option<Report>> {
        let (failed, mut programs) = (self.folder.join(format!("{commit:.12}.unbuilt")), Programs::default());
        if self.resume && failed.exists() {
            return Ok(None);
        }
        programs.add_build("base", &self.base)?;
        let built = revisions::built(commit)?.context("cargo failed");
        if let Err(why) = built.and_then(|program| programs.add_build("head", &program)) {
            return files::write(&failed, format!("{why:#}\n")).map(|()| None);
        }
        let arms = experiment.arms.iter().map(|arm| arm.name.clone()).collect();
        run::execute(experiment.clone(), arms, &programs, &self.folder.join(name), self.resume, true).map(Some)
    }

    fn record(&mut self, commit: &str, verdict: &str) -> Result<()> {
        let line = format!("{}: {verdict}", describe(commit)?);
        note!("{line}");
        self.log += &(line + "\n");
        files::write(&self.folder.join(LOG), &self.log)
    }

    /// Gates the bad commit, and returns what is to be looked for, and that gate's report.
    fn ends(&mut self, experiment: &Experiment, bad: &str, wanted: Option<Symptom>) -> Result<(Symptom, Report)> {
        let first = wanted.map_or_else(|| experiment.clone(), |symptom| symptom.narrowed(experiment));
        let Some(report) = self.gate(&first, bad, "ends")? else { refuse!("the bad commit does not build") };
        let mut found = Symptom::all_in(&report);
        found.retain(|&symptom| wanted.is_none_or(|wanted| wanted == symptom));
        let Some(&symptom) = found.first() else {
            report.print();
            refuse!(
                "the gate finds nothing wrong with {bad:.12} against {:.12}, so there is nothing to bisect",
                self.good
            );
        };
        if found.len() > 1 {
            let others: Vec<_> = found[1..].iter().map(Symptom::to_string).collect();
            note!("The gate also finds {}; --metric or --oracle chooses.", others.join(", and "));
        }
        self.record(bad, &format!("bad, with {symptom}"))?;
        let good = self.gate(&symptom.on_its_own(experiment), self.good, "good")?;
        if good.is_some_and(|report| Symptom::all_in(&report).contains(&symptom)) {
            refuse!("{:.12} has {symptom} too; give an earlier --good", self.good);
        }
        Ok((symptom, report))
    }
}

fn describe(commit: &str) -> Result<String> {
    Ok(format!("{commit:.12} {}", plain(&git(&["show", "--no-patch", "--no-show-signature", "--format=%s", commit])?)))
}

pub fn bisect(args: &Args) -> Result<bool> {
    let commit = |typed: &String| {
        revisions::commit(typed)
            .map_err(|error| BadInput(format!("`{typed}` is no revision of this repository: {error:#}")))
    };
    let (good, bad) = (commit(&args.good)?, commit(&args.bad)?);
    if good == bad || git(&["merge-base", "--is-ancestor", &good, &bad]).is_err() {
        refuse!("--good {} must be an ancestor of --bad {}", args.good, args.bad);
    }
    let experiment = manifest::load(&args.request, Builds::BaseWithSameTokens)?;
    if let Some(kind) = args.oracle.filter(|&kind| experiment.oracles.iter().all(|oracle| oracle.kind != kind)) {
        refuse!("{} has no {kind} oracle", experiment.name);
    }
    let Destination { resume, force, .. } = args.destination;
    let folder = args.destination.folder(&format!("{}-bisect", files::slug(&experiment.name)))?;
    if !resume && !force && folder.join("ends").exists() {
        refuse!("{} holds a bisection; continue it with --resume, or replace it with --force", folder.display());
    } else if !resume && !force {
        check_free(&folder, &[LOG, "good"])?;
    }
    let experiment = run::with_sizes(experiment, &args.request, Builds::BaseWithSameTokens)?;
    let Some(base) = revisions::built(&good)? else { refuse!("the good commit does not build") };
    let mut search = Search { folder, good: &good, base, resume, log: String::new() };
    let wanted = args.metric.map(Symptom::Metric).or(args.oracle.map(Symptom::Oracle));
    let (symptom, report) = search.ends(&experiment, &bad, wanted)?;
    let (experiment, mut last_bad) = (symptom.narrowed(&experiment), (report, "ends".to_owned()));

    let clone = tempfile::tempdir()?;
    let [source, place] = [git(&["rev-parse", "--git-common-dir"])?, clone.path().display().to_string()];
    git(&["clone", "--quiet", "--shared", "--bare", &source, &place])?;
    let in_clone = |arguments: &[&str]| git(&[&["--git-dir", &place], arguments].concat());
    let (mut skipped, mut step) = (Vec::new(), in_clone(&["bisect", "start", "--no-checkout", &bad, &good]));
    let suspects = loop {
        let left = in_clone(&["rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*"])?;
        let left: Vec<_> = left.lines().map(str::to_owned).collect();
        if left.iter().filter(|commit| !skipped.contains(*commit)).count() <= 1 {
            break left;
        }
        // Git also fails when only skipped commits are left, which is no error here.
        let commit = step.and_then(|_| in_clone(&["rev-parse", "BISECT_HEAD"]))?;
        note!("{} commits are left. Trying {}", left.len(), describe(&commit)?);
        let report = search.gate(&experiment, &commit, &commit[..12])?;
        let (word, why) = match report.as_ref().map(|report| symptom.shows_in(report)) {
            Some(Some(true)) => ("bad", ""),
            Some(Some(false)) => ("good", ""),
            Some(None) => ("skip", ", as the gate cannot tell"),
            None => ("skip", ", as it does not build"),
        };
        search.record(&commit, &format!("{word}{why}"))?;
        step = in_clone(&["bisect", word, &commit]);
        skipped.extend((word == "skip").then(|| commit.clone()));
        last_bad = report.filter(|_| word == "bad").map_or(last_bad, |report| (report, commit[..12].to_owned()));
    };
    conclude(&last_bad.0, &search.folder.join(&last_bad.1), symptom, &suspects)
}

fn conclude(report: &Report, folder: &Path, symptom: Symptom, suspects: &[String]) -> Result<bool> {
    report.print();
    let lead = if suspects.len() == 1 { "is" } else { "is one of these, as some were skipped" };
    say!("\nThe first commit with {symptom} {lead}:");
    for commit in suspects {
        say!("{}", describe(commit)?);
    }
    note!("The gate above is in {}", folder.join(report::WHOLE).display());
    Ok(suspects.len() == 1)
}
