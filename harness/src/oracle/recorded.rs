//! The oracles that answer to a recording from llama.cpp.

use super::reference::{self, Agreement, Case, Reference, Row};
use super::{Finding, Kind, Observer, Oracle};
use crate::error::Stop;
use crate::executor::protocol::Score;

impl Observer<'_> {
    pub(super) fn recorded(&mut self, oracle: &Oracle) -> Result<Finding, Stop> {
        let references = self.references;
        let Some((file, reference)) = references.find(self.model, self.arm.kv()).map_err(Stop::failed)? else {
            return Ok(Finding::Missing(format!("none is recorded for this file with {} KV", self.arm.kv())));
        };
        if oracle.kind == Kind::Exact {
            return self.recorded_continuations(reference);
        }
        let margin = oracle.margin.unwrap_or(reference.margin);
        Ok(Finding::Reference {
            file: file.clone(),
            bound: oracle.bound.unwrap_or(reference::bound(self.model.quantized, self.arm.kv(), self.on_cpu)),
            margin,
            prompt: self.agreement(reference, margin, |case| (&case.prompt, case.forced().len()))?,
            decode: self.agreement(reference, margin, |case| (&case.decode, case.tokens.len()))?,
        })
    }

    fn recorded_continuations(&mut self, reference: &Reference) -> Result<Finding, Stop> {
        let (mut ours, mut recorded) = (Vec::new(), Vec::new());
        for case in &reference.cases {
            let certain = case.certain(reference.margin);
            if !certain.is_empty() {
                let reply = self.reply(case.tokens.clone(), certain.len(), false)?;
                ours.push(self.spelt(reply.tokens));
                recorded.push(self.spelt(certain));
            }
        }
        Ok(Finding::Continuations { ours, recorded: Some(recorded) })
    }

    /// `path` gives a case's rows, and how many of its tokens take the prompt kernels.
    fn agreement(
        &mut self,
        reference: &Reference,
        margin: f64,
        path: fn(&Case) -> (&Vec<Row>, usize),
    ) -> Result<Agreement, Stop> {
        let mut pairs = Vec::new();
        for case in &reference.cases {
            let (rows, prompt) = path(case);
            let ids = rows.iter().map(|row| row.0.iter().map(|entry| entry.0).collect()).collect();
            let score = Score { tokens: case.forced(), prompt, first: case.tokens.len() - 1, ids, ..Score::default() };
            let ours = self.worker.score(score)?;
            if ours.len() != rows.len() {
                return Err(Stop::failed(format!("the engine gave {} of {} rows of logits", ours.len(), rows.len())));
            }
            pairs.extend(rows.iter().zip(ours));
        }
        Ok(Agreement::new(&pairs, margin))
    }
}
