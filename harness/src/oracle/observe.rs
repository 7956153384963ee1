//! Questions a loaded engine on behalf of an oracle.

use super::reference::References;
use crate::error::Stop;
use crate::evidence::{Continuation, Digests, Finding};
use crate::executor::worker_client::Worker;
use crate::executor::{Executor, Generation, Request};
use crate::experiment::{Against, Arm, Experiment, Kind};
use crate::model::Model;
use crate::progress::Progress;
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
    pub progress: &'a Progress,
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
        let experiment = self.experiment;
        let oracle = &experiment.oracles[number];
        let setup_of = |name: &str| experiment.arm(name).map(|arm| arm.setup);
        let checks = || experiment.checks.iter().filter(|check| check.oracle == number);
        let own = checks().find(|check| setup_of(&check.arm) == Some(self.arm.setup)).map(|check| &check.against);
        if own == Some(&Against::Recording) {
            return self.recorded(oracle);
        }
        if oracle.kind == Kind::Task {
            return self.task(oracle);
        }
        let prompts = (0..oracle.prompts).map(|index| oracle.prompt(self.library, self.model, index));
        let prompts = prompts.collect::<anyhow::Result<Vec<_>>>().map_err(Stop::failed)?;
        if oracle.kind == Kind::Truth {
            return self.truth(oracle, prompts);
        }
        if oracle.kind == Kind::Quality {
            let against = |against: &Against| setup_of(against.arm()?);
            let is_wanted = checks().any(|check| against(&check.against) == Some(self.arm.setup));
            return self.quality(number, prompts, is_wanted, own.and_then(against));
        }
        if oracle.kind == Kind::Invariance {
            let digests = prompts.into_iter().map(|prompt| self.digests(prompt, oracle.new_tokens));
            return digests.collect::<Result<_, _>>().map(Finding::Digests);
        }
        let replies = prompts.into_iter().map(|prompt| self.reply(prompt, oracle.new_tokens, false));
        let replies = replies.collect::<Result<Vec<_>, _>>()?;
        let ours = replies.into_iter().map(|reply| self.spelt(reply.tokens)).collect();
        Ok(Finding::Continuations { ours, recorded: None })
    }

    fn digests(&mut self, mut prompt: Vec<Token>, new_tokens: usize) -> Result<Digests, Stop> {
        let folded = |digest: &u64| (digest ^ digest >> 32) as u32;
        let reply = self.reply(prompt.clone(), new_tokens, true)?;
        let mut digests = Digests { steps: reply.digests.iter().map(folded).collect(), read: None };
        if let [before @ .., _] = &reply.tokens[..] {
            prompt.extend(before);
            digests.read = self.reply(prompt, 1, true)?.digests.first().map(folded);
        }
        Ok(digests)
    }

    pub(super) fn reply(&mut self, prompt: Vec<Token>, new_tokens: usize, digests: bool) -> Result<Generation, Stop> {
        let reply = self.worker.generate(&[Request { digests, ..Request::new(prompt, new_tokens) }])?.swap_remove(0);
        if digests && reply.digests.len() != new_tokens {
            return Err(Stop::failed(format!("the engine hashed {} of {new_tokens} steps", reply.digests.len())));
        }
        Ok(reply)
    }

    pub(super) fn spelt(&self, tokens: Vec<Token>) -> Continuation {
        Continuation { text: self.model.tokenizer.decode(&tokens), tokens }
    }
}
