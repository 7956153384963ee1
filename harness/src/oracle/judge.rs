//! Turns findings into verdicts.

use super::{quality, task, truth};
use crate::evidence::{Continuation, Digests, Finding, Run, Sample};
use crate::experiment::{Against, Check, Experiment};
use serde::{Deserialize, Serialize};
use strata_oracles::recording::FixedAgreement;

/// A verdict. An arm's own is the greatest of its checks'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    #[serde(rename = "no reference")]
    #[strum(to_string = "no reference")]
    NoReference,
    Pass,
    Fail,
}

impl Outcome {
    pub fn of(passed: bool) -> Self {
        if passed { Self::Pass } else { Self::Fail }
    }
}

/// The verdict of one check, and the numbers behind it.
pub fn judge(experiment: &Experiment, run: &Run, check: &Check) -> (Outcome, String) {
    match compare(experiment, run, check) {
        Ok((passed, detail)) => (Outcome::of(passed), detail),
        Err(why) if check.required => (Outcome::Fail, format!("no reference, and one is required: {why}")),
        Err(why) => (Outcome::NoReference, why),
    }
}

fn compare(experiment: &Experiment, run: &Run, check: &Check) -> Result<(bool, String), String> {
    let oracle = experiment.oracles.get(check.oracle).ok_or("no such oracle")?;
    let finding = |name: &str| match experiment.arm(name).and_then(|arm| run.finding(check.oracle, arm.setup)) {
        Some(Finding::Missing(why)) => Err(why.clone()),
        Some(finding) => Ok(finding),
        None => Err(format!("`{name}` did not run")),
    };
    let other = match &check.against {
        Against::Absent if oracle.min_accuracy.is_some() => None,
        Against::Absent => return Err("there is no arm to compare it with".to_owned()),
        Against::Recording | Against::Truth => None,
        Against::Arm(name) => Some(finding(name)?),
    };
    let (same, samples) = check
        .against
        .arm()
        .map_or((0, 0), |other| same_outputs(run.samples_of(&check.arm), &run.samples_of(other).collect::<Vec<_>>()));
    let timed =
        if samples > 0 { format!("; {same} of {samples} timed samples have the same tokens") } else { String::new() };
    match (finding(&check.arm)?, other) {
        (Finding::Reference { bound, margin, prompt, decode, .. }, _) => {
            let paths =
                [("prompt", prompt), ("decode", decode)].map(|(name, path)| format!("{name}: {}", agreement(path)));
            let detail = format!("{} (bound {bound}, margin {margin})", paths.join("; "));
            Ok((prompt.passes(*bound) && decode.passes(*bound), detail))
        }
        (Finding::Continuations { ours, recorded: Some(theirs) }, None)
        | (Finding::Continuations { ours, .. }, Some(Finding::Continuations { ours: theirs, .. })) => {
            if theirs.is_empty() {
                return Err("every recorded continuation starts with a near tie".to_owned());
            }
            let matched = ours.iter().zip(theirs).filter(|(ours, theirs)| ours.tokens == theirs.tokens).count();
            let tokens: usize = theirs.iter().map(|theirs| theirs.tokens.len()).sum();
            let detail = format!(
                "{matched} of {} prompts match ({tokens} tokens){timed}{}",
                theirs.len(),
                divergence(ours, theirs)
            );
            Ok(((matched + same) as f64 >= oracle.share * (theirs.len() + samples) as f64 - 1e-9, detail))
        }
        (Finding::Digests(ours), Some(Finding::Digests(theirs))) => {
            let fault = other_bits(ours, theirs);
            let steps: usize = ours.iter().map(|reply| reply.steps.len()).sum();
            let passed = fault.is_none() && ours.len() == theirs.len() && same == samples;
            Ok((passed, fault.unwrap_or_else(|| format!("identical logits at {steps} steps")) + &timed))
        }
        (Finding::Quality(ours), Some(Finding::Quality(theirs))) => quality::judge(oracle, ours, theirs),
        (Finding::Answers(ours), None) => Ok(task::judge(oracle, ours, None)),
        (Finding::Answers(ours), Some(Finding::Answers(theirs))) => Ok(task::judge(oracle, ours, Some(theirs))),
        (Finding::Truth(judged), _) => Ok(truth::judge(judged)),
        _ => Err("the other arm left nothing to compare with".to_owned()),
    }
}

/// Of the samples whose prompts both sides had, how many gave the same tokens, and how many there are.
pub fn same_outputs<'a>(ours: impl Iterator<Item = &'a Sample>, theirs: &[&Sample]) -> (usize, usize) {
    let pairs =
        ours.filter_map(|ours| Some(theirs.iter().find(|theirs| theirs.prompt == ours.prompt)?.output == ours.output));
    pairs.fold((0, 0), |(same, all), is_same| (same + usize::from(is_same), all + 1))
}

/// Says where the logits first differ from the other arm's, or between a reply and its reading.
fn other_bits(ours: &[Digests], theirs: &[Digests]) -> Option<String> {
    ours.iter().zip(theirs).zip(1..).find_map(|((ours, theirs), prompt)| {
        if let Some(step) = first_difference(&ours.steps, &theirs.steps) {
            return Some(format!("logits differ from step {step} of prompt {prompt}"));
        }
        let differs = ours.read.is_some_and(|read| ours.steps.last() != Some(&read));
        differs
            .then(|| format!("the reply to prompt {prompt} has other logits when it is read than when it is generated"))
    })
}

fn agreement(path: &FixedAgreement) -> String {
    let FixedAgreement { positions, near_ties, wrong, .. } = path;
    let first = path.first_wrong.as_ref().map(|first| format!(" ({first})")).unwrap_or_default();
    format!("distance {:.5}, {wrong} wrong{first} and {near_ties} near ties in {positions}", path.median_distance)
}

fn first_difference(ours: &[u32], theirs: &[u32]) -> Option<usize> {
    (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))
}

fn divergence(ours: &[Continuation], theirs: &[Continuation]) -> String {
    let first = ours.iter().zip(theirs).zip(1..).find_map(|((ours, theirs), prompt)| {
        let at = first_difference(&ours.tokens, &theirs.tokens)?;
        Some(format!("; prompt {prompt} diverges at token {at}: {:?} against {:?}", ours.text, theirs.text))
    });
    first.unwrap_or_default()
}
