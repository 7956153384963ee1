//! What an examination saw, and the rule for a single operation.

use crate::agreement::{self, Agreement, Answer, Position, tidy};
use crate::math::quantile;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use strata_ops::{BatchKind, Head, Op, Stage};

/// An operation's error may be this many times the interpreter's [doubt](crate::rounding::Rounding), and the floor more.
const MULTIPLE: Error = Error { median: 3.0, worst: 5.0 };

/// What sums in f32 may cost an operation.
const FLOOR: Error = Error { median: 1e-4, worst: 2e-3 };

/// What they may cost the median log-probability.
const LOGIT_FLOOR: f64 = 2e-4;

/// An operation of a model, through one kind of kernel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// Its place among the stage's operations. The head comes last.
    pub index: usize,
    /// Whether these are its decode kernels.
    pub decode: bool,
    /// Its layer, which is also its block in the file. What follows the last block is a layer more.
    pub layer: usize,
    /// What it does.
    pub name: String,
    /// A tensor that it reads, by which to find it in the file.
    pub tensor: Option<String>,
}

impl Place {
    /// Each operation of a stage and then its head, through the prompt kernels.
    pub(super) fn all(stage: &Stage) -> Vec<Self> {
        let ops = stage.layers.iter().enumerate().flat_map(|(layer, ops)| ops.iter().map(move |op| (layer, op)));
        let tensor = |op: &Op| match op {
            Op::Embed { table, .. } => Some(table.name.clone()),
            Op::Experts(op) => Some(op.down.tensor.name.clone()),
            _ => op
                .matrices()
                .first()
                .map(|matrix| &matrix.tensor)
                .or(op.vectors().first().copied())
                .map(|it| it.name.clone()),
        };
        let of_head = |head: &Head| (stage.layers.len(), "head", Some(head.matrix.tensor.name.clone()));
        let all = ops.map(|(layer, op)| (layer, op.name(), tensor(op))).chain(stage.head.iter().map(of_head));
        let place = |(index, (layer, name, tensor)): (_, (_, &str, _))| Self {
            index,
            decode: false,
            layer,
            name: name.into(),
            tensor,
        };
        all.enumerate().map(place).collect()
    }

    pub(super) fn through(&self, kind: BatchKind) -> Self {
        Self { decode: kind == BatchKind::Decode, ..self.clone() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.name.as_str() {
            "head" => f.write_str("the head")?,
            name => write!(f, "block {}, {name}", self.layer)?,
        }
        self.tensor.iter().try_for_each(|tensor| write!(f, " ({tensor})"))?;
        f.write_str(if self.decode { ", in decode" } else { ", in a prompt" })
    }
}

/// Over rows, of a row's largest error as a share of its root mean square.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Error {
    pub median: f64,
    pub worst: f64,
}

impl Error {
    fn of(rows: impl Iterator<Item = f64> + Clone) -> Self {
        Self { median: tidy(quantile(rows.clone(), 0.5)), worst: tidy(quantile(rows, 1.0)) }
    }
}

/// One row of one operation.
#[derive(Clone, Copy)]
pub(super) struct RowError {
    pub position: usize,
    /// The backend's distance from the naive operation.
    pub error: f64,
    /// How far a right kernel may be from it.
    pub doubt: f64,
}

/// The verdict on one operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// Which.
    pub place: Place,
    /// How far it is from its naive form, on the same inputs.
    pub error: Error,
    /// How far it may be.
    pub allowed: Error,
    /// The first position beyond that, or else the worst.
    pub position: usize,
}

impl Operation {
    fn new(place: Place, rows: &[RowError]) -> Self {
        let (error, doubt) = (Error::of(rows.iter().map(|row| row.error)), Error::of(rows.iter().map(|row| row.doubt)));
        let allowed = Error {
            median: tidy(MULTIPLE.median * doubt.median + FLOOR.median),
            worst: tidy(MULTIPLE.worst * doubt.worst + FLOOR.worst),
        };
        let beyond = rows.iter().filter(|row| tidy(row.error) > allowed.worst).map(|row| row.position).min();
        let worst = rows.iter().max_by(|a, b| a.error.total_cmp(&b.error)).map_or(0, |row| row.position);
        Self { place, error, allowed, position: beyond.unwrap_or(worst) }
    }

    /// The share of its allowance that it uses. Above 1, it fails.
    pub fn share(&self) -> f64 {
        (self.error.median / self.allowed.median).max(self.error.worst / self.allowed.worst)
    }

    /// The verdict.
    pub fn passes(&self) -> bool {
        self.share() <= 1.0
    }
}

/// What was seen of some sequences on one backend.
#[derive(Default)]
pub struct Observations {
    pub(super) layers: Vec<bool>,
    pub(super) rows: BTreeMap<Place, Vec<RowError>>,
    /// Through the prompt kernels, and the decode kernels.
    pub(super) logits: [Vec<(Position, Answer)>; 2],
    pub(super) positions: usize,
    pub(super) unsteady: Option<usize>,
}

impl Observations {
    /// Adds those of another sequence.
    pub fn extend(&mut self, other: Self) {
        other.rows.into_iter().for_each(|(place, rows)| self.rows.entry(place).or_default().extend(rows));
        self.logits.iter_mut().zip(other.logits).for_each(|(ours, theirs)| ours.extend(theirs));
        (self.layers, self.positions) = (other.layers, self.positions + other.positions);
        self.unsteady = self.unsteady.or(other.unsteady);
    }

    /// Applies the rules.
    pub fn judge(self) -> Findings {
        let margin = agreement::margin(self.logits.iter().flatten().map(|(position, _)| position));
        let mut operations: Vec<_> = self.rows.into_iter().map(|(place, rows)| Operation::new(place, &rows)).collect();
        operations.sort_by_key(|operation| (operation.place.index, operation.place.decode));
        let [prompt, decode] =
            self.logits.map(|pairs| (!pairs.is_empty()).then(|| Agreement::new(&pairs, LOGIT_FLOOR, margin)));
        Findings {
            positions: self.positions,
            layers: self.layers.len(),
            judged_layers: (0..self.layers.len()).filter(|&layer| self.layers[layer]).collect(),
            judged_operations: operations.len(),
            operations,
            prompt,
            decode,
            unsteady: self.unsteady,
        }
    }
}

/// The verdict on a backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// In all sequences.
    pub positions: usize,
    /// How many layers the model has.
    pub layers: usize,
    /// Those whose operations were judged.
    pub judged_layers: Vec<usize>,
    /// How many were, each kind of kernel apart.
    pub judged_operations: usize,
    /// They, in order.
    pub operations: Vec<Operation>,
    /// The logits of the prompt kernels against the truth, if the whole program was run.
    pub prompt: Option<Agreement>,
    /// Those of the decode kernels.
    pub decode: Option<Agreement>,
    /// The first position whose logits changed when it was read again, traced and in other batches.
    pub unsteady: Option<usize>,
}

impl Findings {
    /// The first operation that leaves the truth.
    pub fn first_fault(&self) -> Option<&Operation> {
        self.operations.iter().find(|operation| !operation.passes())
    }

    /// That operation, or else the one that comes nearest to its bound.
    pub fn decisive(&self) -> Option<&Operation> {
        self.first_fault().or_else(|| self.operations.iter().max_by(|a, b| a.share().total_cmp(&b.share())))
    }

    /// The verdict. An examination of nothing fails.
    pub fn passes(&self) -> bool {
        let logits = self.prompt.iter().chain(&self.decode).all(Agreement::passes);
        logits && self.unsteady.is_none() && self.decisive().is_some_and(Operation::passes)
    }
}
