//! Questions a loaded engine on behalf of an oracle.

use super::reference::{self, Agreement, Case, Reference, References, Row};
use super::{Continuation, Finding, Kind};
use crate::error::Stop;
use crate::executor::protocol::Score;
use crate::executor::worker_client::Worker;
use crate::executor::{Executor, Generation, Request};
use crate::experiment::{Against, Arm, Experiment};
use crate::model::Model;
use crate::stats;
use crate::workload::Library;
use std::path::Path;
use strata_text::Token;

/// One loaded arm, and what oracles need beside it.
pub struct Observer<'a> {
    pub experiment: &'a Experiment,
    pub arm: &'a Arm,
    pub model: &'a Model,
    pub worker: &'a mut Worker,
    pub on_cpu: bool,
    pub references: &'a References,
    pub library: &'a mut Library,
    /// A folder in which one arm leaves its distributions for another.
    pub scratch: &'a Path,
}

impl Observer<'_> {
    pub fn observe(&mut self, number: usize) -> Result<Finding, Stop> {
        match self.find(number) {
            Err(Stop::Refused(why)) => Ok(Finding::Missing(why)),
            found => found,
        }
    }

    fn find(&mut self, number: usize) -> Result<Finding, Stop> {
        let (experiment, references) = (self.experiment, self.references);
        let oracle = &experiment.oracles[number];
        let setup_of = |name: &str| experiment.arm(name).map(|arm| arm.setup);
        let checks = || experiment.checks.iter().filter(|check| check.oracle == number);
        let own = checks().find(|check| setup_of(&check.arm) == Some(self.arm.setup)).map(|check| &check.against);
        if own == Some(&Against::Recording) {
            let Some((file, reference)) = references.find(self.model, self.arm.kv()).map_err(Stop::failed)? else {
                return Ok(Finding::Missing(format!("none is recorded for this file with {} KV", self.arm.kv())));
            };
            if oracle.kind == Kind::Exact {
                return self.recorded_continuations(reference);
            }
            let margin = oracle.margin.unwrap_or(reference.margin);
            return Ok(Finding::Reference {
                file: file.clone(),
                bound: oracle.bound.unwrap_or(reference::bound(self.model.quantized, self.arm.kv(), self.on_cpu)),
                margin,
                prompt: self.agreement(reference, margin, |case| (&case.prompt, case.forced().len()))?,
                decode: self.agreement(reference, margin, |case| (&case.decode, case.tokens.len()))?,
            });
        }
        let prompts = (0..oracle.prompts).map(|index| oracle.prompt(self.library, self.model, index));
        let prompts = prompts.collect::<anyhow::Result<Vec<_>>>().map_err(Stop::failed)?;
        if oracle.kind == Kind::Quality {
            let against = |against: &Against| setup_of(against.arm()?);
            let is_wanted = checks().any(|check| against(&check.against) == Some(self.arm.setup));
            return self.quality(number, prompts, is_wanted, own.and_then(against));
        }
        let replies =
            prompts.into_iter().map(|prompt| self.reply(prompt, oracle.new_tokens, oracle.kind == Kind::Invariance));
        let replies = replies.collect::<Result<Vec<_>, _>>()?;
        Ok(if oracle.kind == Kind::Invariance {
            let folded =
                |reply: Generation| reply.digests.iter().map(|digest| (digest ^ digest >> 32) as u32).collect();
            Finding::Digests(replies.into_iter().map(folded).collect())
        } else {
            Finding::Continuations {
                ours: replies.into_iter().map(|reply| self.spelt(reply.tokens)).collect(),
                recorded: None,
            }
        })
    }

    fn reply(&mut self, prompt: Vec<Token>, new_tokens: usize, digests: bool) -> Result<Generation, Stop> {
        let reply = self.worker.generate(&[Request { digests, ..Request::new(prompt, new_tokens) }])?.swap_remove(0);
        if digests && reply.digests.len() != new_tokens {
            return Err(Stop::failed(format!("the engine hashed {} of {new_tokens} steps", reply.digests.len())));
        }
        Ok(reply)
    }

    fn spelt(&self, tokens: Vec<Token>) -> Continuation {
        Continuation { text: self.model.tokenizer.decode(&tokens), tokens }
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

    /// Scores the second half of each text, where every position has a history to attend to.
    fn quality(
        &mut self,
        number: usize,
        texts: Vec<Vec<Token>>,
        save: bool,
        against: Option<usize>,
    ) -> Result<Finding, Stop> {
        let mut positions = Vec::new();
        for (index, mut tokens) in texts.into_iter().enumerate() {
            let file = |setup: usize| self.scratch.join(format!("logits-{number}-{setup}-{index}"));
            let against = against.map(file).filter(|file| file.exists());
            let first = tokens.len() / 2 - 1;
            let ids = tokens[first + 1..].iter().map(|&next| vec![next]).collect();
            tokens.pop();
            let save = save.then(|| file(self.arm.setup));
            positions.extend(self.worker.score(Score { prompt: tokens.len(), tokens, first, ids, save, against })?);
        }
        let compared = || positions.iter().filter_map(|position| Some((position.best, position.against?)));
        let surprise = stats::mean(positions.iter().flat_map(|position| &position.logprobs).map(|logprob| -logprob));
        Ok(Finding::Quality {
            positions: positions.len(),
            perplexity: stats::tidy(surprise.unwrap_or_default().min(700.0).exp()),
            kl: stats::mean(compared().map(|(_, (kl, _))| kl)).map(stats::tidy),
            top1: stats::mean(compared().map(|(best, (_, theirs))| (best == theirs).into())).map(stats::tidy),
        })
    }
}
