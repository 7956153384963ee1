//! The quality oracle: distributions on real text, against another arm's.

use super::{Finding, Observer, Oracle};
use crate::error::Stop;
use crate::executor::protocol::Score;
use crate::report::format::number;
use crate::stats;
use serde::{Deserialize, Serialize};
use strata_text::Token;

/// The arm that others answer to has only a perplexity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    pub positions: usize,
    pub perplexity: f64,
    pub kl: Option<f64>,
    pub top1: Option<f64>,
}

impl Observer<'_> {
    /// Scores the second half of each text, where every position has a history to attend to.
    pub(super) fn quality(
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
        Ok(Finding::Quality(Quality {
            positions: positions.len(),
            perplexity: stats::tidy(surprise.unwrap_or_default().min(700.0).exp()),
            kl: stats::mean(compared().map(|(_, (kl, _))| kl)).map(stats::tidy),
            top1: stats::mean(compared().map(|(best, (_, theirs))| (best == theirs).into())).map(stats::tidy),
        }))
    }
}

pub fn judge(oracle: &Oracle, ours: &Quality, theirs: &Quality) -> Result<(bool, String), String> {
    let (kl, top1) = ours.kl.zip(ours.top1).ok_or("the other arm left nothing to compare with")?;
    let (positions, ours, theirs) = (ours.positions, ours.perplexity, theirs.perplexity);
    let limit = |word, limit: Option<f64>| limit.map(|limit| format!(" (at {word} {limit})")).unwrap_or_default();
    let detail = format!(
        "KL {kl:.5}{}, top-1 {top1:.3}{}, perplexity {} / {} = {:.4}{}, over {positions} positions",
        limit("most", oracle.max_kl),
        limit("least", oracle.min_top1),
        number(ours),
        number(theirs),
        ours / theirs,
        limit("most", oracle.max_perplexity_ratio),
    );
    let passed = oracle.max_kl.is_none_or(|most| kl <= most)
        && oracle.min_top1.is_none_or(|least| top1 >= least)
        && oracle.max_perplexity_ratio.is_none_or(|most| ours / theirs <= most);
    Ok((passed, detail))
}
