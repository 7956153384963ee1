//! `strata-bench gate`.

use super::destination::Destination;
use super::run;
use crate::assess::{Assessment, Change};
use crate::console::note;
use crate::error::{BadInput, refuse};
use crate::host::files;
use crate::manifest::{self, Builds};
use crate::programs::Programs;
use crate::report;
use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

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
    let report = run::execute(experiment, arms, &programs, &folder, args.destination.resume, false)?;
    run::conclude(&report, &folder)?;
    run::advise(&report);
    if report.assessment.failures.is_empty() && report.assessment.has(Change::Inconclusive) {
        let most = report.experiment.schedule.max_repeats;
        note!("To settle what is inconclusive, quieten the machine, or raise max_repeats from {most} with --set.");
    }
    note!("For a pull request, paste {}", folder.join(report::SUMMARY).display());
    Ok(args.leniency.accepts(&report.assessment))
}

fn git<A: AsRef<OsStr>>(arguments: &[A]) -> Result<String> {
    let output = Command::new("git").args(arguments).output().context("cannot run git")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The program itself, or the revision's, which is built once and kept under `target/gate`.
fn program(typed: &str) -> Result<PathBuf> {
    let path = files::resolve(Path::new(""), typed);
    if path.is_file() {
        return Ok(path);
    }
    let commit =
        git(&["rev-parse", "--verify", "--end-of-options", &format!("{typed}^{{commit}}")]).map_err(|error| {
            BadInput(format!("`{typed}` is neither a program nor a revision of this repository: {error:#}"))
        })?;
    let home = Path::new(&git(&["rev-parse", "--show-toplevel"])?).join("target/gate");
    let name = format!("strata-bench{}", std::env::consts::EXE_SUFFIX);
    let kept = home.join(&commit).join(&name);
    std::fs::create_dir_all(home.join(&commit))?;
    let lock = std::fs::File::create(home.join("lock"))?;
    lock.lock().ok();
    if !kept.exists() {
        note!("Building {typed} ({commit:.12}) in {}", home.display());
        build(&commit, &home).with_context(|| format!("cannot build {typed}"))?;
        std::fs::rename(home.join("target/release").join(&name), &kept)?;
    }
    Ok(kept)
}

fn build(commit: &str, home: &Path) -> Result<()> {
    let tree = home.join("tree").display().to_string();
    let remove = || git(&["worktree", "remove", "--force", &tree]);
    // One may be left from a build that was killed.
    remove().ok();
    git(&["worktree", "add", "--force", "--detach", &tree, commit])?;
    if !home.join("target").exists() {
        for part in [".fingerprint", "build", "deps"] {
            // Whatever is not copied is built.
            copy_dependencies(&home.with_file_name("release").join(part), &home.join("target/release").join(part)).ok();
        }
    }
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--locked", "--bin", "strata-bench", "--target-dir"]).arg(home.join("target"));
    strata_system::tie_to_parent(&mut cargo);
    let status = cargo.current_dir(&tree).status();
    remove()?;
    if !status.context("cannot run cargo")?.success() {
        refuse!("cargo failed; give a built strata-bench instead");
    }
    Ok(())
}

/// Lends the base what cargo has built of other people's crates, which is most of a cold build. Cargo judges the
/// copies by their times, so those are kept. Our own crates are left out, since it could take the head's for fresh.
fn copy_dependencies(from: &Path, to: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(to)?;
    for entry in std::fs::read_dir(from)? {
        let entry = entry?;
        let (metadata, copy) = (entry.metadata()?, to.join(entry.file_name()));
        if entry.file_name().to_string_lossy().contains("strata") {
            continue;
        } else if metadata.is_dir() {
            copy_dependencies(&entry.path(), &copy)?;
        } else {
            std::fs::copy(entry.path(), &copy)?;
            std::fs::File::options().write(true).open(&copy)?.set_modified(metadata.modified()?)?;
        }
    }
    Ok(())
}
