//! The folder of a run that is under way. Each step is on disk before the next begins.

use crate::assess::ArmResult;
use crate::error::{BadInput, Stop, refuse};
use crate::evidence::{Entry, Provenance, Run};
use crate::experiment::Experiment;
use crate::report::{self, Report};
use crate::{interrupt, version};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

const FILE: &str = "journal.jsonl";
const SCRATCH: &str = "journal.scratch";

/// The journal's first line. Each later one is an [`Entry`].
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    experiment: Experiment,
    provenance: Provenance,
}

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
        let holds_a_run = [FILE, report::FILE].iter().any(|file| folder.join(file).exists());
        if !(self.force || self.resume && holds_a_run) {
            check_free(&folder)?;
        }
        Ok(folder)
    }
}

fn check_free(folder: &Path) -> Result<()> {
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
        let mut file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path).map_err(unwritable)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            refuse!("another run is writing to {}", folder.display());
        }
        // A kill can cut the last line short.
        let mut kept = Vec::new();
        if resume {
            file.read_to_end(&mut kept)?;
        }
        kept.truncate(kept.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let mut journal =
            Self { folder: std::path::absolute(folder)?, file, run: Run { provenance, ..Run::default() } };
        if kept.is_empty() {
            journal.truncate(0)?;
            let (format, provenance) = (version::JOURNAL.to_string(), journal.run.provenance.clone());
            journal.write(&Header { format, experiment: experiment.clone(), provenance })?;
        } else {
            let problem =
                |error| BadInput(format!("cannot resume {}: {error}. To start over, use --force", folder.display()));
            journal.replay(&String::from_utf8_lossy(&kept), experiment).map_err(problem)?;
            journal.truncate(kept.len())?;
        }
        std::fs::create_dir_all(journal.scratch())?;
        Ok(journal)
    }

    fn replay(&mut self, text: &str, experiment: &Experiment) -> Result<()> {
        let mut lines = text.lines();
        let Header { experiment: began, provenance: then, .. } =
            version::JOURNAL.parse(lines.next().unwrap_or_default()).map_err(anyhow::Error::msg)?;
        let entries = lines.map(serde_json::from_str).collect::<Result<Vec<Entry>, _>>();
        let entries = entries.map_err(|error| anyhow::anyhow!("{FILE} is damaged: {error}"))?;
        let now = &self.run.provenance;
        let changes = [
            (then.programs != now.programs, "the program"),
            (!began.same_as(experiment) || then.arms != now.arms, "the manifest or the arguments"),
            (then.models != now.models, "the model"),
            (then.machine.to_string() != now.machine.to_string(), "the machine"),
        ];
        if let Some((_, what)) = changes.iter().find(|(changed, _)| *changed) {
            anyhow::bail!("{what} changed since it began");
        }
        self.run.provenance = then;
        entries.into_iter().for_each(|entry| self.run.add(entry));
        Ok(())
    }

    /// Cuts the journal to a length, and goes on from there.
    fn truncate(&mut self, length: usize) -> std::io::Result<()> {
        self.file.set_len(length as u64)?;
        self.file.seek(SeekFrom::End(0)).map(drop)
    }

    fn write(&mut self, line: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(line)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    pub fn add(&mut self, entry: Entry) -> Result<()> {
        let _alive = interrupt::postpone();
        if let Entry::Stop(_, Stop::Failed(_)) = entry {
            self.check_room()?;
        }
        self.write(&entry)?;
        self.run.add(entry);
        Ok(())
    }

    /// A child that fails on a full disk is not to blame, and its arm must be tried again when the run is resumed.
    fn check_room(&self) -> Result<()> {
        let written = tempfile::tempfile_in(self.scratch()).and_then(|mut file| file.write_all(&[1; 1 << 16]));
        written.with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    /// Brings `samples.csv` up to date, unless it belongs to a finished run that this one has yet to replace.
    pub fn show_samples(&self, experiment: &Experiment) -> Result<()> {
        if self.folder.join(report::FILE).exists() {
            return Ok(());
        }
        let _alive = interrupt::postpone();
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

    /// Writes the report. One in which every arm was refused does not replace a finished run.
    pub fn finish(self, experiment: Experiment) -> Result<Report> {
        let report = Report::new(experiment, vec![self.run.clone()]);
        let _alive = interrupt::postpone();
        std::fs::remove_dir_all(self.scratch())?;
        let keeps_earlier = report.assessment.all_refused() && self.folder.join(report::FILE).exists();
        if !keeps_earlier {
            report.write(&self.folder)?;
        }
        drop(self.file);
        std::fs::remove_file(self.folder.join(FILE))?;
        if keeps_earlier {
            let refusals: Vec<_> = report.assessment.results.iter().filter_map(ArmResult::refusal).collect();
            refuse!("every arm was refused, so the run in {} is kept:\n{}", self.folder.display(), refusals.join("\n"));
        }
        Ok(report)
    }
}
