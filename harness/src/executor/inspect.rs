//! The commands for which a worker lends its backend to the naive operations.

use crate::error::Stop;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::PathBuf;
use strata_oracles::recording::Question;
use strata_oracles::truth::{self, Budget, Differences, Observations, Role};
use strata_runtime::{Engine, Token};

/// Tokens, of which the first `prompt` take the prompt kernels and the rest are decoded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    pub tokens: Vec<Token>,
    pub prompt: usize,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Inspect {
    /// Gives [`truth::Findings`].
    Examine { sequences: Vec<Sequence>, seconds: f64 },
    /// Gives the truth's answers, unless those for sequences of all these `lengths` would take too long.
    TrueAnswers { question: Question, lengths: Vec<usize>, seconds: f64 },
    /// Gives a [`truth::Difference`] for each operation.
    Differences { sequence: Sequence, path: PathBuf, role: Role },
}

/// The naive operations get what the engine has left of its RAM.
fn budget(engine: &Engine, lengths: Vec<usize>, seconds: f64) -> Budget {
    let plan = engine.plan();
    let held =
        strata_system::resident_bytes(std::process::id()).map_or(plan.ram_mib * 1024.0 * 1024.0, |held| held as f64);
    Budget::new(lengths, seconds, plan.ram_budget_bytes as f64 - held)
}

impl Inspect {
    pub fn answer(self, engine: &Engine) -> Result<Value, Stop> {
        let answer = match self {
            Self::Examine { sequences, seconds } => {
                let budget = budget(engine, sequences.iter().map(|it| it.tokens.len()).collect(), seconds);
                let mut seen = Observations::default();
                for Sequence { tokens, prompt } in sequences {
                    let budget = budget.clone();
                    seen.extend(engine.inspect(tokens, move |lent| truth::examine(lent, prompt, &budget))?);
                }
                serde_json::to_value(seen.judge())
            }
            Self::TrueAnswers { question, lengths, seconds } => {
                let (budget, tokens) = (budget(engine, lengths, seconds), question.tokens.clone());
                serde_json::to_value(engine.inspect(tokens, move |it| Ok(truth::true_answers(it, &question, &budget)))?)
            }
            Self::Differences { sequence: Sequence { tokens, prompt }, path, role } => {
                serde_json::to_value(engine.inspect(tokens, move |lent| Differences::find(lent, prompt, &path, role))?)
            }
        };
        answer.map_err(Stop::failed)
    }
}
