//! The oracles that answer to a recording from llama.cpp.

use super::Observer;
use crate::error::Stop;
use crate::evidence::{Finding, Judged};
use crate::executor::inspect::Inspect;
use crate::executor::protocol::Score;
use crate::experiment::{Kind, Oracle};
use strata_oracles::agreement::{Agreement, Answer, Distance};
use strata_oracles::recording::{Question, Reference, fixed_bound};

impl Observer<'_> {
    pub(super) fn recorded(&mut self, oracle: &Oracle) -> Result<Finding, Stop> {
        if self.arm.is_stretched() {
            return Ok(Finding::Missing("none can be recorded with `rope_scale`".into()));
        }
        let (references, on_cpu) = (self.references, self.on_cpu);
        let Some((file, reference)) = references.find(self.model, self.arm.kv()).map_err(Stop::failed)? else {
            return Ok(Finding::Missing(format!("none is recorded for this file with {} KV", self.arm.kv())));
        };
        if oracle.kind == Kind::Exact {
            return self.recorded_continuations(reference);
        }
        let (file, margin) = (file.clone(), oracle.margin.unwrap_or(reference.margin));
        if !reference.has_truth() {
            let bound = oracle.bound.unwrap_or(fixed_bound(self.model.quantized, self.arm.kv(), on_cpu));
            let [prompt, decode] = reference.fixed_agreement(margin, &mut |question| self.answers(question))?;
            return Ok(Finding::Reference { file, bound, margin, prompt, decode });
        }
        let paths = reference.agreement(on_cpu, margin, &mut |question| self.answers(question))?;
        let [prompt, decode] =
            paths.map(|path| Agreement { allowed: oracle.bound.map_or(path.allowed, Distance::bounded), ..path });
        Ok(Finding::Truth(Judged::Recorded { file, prompt, decode, program: self.program(reference, oracle)? }))
    }

    fn answers(&mut self, Question { tokens, prompt, first, ids }: Question) -> Result<Vec<Answer>, Stop> {
        let rows = ids.len();
        let ours = self.worker.score(Score { tokens, prompt, first, ids, ..Score::default() })?;
        if ours.len() != rows {
            return Err(Stop::failed(format!("the engine gave {} of {rows} rows of logits", ours.len())));
        }
        Ok(ours.into_iter().map(|ours| Answer { best: ours.best, logprobs: ours.logprobs }).collect())
    }

    /// How far our truth is from the recording's, if the oracle has the time for it.
    fn program(&mut self, reference: &Reference, oracle: &Oracle) -> Result<Option<Distance>, Stop> {
        let distance = reference.distance(&mut |question| {
            let asked = Inspect::TrueAnswers { question, lengths: reference.lengths(), seconds: oracle.seconds };
            self.worker.inspect::<Option<Vec<Answer>>>(asked).map_err(Some)?.ok_or(None)
        });
        distance.map(Some).or_else(|stop| stop.map_or(Ok(None), Err))
    }

    fn recorded_continuations(&mut self, reference: &Reference) -> Result<Finding, Stop> {
        let (mut ours, mut recorded) = (Vec::new(), Vec::new());
        for [prompt, certain] in reference.cases.iter().map(|case| case.certain(reference.margin)) {
            if !certain.is_empty() {
                let reply = self.reply(prompt, certain.len(), false)?;
                ours.push(self.spelt(reply.tokens));
                recorded.push(self.spelt(certain));
            }
        }
        Ok(Finding::Continuations { ours, recorded: Some(recorded) })
    }
}
