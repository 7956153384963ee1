//! The task oracle: questions with known answers. Without a bound it only measures.

mod file;
mod generated;

#[cfg(fuzzing)]
pub use file::parse;

use super::Observer;
use crate::error::{BadInput, Stop};
use crate::evidence::{Answer, Finding};
use crate::executor::protocol::Score;
use crate::experiment::Oracle;
use crate::format::percent;
use crate::stats::{Estimate, shares, tidy};
use crate::workload::Library;
use regex_lite::Regex;
use std::collections::BTreeMap;

/// The questions of the built-in task, unless the oracle says otherwise.
const GENERATED: usize = 120;

#[derive(Debug)]
pub struct Question {
    id: String,
    prompt: String,
    /// With none, the answer is generated.
    choices: Vec<String>,
    /// Any of these is right.
    answers: Vec<String>,
    /// Finds the answer in a reply.
    pattern: Option<Regex>,
}

impl Oracle {
    /// What a report calls its task.
    pub fn task_name(&self) -> &str {
        self.file.as_deref().unwrap_or("built-in task")
    }

    pub fn task(&self, library: &mut Library) -> anyhow::Result<Vec<Question>> {
        let mut questions = match &self.file {
            Some(name) => file::parse(library.read(name)?).map_err(|problem| BadInput(format!("{name}{problem}")))?,
            None => generated::questions(self.seed, self.questions.unwrap_or(GENERATED)),
        };
        questions.truncate(self.questions.unwrap_or(usize::MAX));
        let pattern = self.pattern.as_deref().map(Regex::new).transpose()?;
        questions.iter_mut().for_each(|question| question.pattern = question.pattern.take().or(pattern.clone()));
        Ok(questions)
    }
}

impl Question {
    /// The answer in a reply: what comes before `stop`, or the pattern's first group there, or else its whole match.
    fn answer_in<'a>(&self, reply: &'a str, stop: &str) -> &'a str {
        let reply = reply.split_once(stop).filter(|_| !stop.is_empty()).map_or(reply, |(before, _)| before);
        let found = |pattern: &Regex| {
            let groups = pattern.captures(reply)?;
            Some(groups.iter().skip(1).flatten().next().or(groups.get(0))?.as_str())
        };
        self.pattern.as_ref().map_or(reply, |pattern| found(pattern).unwrap_or_default()).trim()
    }
}

impl Observer<'_> {
    pub(super) fn task(&mut self, oracle: &Oracle) -> Result<Finding, Stop> {
        let questions = oracle.task(self.library).map_err(Stop::failed)?;
        self.progress.expect(questions.len());
        let answer = |question: Question| {
            self.progress.step(1, &format!("{}: {}", self.arm.name, oracle.task_name()));
            let logprobs = self.logprobs(&question)?;
            let best = (0..logprobs.len()).reduce(|best, at| if logprobs[at] > logprobs[best] { at } else { best });
            let given = match best {
                Some(best) => question.choices[best].trim().to_owned(),
                None => {
                    let tokenizer = &self.model.tokenizer;
                    let reply = self.reply(tokenizer.encode(&question.prompt), oracle.new_tokens, false)?.tokens;
                    let reply = tokenizer.decode(reply.split(|&token| tokenizer.is_end(token)).next().unwrap_or(&[]));
                    question.answer_in(&reply, oracle.stop.as_deref().unwrap_or("\n")).to_owned()
                }
            };
            let logprobs = logprobs.into_iter().map(tidy).collect();
            Ok(Answer { right: question.answers.contains(&given), id: question.id, given, logprobs })
        };
        questions.into_iter().map(answer).collect::<Result<_, _>>().map(Finding::Answers)
    }

    /// That of each choice after the prompt. As in lm-eval, white space between the two counts as the choice's.
    fn logprobs(&mut self, question: &Question) -> Result<Vec<f64>, Stop> {
        let (tokenizer, prompt) = (&self.model.tokenizer, &*question.prompt);
        let context = tokenizer.encode(prompt.trim_end());
        // Choices that differ only in their last token take one pass.
        let mut passes = BTreeMap::<_, Vec<_>>::new();
        for (index, choice) in question.choices.iter().enumerate() {
            let is_spaced = prompt.ends_with(char::is_whitespace) || choice.starts_with(char::is_whitespace);
            let whole = tokenizer.encode(&[prompt, if is_spaced { "" } else { " " }, choice].concat());
            let Some([before @ .., last]) = whole.get(context.len()..).filter(|_| !context.is_empty()) else {
                return Err(Stop::Refused(format!("in question {}, `{choice}` has no token of its own", question.id)));
            };
            passes.entry(before.to_vec()).or_default().push((index, *last));
        }
        let mut logprobs = vec![0.0; question.choices.len()];
        for (before, ends) in passes {
            let mut ids: Vec<_> = before.iter().map(|&token| vec![token]).collect();
            ids.push(ends.iter().map(|&(_, last)| last).collect());
            let tokens = [&context[..], &before].concat();
            let score = Score { prompt: tokens.len(), tokens, first: context.len() - 1, ids, ..Score::default() };
            let mut positions = self.worker.score(score)?;
            let last = positions.pop().ok_or_else(|| Stop::failed("the worker scored nothing"))?;
            let shared: f64 = positions.iter().flat_map(|position| &position.logprobs).sum();
            ends.iter().zip(last.logprobs).for_each(|(&(index, _), own)| logprobs[index] = shared + own);
        }
        Ok(logprobs)
    }
}

pub fn accuracy(answers: &[Answer]) -> Estimate {
    shares::share(answers.iter().filter(|answer| answer.right).count(), answers.len())
}

/// The number of questions that only they have right, and of those that only we have.
pub fn flips(ours: &[Answer], theirs: &[Answer]) -> [usize; 2] {
    [false, true].map(|right| ours.iter().zip(theirs).filter(|(a, b)| a.right == right && b.right != right).count())
}

pub fn judge(oracle: &Oracle, ours: &[Answer], theirs: Option<&[Answer]>) -> (bool, String) {
    let limit = |word, limit: Option<f64>| limit.map(|it| format!(" (at {word} {})", percent(it))).unwrap_or_default();
    let accuracy = accuracy(ours).value;
    let mut detail = format!("{} of {} right{}", percent(accuracy), ours.len(), limit("least", oracle.min_accuracy));
    let mut passed = oracle.min_accuracy.is_none_or(|least| accuracy >= tidy(least));
    if let Some([lost, gained]) = theirs.map(|theirs| flips(ours, theirs)) {
        let loss = -shares::paired_rise(gained, lost, ours.len()).value + 0.0;
        let most = limit("most", oracle.max_accuracy_loss);
        detail += &format!("; {lost} lost and {gained} gained, a loss of {}{most}", percent(loss));
        passed &= oracle.max_accuracy_loss.is_none_or(|most| loss <= tidy(most));
    }
    (passed, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_cut_from_the_reply() {
        let answer = |pattern: Option<&str>, stop| {
            let pattern = pattern.map(|pattern| Regex::new(pattern).unwrap());
            let question = Question { pattern, ..generated::questions(0, 1).remove(0) };
            question.answer_in(" 7 pears\nSo it is 12.", stop)
        };
        assert_eq!(answer(None, "\n"), "7 pears");
        assert_eq!(answer(Some(r"\d+"), "\n"), "7");
        assert_eq!(answer(Some(r"is (\d+)"), "\n"), "");
        assert_eq!(answer(Some(r"is (\d+)"), ""), "12");
    }
}
