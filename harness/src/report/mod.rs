//! A finished run, and the files that show it.

pub mod csv;
pub mod document;
mod junit;
pub mod plots;
pub mod sections;
mod slower;
mod tasks;
mod verdict;

use crate::assess::{self, Assessment, Earlier};
use crate::error::{BadInput, refuse};
use crate::evidence::Run;
use crate::experiment::Experiment;
use crate::host::files;
use crate::metric::Metric;
use crate::version;
use anyhow::Result;
use document::Block;
use plots::Plot;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// The file that has everything; the others are made from it.
pub const FILE: &str = "report.json";

pub const SAMPLES: &str = "samples.csv";
const RESULTS: &str = "results.csv";
const QUALITY: &str = "quality.csv";
const REQUESTS: &str = "requests.csv";
const ANSWERS: &str = "answers.csv";
pub const WHOLE: &str = "report.md";
pub const SUMMARY: &str = "summary.md";
const JUNIT: &str = "junit.xml";

/// All that a report may put in its folder.
pub const NAMES: [&str; 10] =
    [FILE, SAMPLES, RESULTS, QUALITY, REQUESTS, ANSWERS, WHOLE, SUMMARY, JUNIT, plots::FOLDER];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub format: String,
    pub experiment: Experiment,
    /// One, or one for each shard.
    pub runs: Vec<Run>,
    /// What `compare` judged them against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<Earlier>,
    pub assessment: Assessment,
}

impl Report {
    pub fn new(experiment: Experiment, runs: Vec<Run>) -> Self {
        Self { format: String::new(), experiment, runs, earlier: None, assessment: Assessment::default() }.recomputed()
    }

    /// The same evidence in today's format, with every figure and verdict computed afresh.
    pub fn recomputed(self) -> Self {
        let assessment = assess::assess(&self.experiment, &self.runs, self.earlier.as_ref());
        Self { format: version::REPORT.to_string(), assessment, ..self }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        if folder.is_file() {
            refuse!("{} is a file; give the folder of the run", folder.display());
        }
        if !path.exists() {
            refuse!("{} holds no finished run: it has no {FILE}", folder.display());
        }
        let unreadable = |problem| BadInput(format!("cannot read {}: {problem}", path.display()));
        Ok(version::REPORT.parse(&files::read_text(&path)?).map_err(unreadable)?)
    }

    /// Writes every file, or none. `report.json` is last, and marks the run as finished.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let replaced = Self::read(folder).and_then(|report| report.files()).unwrap_or_default();
        let mut all: Vec<_> = self.files()?.into_iter().map(|(name, text)| (folder.join(name), text)).collect();
        all.push((folder.join(FILE), files::json(self)?));
        files::write_together(&all)?;
        // The report that was there may have had files that this one has not. Any others are the user's.
        let paths = replaced.into_iter().map(|(name, _)| folder.join(name));
        for stale in paths.filter(|path| all.iter().all(|(kept, _)| kept != path)) {
            std::fs::remove_file(stale).ok();
        }
        Ok(())
    }

    /// The name and the text of each file that is made from `report.json`.
    pub fn files(&self) -> Result<Vec<(String, String)>> {
        let page =
            |body| document::markdown(&verdict::blocks(&self.assessment).into_iter().chain(body).collect::<Vec<_>>());
        let mut files = vec![
            (SAMPLES, csv::Samples::new(&self.experiment).table(self.runs.iter().flat_map(|run| &run.samples))?),
            (RESULTS, csv::results(self)?),
            (WHOLE, page(sections::whole(self))),
        ];
        if !self.assessment.quality.is_empty() {
            files.push((QUALITY, csv::quality(self)?));
        }
        if self.has_load() {
            files.push((REQUESTS, csv::requests(self)?));
        }
        if !self.assessment.tasks.is_empty() {
            files.push((ANSWERS, csv::answers(self)?));
        }
        if self.earlier.is_some() || self.is_gate() {
            files.extend([(SUMMARY, page(sections::brief(self))), (JUNIT, junit::junit(self))]);
        }
        let plots = Plot::all(self).map(|plot| Ok((plot.file(), plot.draw(self)?)));
        files.into_iter().map(|(name, text)| Ok((name.to_owned(), text))).chain(plots).collect()
    }

    /// Prints the main tables. The verdict comes first, and again last, where a terminal leaves the eye.
    pub fn print(&self) {
        let blocks = [Block::Text(self.verdict())].into_iter().chain(sections::brief(self));
        document::print(&blocks.chain(verdict::blocks(&self.assessment)).collect::<Vec<_>>());
    }

    pub fn run_of(&self, arm: &str) -> Option<&Run> {
        self.runs.iter().find(|run| run.covers(arm))
    }

    pub fn verdict(&self) -> String {
        verdict::line(&self.assessment.verdict)
    }

    fn is_gate(&self) -> bool {
        self.experiment.arms.iter().any(|arm| arm.base.is_some())
    }

    fn has_load(&self) -> bool {
        self.experiment.arms.iter().any(|arm| arm.workload.request_rate.is_some())
    }

    /// Whether a metric is worth showing. With one stream, the total of all streams is only the decode speed again.
    fn shows(&self, metric: Metric) -> bool {
        metric != Metric::Total || self.experiment.arms.iter().any(|arm| arm.workload.conversations() > 1)
    }

    /// What must be said wherever the figures of a seeded model appear.
    fn stand_in_note(&self) -> Option<&'static str> {
        self.experiment.arms.iter().any(|arm| arm.stand_in).then_some("stand-in: seeded weights, not a trained model")
    }
}

/// The folders of the reports under a folder. There is at least one.
pub fn all_under(root: &Path) -> Result<Vec<PathBuf>> {
    let found = reports_under(root);
    if found.is_empty() {
        refuse!("there is no {FILE} under {}", root.display());
    }
    Ok(found)
}

fn reports_under(folder: &Path) -> Vec<PathBuf> {
    if folder.join(FILE).exists() {
        return vec![folder.to_owned()];
    }
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut found: Vec<_> = folders.flat_map(|entry| reports_under(&entry.path())).collect();
    found.sort();
    found
}
