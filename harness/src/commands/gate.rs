//! `strata-bench gate`.

use super::destination::Destination;
use super::run;
use crate::assess::{Assessment, Change};
use crate::console::note;
use crate::host::files;
use crate::manifest::{self, Builds};
use crate::programs::Programs;
use crate::report;
use crate::revisions::program;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: manifest::Request,
    /// A git revision, which is built in a worktree, or a strata-bench program
    #[arg(long, value_name = "REV_OR_BINARY")]
    base: String,
    /// Judge this revision or program in place of the one that is running
    #[arg(long, value_name = "REV_OR_BINARY")]
    head: Option<String>,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    leniency: Leniency,
}

/// What `gate` and `compare` let pass.
#[derive(clap::Args)]
pub struct Leniency {
    /// The change is meant to alter the tokens, so do not hold them to the base's
    #[arg(long)]
    pub allow_changed_tokens: bool,
    /// Fail on an inconclusive comparison too
    #[arg(long)]
    strict: bool,
}

impl Leniency {
    pub fn accepts(&self, assessment: &Assessment) -> bool {
        assessment.failures.is_empty() && !(self.strict && assessment.has(Change::Inconclusive))
    }
}

pub fn gate(args: &Args) -> Result<bool> {
    let builds =
        if args.leniency.allow_changed_tokens { Builds::BaseWithAnyTokens } else { Builds::BaseWithSameTokens };
    let experiment = manifest::load(&args.request, builds)?;
    let folder = args.destination.folder(&format!("{}-gate", files::slug(&experiment.name)))?;
    let mut programs = Programs::default();
    programs.add_build("base", &program(&args.base)?)?;
    programs.add_build("head", &args.head.as_deref().map_or_else(|| Ok(std::env::current_exe()?), program)?)?;
    let experiment = run::with_sizes(experiment, &args.request, builds)?;
    let arms = experiment.arms.iter().map(|arm| arm.name.clone()).collect();
    let report = run::execute(experiment, arms, &programs, &folder, args.destination.resume, true)?;
    run::conclude(&report, &folder)?;
    run::advise(&report);
    if report.assessment.failures.is_empty() && report.assessment.has(Change::Inconclusive) {
        let most = report.experiment.schedule.max_repeats;
        note!("To settle what is inconclusive, quieten the machine, or raise max_repeats from {most} with --set.");
    }
    note!("For a pull request, paste {}", folder.join(report::SUMMARY).display());
    Ok(args.leniency.accepts(&report.assessment))
}
