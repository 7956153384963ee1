//! The folder of a run that is under way. Each step is on disk before the next begins.

use crate::assess::ArmResult;
use crate::error::{BadInput, Stop, refuse};
use crate::evidence::{Entry, Finding, Observation, Provenance, Run, Sample};
use crate::experiment::Experiment;
use crate::host::{files, privacy};
use crate::report::{self, Report, csv};
use crate::{interrupt, version};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

pub const FILE: &str = "journal.jsonl";
const SCRATCH: &str = "journal.scratch";
const LOG: &str = "children.log";

/// All that a run puts in its folder beside its report.
pub const NAMES: [&str; 3] = [FILE, SCRATCH, LOG];

/// The journal's first line. Each later one is an [`Entry`].
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    experiment: Experiment,
    provenance: Provenance,
}

/// Whether the folder holds a finished run, and no later one that is unfinished.
pub fn is_finished(folder: &Path) -> bool {
    folder.join(report::FILE).exists() && !folder.join(FILE).exists()
}

pub struct Journal<'a> {
    experiment: &'a Experiment,
    folder: PathBuf,
    file: File,
    /// `samples.csv` so far, once it has been started.
    table: Option<(csv::Samples<'a>, File)>,
    pub run: Run,
}

impl<'a> Journal<'a> {
    pub fn open(folder: &Path, experiment: &'a Experiment, provenance: Provenance, resume: bool) -> Result<Self> {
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
        let mut journal = Self {
            experiment,
            folder: std::path::absolute(folder)?,
            file,
            table: None,
            run: Run { provenance, ..Run::default() },
        };
        if kept.is_empty() {
            journal.truncate(0)?;
            // What a replaced run left there is not this one's.
            std::fs::remove_dir_all(journal.scratch()).ok();
            let (format, provenance) = (version::JOURNAL.to_string(), journal.run.provenance.clone());
            journal.write(&Header { format, experiment: experiment.clone(), provenance })?;
        } else {
            let problem =
                |error| BadInput(format!("cannot resume {}: {error}. To start over, use --force", folder.display()));
            journal.replay(&String::from_utf8_lossy(&kept)).map_err(problem)?;
            journal.truncate(kept.len())?;
        }
        std::fs::create_dir_all(journal.scratch())?;
        Ok(journal)
    }

    fn replay(&mut self, text: &str) -> Result<()> {
        let mut lines = text.lines();
        let Header { experiment: began, provenance: then, .. } =
            version::JOURNAL.parse(lines.next().unwrap_or_default()).map_err(anyhow::Error::msg)?;
        let entries = lines.map(serde_json::from_str).collect::<Result<Vec<Entry>, _>>();
        let entries = entries.map_err(|error| anyhow::anyhow!("{FILE} is damaged: {error}"))?;
        let change = self.run.provenance.change_since(&then);
        if let Some(what) = change.or((!began.same_as(self.experiment)).then(|| "the manifest or the arguments".into()))
        {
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

    pub fn add(&mut self, mut entry: Entry) -> Result<()> {
        let _alive = interrupt::postpone();
        match &mut entry {
            Entry::Stop(_, Stop::Refused(words) | Stop::Failed(words))
            | Entry::Observation(Observation { finding: Finding::Missing(words), .. }) => privacy::conceal(words),
            Entry::Setup(setup) => privacy::conceal_in(&mut setup.resolved),
            _ => {}
        }
        if let Entry::Stop(_, Stop::Failed(_)) = entry {
            self.check_room()?;
        }
        self.write(&entry)?;
        if let Entry::Sample(sample) = &entry {
            self.show(sample)?;
        }
        self.run.add(entry);
        Ok(())
    }

    /// A child that fails on a full disk is not to blame, and its arm must be tried again when the run is resumed.
    fn check_room(&self) -> Result<()> {
        let written = tempfile::tempfile_in(self.scratch()).and_then(|mut file| file.write_all(&[1; 1 << 16]));
        written.with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    /// Adds a line to `samples.csv`, unless that belongs to a finished run which this one has yet to replace.
    fn show(&mut self, sample: &Sample) -> Result<()> {
        let path = self.folder.join(report::SAMPLES);
        if self.table.is_none() && !self.folder.join(report::FILE).exists() {
            let rows = csv::Samples::new(self.experiment);
            files::write(&path, rows.table(&self.run.samples)?)?;
            self.table = Some((rows, File::options().append(true).open(&path)?));
        }
        let Some((rows, file)) = &mut self.table else { return Ok(()) };
        file.write_all(rows.line(sample)?.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A folder that lasts until the run is finished.
    pub fn scratch(&self) -> PathBuf {
        self.folder.join(SCRATCH)
    }

    /// The file that takes what children print.
    pub fn log(&self) -> PathBuf {
        self.folder.join(LOG)
    }

    /// Writes the report. One in which every arm was refused does not replace a finished run.
    pub fn finish(mut self) -> Result<Report> {
        self.table = None;
        let report = Report::new(self.experiment.clone(), vec![self.run.clone()]);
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
