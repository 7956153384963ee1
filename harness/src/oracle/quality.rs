//! The quality oracle: distributions on real text, against another arm's. Without a bound it only measures.

use super::Observer;
use crate::error::Stop;
use crate::evidence::{Finding, Quality, Stretch};
use crate::executor::protocol::{Score, Scored};
use crate::experiment::{Kind, Oracle, Prompt};
use crate::format::number;
use crate::host::{files, hash};
use crate::stats::batches::{self, Batch};
use crate::stats::{self, tidy};
use strata_gguf::Rng;
use strata_text::Token;

/// The most stretches that a text's positions are cut into. Longer ones would be too few to give an interval, and
/// shorter ones too much like their neighbours.
const STRETCHES: usize = 10;

impl Quality {
    fn new(positions: &[Scored]) -> Self {
        let count = (positions.len() / 16).clamp(2, STRETCHES).min(positions.len());
        let start = |index: usize| index * positions.len() / count;
        Self { stretches: (0..count).map(|index| Stretch::new(&positions[start(index)..start(index + 1)])).collect() }
    }

    pub fn positions(&self) -> usize {
        self.stretches.iter().map(|stretch| stretch.positions).sum()
    }

    /// One figure of each stretch that has it.
    pub fn batches(&self, figure: fn(&Stretch) -> Option<f64>) -> Vec<Batch> {
        self.stretches.iter().filter_map(|stretch| Some((stretch.positions, figure(stretch)?))).collect()
    }

    pub fn is_compared(&self) -> bool {
        self.stretches.iter().any(|stretch| stretch.kl.is_some())
    }
}

impl Stretch {
    fn new(positions: &[Scored]) -> Self {
        let compared = || positions.iter().filter_map(|position| Some((position.best, position.against?)));
        let surprise = stats::mean(positions.iter().flat_map(|position| &position.logprobs).map(|logprob| -logprob));
        Self {
            positions: positions.len(),
            surprise: tidy(surprise.unwrap_or_default()),
            kl: stats::mean(compared().map(|(_, (kl, _))| kl)).map(tidy),
            top1: stats::mean(compared().map(|(best, (_, theirs))| (best == theirs).into())).map(tidy),
            each_kl: compared().map(|(_, (kl, _))| format!("{kl:.2e}").parse().unwrap_or(kl)).collect(),
        }
    }
}

impl Oracle {
    /// Whether it has no bound, so that it cannot fail and is no check.
    pub fn only_measures(&self) -> bool {
        let bounds = [self.max_kl, self.min_top1, self.max_perplexity_ratio, self.min_accuracy, self.max_accuracy_loss];
        matches!(self.kind, Kind::Quality | Kind::Task) && bounds == [None; 5]
    }

    /// What a report calls its text.
    pub fn text_name(&self) -> String {
        match (&self.file, self.workload(self.prompt_tokens).prompt) {
            (Some(file), _) => file.clone(),
            (None, Prompt::Text) => "built-in text".to_owned(),
            (None, prompt) => format!("{prompt:?}").to_lowercase(),
        }
    }
}

/// Tokens that are read as one prompt, and how many at their end are predicted.
struct Window {
    tokens: Vec<Token>,
    scored: usize,
}

impl Window {
    /// Its second half is scored, where every position has a history to attend to.
    fn new(tokens: Vec<Token>) -> Self {
        Self { scored: tokens.len() - (tokens.len() / 2).max(1), tokens }
    }
}

/// Windows that are spread evenly over a text, each after the tokens of `opening`. No position is scored twice, so a
/// text that is too short gives fewer. `origin`, from 0 to 1, moves them through the room that is to spare.
fn windows(opening: &[Token], text: &[Token], length: usize, count: usize, origin: f64) -> Vec<Window> {
    let (taken, step) = (length.saturating_sub(opening.len()).min(text.len()), length.div_ceil(2));
    let spare = text.len().saturating_sub(taken + (count - 1) * step) as f64;
    let (mut windows, mut done) = (Vec::new(), 0);
    for index in 0..count {
        let end = text.len().min(taken + index * step + (spare * (index as f64 + origin) / count as f64) as usize);
        let window = Window::new([opening, &text[end - taken..end]].concat());
        windows.extend((end > done).then_some(Window { scored: window.scored.min(end - done), ..window }));
        done = end;
    }
    windows
}

impl Observer<'_> {
    /// `prompts` are the oracle's own. With `save` the distributions are left for other arms, and `against` is the
    /// setup whose distributions these are compared with.
    pub(super) fn quality(
        &mut self,
        number: usize,
        prompts: Vec<Vec<Token>>,
        save: bool,
        against: Option<usize>,
    ) -> Result<Finding, Stop> {
        let oracle = &self.experiment.oracles[number];
        let workload = oracle.workload(oracle.prompt_tokens);
        let windows = if workload.prompt == Prompt::Text {
            let text = self.library.text(self.model, &workload).map_err(Stop::failed)?;
            let origin = Rng::new(oracle.seed).uniform().into();
            windows(&self.model.tokenizer.encode(""), text, oracle.prompt_tokens, oracle.prompts, origin)
        } else {
            prompts.into_iter().map(Window::new).collect()
        };
        let mut positions = Vec::new();
        for window in windows {
            positions.extend(self.score_window(window, save, against)?);
        }
        Ok(Finding::Quality(Quality::new(&positions)))
    }

    /// The files are named by the tokens. So oracles that differ only in their bounds share the work, and models whose
    /// tokenizers differ are never compared.
    fn score_window(&mut self, window: Window, save: bool, against: Option<usize>) -> Result<Vec<Scored>, Stop> {
        let Window { mut tokens, scored } = window;
        let sizes = [scored, self.model.tokenizer.len()].map(|size| size as u32);
        let text = hash::short(sizes.into_iter().chain(tokens.iter().copied()));
        let sketches = |setup: usize| self.scratch.join(format!("sketches-{text}-{setup}"));
        let (own, other) = (self.arm.setup, against.filter(|&setup| sketches(setup).exists()));
        let scores = self.scratch.join(format!("scores-{text}-{own}-{other:?}"));
        let save = save.then(|| sketches(own)).filter(|file| !file.exists());
        if let Some(known) = std::fs::read(&scores).ok().filter(|_| save.is_none()) {
            return serde_json::from_slice(&known).map_err(Stop::failed);
        }
        let first = tokens.len() - scored - 1;
        let ids = tokens[first + 1..].iter().map(|&next| vec![next]).collect();
        tokens.pop();
        let (partial, against) = (self.scratch.join("sketches.partial"), other.map(sketches));
        let score =
            Score { prompt: tokens.len(), tokens, first, ids, save: save.as_ref().map(|_| partial.clone()), against };
        let positions = self.worker.score(score)?;
        save.map_or(Ok(()), |file| std::fs::rename(partial, file)).map_err(Stop::failed)?;
        files::write(&scores, serde_json::to_vec(&positions).map_err(Stop::failed)?).map_err(Stop::failed)?;
        Ok(positions)
    }
}

pub fn judge(oracle: &Oracle, ours: &Quality, theirs: &Quality) -> Result<(bool, String), String> {
    let kl = batches::positive_mean(&ours.batches(|stretch| stretch.kl));
    let top1 = batches::share(&ours.batches(|stretch| stretch.top1));
    let (kl, top1) = kl
        .zip(top1)
        .map(|(kl, top1)| (kl.value, top1.value))
        .ok_or("the other arm left nothing to compare with, as when its model has another tokenizer")?;
    let perplexity = |side: &Quality| {
        batches::geometric_mean(&side.batches(|stretch| Some(stretch.surprise))).map_or(f64::NAN, |mean| mean.value)
    };
    let (positions, ours, theirs) = (ours.positions(), perplexity(ours), perplexity(theirs));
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

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn no_position_is_scored_twice(
            spare in 0..400u32, half in 2..40usize, count in 1..12usize, opens: bool, origin in 0.0..1.0,
        ) {
            let text: Vec<Token> = (1..=2 * half as u32 + spare).collect();
            let windows = windows(&[0][..usize::from(opens)], &text, 2 * half, count, origin);
            let scored: Vec<_> = windows.iter().flat_map(|window| &window.tokens[2 * half - window.scored..]).collect();
            prop_assert!(scored.is_sorted_by(|a, b| a < b));
            prop_assert!(scored.len() == count * half || text.len() < (count + 1) * half);
        }
    }
}
