//! A finished run, and the files that show it.

pub mod csv;
pub mod document;
pub mod format;
mod junit;
mod plots;
mod sections;

use crate::assess::{self, Assessment, Change};
use crate::error::{BadInput, refuse};
use crate::evidence::Run;
use crate::experiment::Experiment;
use crate::host::files;
use crate::metric::Metric;
use crate::version;
use anyhow::Result;
use document::Block;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The file that has everything; the others are made from it.
pub const FILE: &str = "report.json";

const SAMPLES: &str = "samples.csv";
const RESULTS: &str = "results.csv";
pub const WHOLE: &str = "report.md";
pub const SUMMARY: &str = "summary.md";
const JUNIT: &str = "junit.xml";

/// The others, apart from plots.
pub const FILES: [&str; 5] = [SAMPLES, RESULTS, WHOLE, SUMMARY, JUNIT];

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub format: String,
    pub experiment: Experiment,
    /// One, or one for each shard.
    pub runs: Vec<Run>,
    pub assessment: Assessment,
}

pub fn write_samples(folder: &Path, experiment: &Experiment, run: &Run) -> Result<()> {
    files::write(&folder.join(SAMPLES), csv::samples(experiment, std::slice::from_ref(run))?)
}

impl Report {
    pub fn new(experiment: Experiment, runs: Vec<Run>) -> Self {
        Self { format: version::REPORT.to_string(), assessment: assess::assess(&experiment, &runs), experiment, runs }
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
        let mut all: Vec<_> = self.text_files()?.into_iter().map(|(name, text)| (folder.join(name), text)).collect();
        for metric in plots::drawn(self) {
            all.push((folder.join(plots::file(metric)), plots::draw(self, metric)?));
        }
        all.push((folder.join(FILE), files::json(self)?));
        files::write_together(&all)?;
        // An earlier run in the folder may have had files that this one has not.
        let possible = FILES.map(str::to_owned).into_iter().chain(plots::METRICS.map(plots::file));
        for stale in possible.map(|name| folder.join(name)).filter(|path| all.iter().all(|(kept, _)| kept != path)) {
            std::fs::remove_file(stale).ok();
        }
        Ok(())
    }

    pub fn text_files(&self) -> Result<Vec<(&'static str, String)>> {
        let mut files = vec![
            (SAMPLES, csv::samples(&self.experiment, &self.runs)?),
            (RESULTS, csv::results(self)?),
            (WHOLE, document::markdown(&sections::whole(self))),
        ];
        if self.experiment.arms.iter().any(|arm| arm.base.is_some()) {
            files.extend(self.verdict_files());
        }
        Ok(files)
    }

    /// The summary for a pull request, and the same for a CI system.
    pub fn verdict_files(&self) -> [(&'static str, String); 2] {
        [(SUMMARY, document::markdown(&self.brief())), (JUNIT, junit::junit(self))]
    }

    /// The main tables and the verdict.
    pub fn brief(&self) -> Vec<Block> {
        sections::brief(self)
    }

    pub fn run_of(&self, arm: &str) -> Option<&Run> {
        self.runs.iter().find(|run| run.covers(arm))
    }

    pub fn verdict(&self) -> String {
        let worst_first = [Change::Regressed, Change::Inconclusive, Change::Improved, Change::Unchanged];
        let change = worst_first.into_iter().find(|&change| self.assessment.has(change));
        match (self.assessment.failures.is_empty(), change) {
            (true, None) => "Verdict: pass.".to_owned(),
            (true, Some(change)) => format!("Verdict: {change}."),
            (false, Some(Change::Regressed)) => "Verdict: FAIL, regressed.".to_owned(),
            (false, _) => "Verdict: FAIL.".to_owned(),
        }
    }

    /// Whether a metric is worth showing. With one stream, the total of all streams is only the decode speed again.
    fn shows(&self, metric: Metric) -> bool {
        metric != Metric::Total || self.experiment.arms.iter().any(|arm| arm.workload.streams > 1)
    }

    /// What must be said wherever the figures of a seeded model appear.
    fn stand_in_note(&self) -> Option<&'static str> {
        self.experiment.arms.iter().any(|arm| arm.stand_in).then_some("stand-in: seeded weights, not a trained model")
    }
}
