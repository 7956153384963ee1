//! The folder of a run that is under way. Each step is on disk before the next begins.

use crate::error::{BadInput, refuse};
use crate::evidence::{Entry, Provenance, Run};
use crate::experiment::Experiment;
use crate::report::{self, Report};
use anyhow::{Context, Result};
use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

const FILE: &str = "journal.jsonl";
const FORMAT: &str = "strata-journal/1";
const SCRATCH: &str = "journal.scratch";

/// Where a run goes.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Destination {
    /// The folder for the results [default: out/NAME, or the next free out/NAME-2, ...]
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Continue a run that was cut short
    #[arg(long)]
    pub resume: bool,
    /// Replace the run that is in the folder
    #[arg(long, conflicts_with = "resume")]
    pub force: bool,
}

impl Destination {
    /// The folder to use. It holds no run, unless that is to be resumed or replaced.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let numbered = |number: usize| {
            Path::new("out").join(if number > 1 { format!("{name}-{number}") } else { name.to_owned() })
        };
        let taken = (1..).take_while(|&number| numbered(number).exists()).count();
        let folder =
            self.out.clone().unwrap_or_else(|| numbered(if self.resume || self.force { taken } else { taken + 1 }));
        if !self.resume && !self.force {
            check_free(&folder)?;
        }
        Ok(folder)
    }
}

pub fn check_free(folder: &Path) -> Result<()> {
    if folder.join(report::FILE).exists() {
        refuse!("{} holds a finished run; choose another --out, or replace it with --force", folder.display());
    }
    if folder.join(FILE).exists() {
        refuse!("{} holds an unfinished run; continue it with --resume, or replace it with --force", folder.display());
    }
    if let Some(file) = report::FILES.iter().find(|file| folder.join(file).exists()) {
        refuse!("{} has a {file} already; choose another --out, or replace it with --force", folder.display());
    }
    Ok(())
}

/// Whether the folder holds a finished run, and no later one that is unfinished.
pub fn is_finished(folder: &Path) -> bool {
    folder.join(report::FILE).exists() && !folder.join(FILE).exists()
}

pub struct Journal {
    folder: PathBuf,
    file: File,
    pub run: Run,
}

impl Journal {
    pub fn open(folder: &Path, experiment: &Experiment, provenance: Provenance, resume: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let unwritable =
            |error| BadInput(format!("cannot write to {}: {error}; choose another --out", folder.display()));
        std::fs::create_dir_all(folder).map_err(unwritable)?;
        let file = File::options().append(true).create(true).open(&path).map_err(unwritable)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            refuse!("another run is writing to {}", folder.display());
        }
        // A kill can cut the last line short.
        let mut kept = if resume { std::fs::read(&path)? } else { Vec::new() };
        kept.truncate(kept.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        file.set_len(kept.len() as u64)?;
        let mut journal =
            Self { folder: std::path::absolute(folder)?, file, run: Run { provenance, ..Run::default() } };
        if kept.is_empty() {
            journal.write(&(FORMAT, experiment, journal.run.provenance.clone()))?;
        } else {
            let problem =
                |error| BadInput(format!("cannot resume {}: {error}; start again with --force", folder.display()));
            journal.replay(&String::from_utf8_lossy(&kept), experiment).map_err(problem)?;
        }
        std::fs::create_dir_all(journal.scratch())?;
        Ok(journal)
    }

    fn replay(&mut self, text: &str, experiment: &Experiment) -> Result<()> {
        let mut lines = text.lines();
        let (format, began, then): (String, Experiment, Provenance) =
            serde_json::from_str(lines.next().unwrap_or_default())?;
        let now = &self.run.provenance;
        let changes = [
            (format != FORMAT, "the journal's format"),
            (!began.same_as(experiment) || then.arms != now.arms, "the manifest or the arguments"),
            (then.programs != now.programs, "the program"),
            (then.models != now.models, "the model"),
            (then.machine.to_string() != now.machine.to_string(), "the machine"),
        ];
        if let Some((_, what)) = changes.iter().find(|(changed, _)| *changed) {
            anyhow::bail!("{what} changed since it began");
        }
        self.run.provenance = then;
        lines.try_for_each(|line| serde_json::from_str(line).map(|entry| self.run.add(entry)))?;
        Ok(())
    }

    fn write(&mut self, line: &impl serde::Serialize) -> Result<()> {
        let line = serde_json::to_string(line)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        self.write(&entry)?;
        self.run.add(entry);
        Ok(())
    }

    /// Brings `samples.csv` up to date, unless it belongs to a finished run that this one has yet to replace.
    pub fn show_samples(&self, experiment: &Experiment) -> Result<()> {
        if self.folder.join(report::FILE).exists() {
            return Ok(());
        }
        report::write_samples(&self.folder, experiment, &self.run)
    }

    /// A folder that lasts until the run is finished.
    pub fn scratch(&self) -> PathBuf {
        self.folder.join(SCRATCH)
    }

    /// The file that takes what children print.
    pub fn log(&self) -> PathBuf {
        self.folder.join("children.log")
    }

    pub fn finish(self, experiment: Experiment) -> Result<Report> {
        let report = Report::new(experiment, vec![self.run.clone()]);
        report.write(&self.folder)?;
        std::fs::remove_dir_all(self.scratch())?;
        drop(self.file);
        std::fs::remove_file(self.folder.join(FILE))?;
        Ok(report)
    }
}
