//! The file format of a recording from llama.cpp, and the rule by which we agree with one.

use crate::error::BadInput;
use crate::executor::protocol::Scored;
use crate::experiment::{Against, Experiment};
use crate::host::{files, hash};
use crate::model::Model;
use crate::stats;
use crate::{stock, version};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::Path;
use strata_text::Token;

/// Near ties must be under this share of the positions, or too little is being checked.
pub const NEAR_TIE_SHARE: f64 = 0.1;

/// The most that the median distance of log-probabilities may be.
pub fn bound(quantized_weights: bool, kv: &str, on_cpu: bool) -> f64 {
    match (quantized_weights, kv, on_cpu) {
        (true, ..) => 0.15,
        (false, "f16" | "f32", true) => 0.005,
        _ => 0.02,
    }
}

/// The gap between the best two log-probabilities within which two correct engines may choose differently.
pub fn margin(quantized_weights: bool, kv: &str) -> f64 {
    match (quantized_weights, kv) {
        (true, _) => 0.3,
        (false, "f16" | "f32") => 0.05,
        _ => 0.1,
    }
}

/// What llama.cpp made of one model file in one KV format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reference {
    pub format: String,
    pub model: String,
    pub model_bytes: u64,
    pub model_sha256: String,
    pub kv: String,
    pub recorded: Recorded,
    pub margin: f64,
    pub cases: Vec<Case>,
}

/// How a reference was made.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recorded {
    pub llama_server: String,
    pub command: String,
    pub machine: String,
    pub date: String,
    /// The prompts that were tried, to find cases with few near ties.
    pub prompts_tried: usize,
}

/// A prompt and its greedy continuation, which is the first token of each row of `decode`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    pub tokens: Vec<Token>,
    /// What followed the prompt and each token of the continuation, with the earlier tokens cached.
    pub decode: Vec<Row>,
    /// The same, with all the tokens read as one prompt each time.
    pub prompt: Vec<Row>,
}

/// The likeliest tokens with their log-probabilities, the best first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row(pub Vec<(Token, f32)>);

impl Row {
    pub fn best(&self) -> Token {
        self.0[0].0
    }

    fn gap(&self) -> f64 {
        f64::from(self.0[0].1 - self.0[1].1)
    }

    pub fn is_near_tie(&self, margin: f64) -> bool {
        self.gap() <= margin
    }
}

impl Case {
    /// The prompt, and all of the continuation that has a row after it.
    pub fn forced(&self) -> Vec<Token> {
        self.tokens.iter().copied().chain(self.decode[..self.decode.len() - 1].iter().map(Row::best)).collect()
    }

    /// The continuation up to its first near tie.
    pub fn certain(&self, margin: f64) -> Vec<Token> {
        self.decode.iter().take_while(|row| !row.is_near_tie(margin)).map(Row::best).collect()
    }

    fn is_whole(&self) -> bool {
        let has_rows = !self.decode.is_empty() && self.decode.len() == self.prompt.len();
        has_rows && !self.tokens.is_empty() && self.decode.iter().chain(&self.prompt).all(|row| row.0.len() >= 2)
    }
}

impl Reference {
    fn parse(text: &str) -> Result<Self, String> {
        let reference: Self = version::REFERENCE.parse(text)?;
        if reference.cases.is_empty() || !reference.cases.iter().all(Case::is_whole) {
            return Err("some of its rows are missing; delete it, and record it again".to_owned());
        }
        Ok(reference)
    }
}

/// References, each with its file's name.
#[derive(Default)]
pub struct References(Vec<(String, Reference)>);

impl References {
    /// Those that an experiment's oracles may need: its folder's, and then any built-in ones.
    pub fn of(experiment: &Experiment) -> Result<Self> {
        if experiment.checks.iter().all(|check| check.against != Against::Recording) {
            return Ok(Self::default());
        }
        let mut references = Self::read(&experiment.references)?;
        for (name, text) in stock::references().filter(|_| experiment.stock_references) {
            if references.0.iter().all(|(known, _)| known != name) {
                references.0.push((name.to_owned(), Reference::parse(text).map_err(anyhow::Error::msg)?));
            }
        }
        Ok(references)
    }

    /// Those in a folder, if there is one.
    pub fn read(folder: &Path) -> Result<Self> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> = entries.filter(|path| path.extension().is_some_and(|end| end == "json")).collect();
        paths.sort();
        let mut references = Vec::new();
        for path in paths {
            let unreadable = |problem| BadInput(format!("cannot read the reference {}: {problem}", path.display()));
            let reference = Reference::parse(&files::read_text(&path)?).map_err(unreadable)?;
            references.push((path.file_name().unwrap_or_default().to_string_lossy().into_owned(), reference));
        }
        Ok(Self(references))
    }

    /// The model is hashed only if a reference has its size.
    pub fn find(&self, model: &Model, kv: &str) -> Result<Option<&(String, Reference)>> {
        for found @ (_, reference) in &self.0 {
            let may_be = reference.kv == kv && reference.model_bytes == model.bytes;
            if may_be && reference.model_sha256 == hash::of_files(&model.paths)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// How our rows compare with a reference's, through one kind of kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    pub positions: usize,
    pub near_ties: usize,
    /// The other positions at which we chose another token.
    pub wrong: usize,
    pub first_wrong: Option<String>,
    /// Over every recorded log-probability.
    pub median_distance: f64,
    pub max_distance: f64,
}

impl Agreement {
    pub fn new(rows: &[(&Row, Scored)], margin: f64) -> Self {
        let distances = || {
            let pairs = rows.iter().flat_map(|(row, ours)| row.0.iter().zip(&ours.logprobs));
            pairs.map(|(theirs, ours)| (f64::from(theirs.1) - ours).abs())
        };
        let wrong =
            || rows.iter().enumerate().filter(|(_, (row, ours))| !row.is_near_tie(margin) && ours.best != row.best());
        Self {
            positions: rows.len(),
            near_ties: rows.iter().filter(|(row, _)| row.is_near_tie(margin)).count(),
            wrong: wrong().count(),
            first_wrong: wrong().next().map(|(at, (row, ours))| {
                format!("row {at}: {} for {}, which leads by {:.3}", ours.best, row.best(), row.gap())
            }),
            median_distance: stats::tidy(stats::median(distances()).unwrap_or_default()),
            max_distance: stats::tidy(distances().fold(0.0, f64::max)),
        }
    }

    pub fn passes(&self, bound: f64) -> bool {
        let is_sharp = (self.near_ties as f64) < NEAR_TIE_SHARE * self.positions as f64;
        self.wrong == 0 && is_sharp && self.median_distance <= bound
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty rows, of which the first `ties` are near ties and the first `flips` have the other token.
    fn passes(ties: usize, flips: usize, shift: f64) -> bool {
        let row = |at| Row(vec![(1, -1.0), (2, if at < ties { -1.01 } else { -2.0 })]);
        let rows: Vec<Row> = (0..20).map(row).collect();
        let ours = |(at, row): (usize, &Row)| Scored {
            best: if at < flips { 2 } else { 1 },
            logprobs: row.0.iter().map(|entry| f64::from(entry.1) + shift).collect(),
            against: None,
        };
        Agreement::new(&rows.iter().zip(rows.iter().enumerate().map(ours)).collect::<Vec<_>>(), 0.05).passes(0.005)
    }

    #[test]
    fn each_condition_can_fail_alone() {
        assert!(passes(1, 1, 0.004));
        assert!(!passes(1, 2, 0.004), "another token where the reference is sure");
        assert!(!passes(2, 1, 0.004), "a tenth of the positions are near ties");
        assert!(!passes(1, 1, -0.006), "too far");
    }
}
