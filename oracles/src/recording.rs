//! The file format of a recording from llama.cpp, and the rules by which an engine agrees with one.

use crate::agreement::{self, Agreement, Answer, Distance, Position, tidy};
use crate::math::quantile;
use serde::{Deserialize, Serialize};

/// The most that our truth may be from llama.cpp's. Neither rounds activations, so this fits any model and weight type.
pub const PROGRAM_BOUND: Distance = Distance { median: 0.001, tail: 0.01 };

/// The truth's likeliest tokens that a position keeps.
const KEPT: usize = 5;

/// What llama.cpp made of one model file in one KV format.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Reference {
    pub format: String,
    pub model: String,
    pub model_bytes: u64,
    pub model_sha256: String,
    pub kv: String,
    pub recorded: Recorded,
    /// The lead within which two right engines may choose different tokens.
    pub margin: f64,
    pub cases: Vec<Case>,
}

/// How a reference was made.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recorded {
    pub llama_server: String,
    pub command: String,
    /// The command for the weights expanded to F32.
    #[serde(default)]
    pub truth_command: String,
    pub machine: String,
    pub date: String,
}

/// A prompt and its greedy continuation, which is the first token of each row of `decode`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// What followed the prompt and each token of the continuation, with the earlier tokens cached.
    pub decode: Vec<Row>,
    /// For the tokens of each row, their log-probabilities with the weights expanded to F32 and no KV format.
    #[serde(default)]
    pub truth: Vec<Vec<f32>>,
    /// Version 1 has no truth, but the rows again, with all the tokens read as one prompt each time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompt: Vec<Row>,
}

/// Likely tokens with their log-probabilities, the best first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row(pub Vec<(u32, f32)>);

impl Row {
    /// The likeliest token.
    pub fn best(&self) -> u32 {
        self.0[0].0
    }

    fn gap(&self) -> f64 {
        f64::from(self.0[0].1 - self.0[1].1)
    }

    fn tokens(&self) -> Vec<u32> {
        self.0.iter().map(|entry| entry.0).collect()
    }
}

/// What an engine predicts after each of `tokens`, from position `first` on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    /// The sequence.
    pub tokens: Vec<u32>,
    /// How many take the prompt kernels; the rest are decoded.
    pub prompt: usize,
    /// The first position that is asked about.
    pub first: usize,
    /// For each position from there, the tokens whose log-probabilities are wanted.
    pub ids: Vec<Vec<u32>>,
}

/// Something that gives an answer for each position of a question.
pub type Ask<'a, E> = &'a mut dyn FnMut(Question) -> Result<Vec<Answer>, E>;

impl Case {
    /// From llama.cpp's rows on a file and on its F32 form. Each keeps the truth's likeliest tokens, and the one that
    /// was taken. It is `None` if a row has too few tokens in common with its truth.
    pub fn new(tokens: Vec<u32>, rounded: &[Row], truth: &[Row]) -> Option<Self> {
        let pair = |(rounded, truth): (&Row, &Row)| {
            let rank = |token: u32| truth.0.iter().position(|entry| entry.0 == token);
            let is_kept = |entry: &&(u32, f32)| entry.0 == rounded.best() || rank(entry.0).is_some_and(|at| at < KEPT);
            let row = Row(rounded.0.iter().filter(is_kept).copied().collect());
            let values: Vec<f32> = row.0.iter().map(|entry| Some(truth.0[rank(entry.0)?].1)).collect::<Option<_>>()?;
            let has_leaders = truth.0[..2].iter().all(|leader| row.tokens().contains(&leader.0));
            has_leaders.then_some((row, values))
        };
        let (decode, truth) = rounded.iter().zip(truth).map(pair).collect::<Option<_>>()?;
        Some(Self { tokens, decode, truth, prompt: Vec::new() })
    }

    /// The prompt, and the first `steps` tokens of the continuation.
    fn after(&self, steps: usize) -> Vec<u32> {
        self.tokens.iter().copied().chain(self.decode[..steps].iter().map(Row::best)).collect()
    }

    fn question(&self, rows: &[Row], decoded: bool) -> Question {
        let (tokens, ids) = (self.after(rows.len() - 1), rows.iter().map(Row::tokens).collect());
        let prompt = if decoded { self.tokens.len() } else { tokens.len() };
        Question { tokens, prompt, first: self.tokens.len() - 1, ids }
    }

    /// Its rows beside their truth.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        self.decode.iter().zip(&self.truth).map(|(row, truth)| Position {
            tokens: row.tokens(),
            truth: truth.iter().copied().map(f64::from).collect(),
            yardstick: row.0.iter().map(|entry| entry.1.into()).collect(),
        })
    }

    /// A prompt, and the tokens that every right engine gives after it: the longest stretch without a near tie, or
    /// without a truth the first.
    pub fn certain(&self, margin: f64) -> [Vec<u32>; 2] {
        let is_sure = |(row, truth): (&Row, Position)| truth.leader().0 == row.best() && truth.leader().1 > margin;
        let sure: Vec<bool> = match self.truth.is_empty() {
            true => self.decode.iter().map(|row| row.gap() > margin).collect(),
            false => self.decode.iter().zip(self.positions()).map(is_sure).collect(),
        };
        let length = |start: usize| sure[start..].iter().take_while(|&&sure| sure).count();
        let start = (0..self.truth.len()).rev().max_by_key(|&start| length(start)).unwrap_or(0);
        [self.after(start), self.decode[start..][..length(start)].iter().map(Row::best).collect()]
    }

    fn is_whole(&self, has_truth: bool) -> bool {
        let widths = |rows: &[Row]| rows.iter().map(|row| row.0.len()).collect::<Vec<_>>();
        let is_matched = match has_truth {
            true => self.truth.iter().map(Vec::len).eq(widths(&self.decode)),
            false => self.prompt.len() == self.decode.len() && self.truth.is_empty(),
        };
        let has_rows = !self.decode.is_empty() && self.decode.iter().chain(&self.prompt).all(|row| row.0.len() >= 2);
        is_matched && has_rows && !self.tokens.is_empty()
    }
}

impl Reference {
    /// Whether it holds llama.cpp's truth, as all do but those of version 1.
    pub fn has_truth(&self) -> bool {
        !self.format.ends_with("/1")
    }

    /// Whether no row is missing. Nothing else may be called unless it is.
    pub fn is_whole(&self) -> bool {
        !self.cases.is_empty() && self.cases.iter().all(|case| case.is_whole(self.has_truth()))
    }

    /// The length of each sequence that is asked about.
    pub fn lengths(&self) -> Vec<usize> {
        self.cases.iter().map(|case| case.tokens.len() + case.decode.len() - 1).collect()
    }

    fn answers<E>(&self, decoded: bool, ask: Ask<E>) -> Result<Vec<(Position, Answer)>, E> {
        let mut pairs = Vec::new();
        for case in &self.cases {
            pairs.extend(case.positions().zip(ask(case.question(&case.decode, decoded))?));
        }
        Ok(pairs)
    }

    /// How an engine agrees with the truth, through its prompt and its decode kernels. llama.cpp is the yardstick.
    pub fn agreement<E>(&self, on_cpu: bool, margin: f64, ask: Ask<E>) -> Result<[Agreement; 2], E> {
        // With float weights llama.cpp rounds only the cache, and a GPU's attention rounds its queries and weights too.
        let floor = if on_cpu { 0.001 } else { 0.005 };
        let mut through = |decoded| Ok(Agreement::new(&self.answers(decoded, ask)?, floor, margin));
        Ok([through(false)?, through(true)?])
    }

    /// How far our truth is from llama.cpp's, which says whether the program is the model.
    pub fn distance<E>(&self, truth: Ask<E>) -> Result<Distance, E> {
        let pairs = self.answers(false, truth)?;
        Ok(Distance::between(pairs.iter().map(|(theirs, ours)| (&theirs.truth[..], &ours.logprobs[..]))))
    }

    /// The margin that its own rows call for.
    pub fn measured_margin(&self) -> f64 {
        agreement::margin(&self.cases.iter().flat_map(Case::positions).collect::<Vec<_>>())
    }

    /// How an engine agrees with a recording of version 1, through its prompt and its decode kernels.
    pub fn fixed_agreement<E>(&self, margin: f64, ask: Ask<E>) -> Result<[FixedAgreement; 2], E> {
        let mut through = |decoded| {
            let mut pairs = Vec::new();
            for case in &self.cases {
                let rows = if decoded { &case.decode } else { &case.prompt };
                pairs.extend(rows.iter().zip(ask(case.question(rows, decoded))?));
            }
            Ok(FixedAgreement::new(&pairs, margin))
        };
        Ok([through(false)?, through(true)?])
    }
}

/// The most that the median distance from a recording of version 1 may be. Without a truth, no bound can be measured.
pub fn fixed_bound(quantized_weights: bool, kv: &str, on_cpu: bool) -> f64 {
    match (quantized_weights, kv, on_cpu) {
        (true, ..) => 0.15,
        (false, "f16" | "f32", true) => 0.005,
        _ => 0.02,
    }
}

/// How our rows compare with those of a recording of version 1, through one kind of kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct FixedAgreement {
    pub positions: usize,
    pub near_ties: usize,
    /// The other positions at which we chose another token.
    pub wrong: usize,
    pub first_wrong: Option<String>,
    /// Over every recorded log-probability.
    pub median_distance: f64,
    pub max_distance: f64,
}

impl FixedAgreement {
    fn new(rows: &[(&Row, Answer)], margin: f64) -> Self {
        let distances = || {
            let pairs = rows.iter().flat_map(|(row, ours)| row.0.iter().zip(&ours.logprobs));
            pairs.map(|(theirs, ours)| (f64::from(theirs.1) - ours).abs())
        };
        let wrong = || rows.iter().enumerate().filter(|(_, (row, ours))| row.gap() > margin && ours.best != row.best());
        Self {
            positions: rows.len(),
            near_ties: rows.iter().filter(|(row, _)| row.gap() <= margin).count(),
            wrong: wrong().count(),
            first_wrong: wrong().next().map(|(at, (row, ours))| {
                format!("row {at}: {} for {}, which leads by {:.3}", ours.best, row.best(), row.gap())
            }),
            median_distance: tidy(quantile(distances(), 0.5)),
            max_distance: tidy(quantile(distances(), 1.0)),
        }
    }

    /// The verdict. With near ties at a tenth of the positions, too little is being checked.
    pub fn passes(&self, bound: f64) -> bool {
        self.wrong == 0 && 10 * self.near_ties < self.positions && self.median_distance <= bound
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty rows, of which the first `ties` are near ties and the first `flips` have the other token.
    fn passes(ties: usize, flips: usize, shift: f64) -> bool {
        let row = |at| Row(vec![(1, -1.0), (2, if at < ties { -1.01 } else { -2.0 })]);
        let rows: Vec<Row> = (0..20).map(row).collect();
        let ours = |(at, row): (usize, &Row)| Answer {
            best: if at < flips { 2 } else { 1 },
            logprobs: row.0.iter().map(|entry| f64::from(entry.1) + shift).collect(),
        };
        let pairs: Vec<_> = rows.iter().zip(rows.iter().enumerate().map(ours)).collect();
        FixedAgreement::new(&pairs, 0.05).passes(0.005)
    }

    #[test]
    fn each_condition_of_version_1_can_fail_alone() {
        assert!(passes(1, 1, 0.004));
        assert!(!passes(1, 2, 0.004), "another token where the reference is sure");
        assert!(!passes(2, 1, 0.004), "a tenth of the positions are near ties");
        assert!(!passes(1, 1, -0.006), "too far");
    }

    #[test]
    fn the_certain_stretch_is_the_longest_between_near_ties() {
        let leads = [1.0, 0.1, 1.0, 1.0, -1.0, 1.0];
        let decode = (10..16).map(|token| Row(vec![(token, -1.0), (0, -2.0)])).collect();
        let truth = leads.iter().map(|lead| vec![-2.0, -2.0 - lead]).collect();
        let case = Case { tokens: vec![5], decode, truth, prompt: Vec::new() };
        assert_eq!(case.certain(0.5), [vec![5, 10, 11], vec![12, 13]]);
    }
}
