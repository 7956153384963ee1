//! The truth oracle, and the words for any comparison with a truth.

use super::Observer;
use crate::error::Stop;
use crate::evidence::{Finding, Judged};
use crate::executor::inspect::{Inspect, Sequence};
use crate::executor::worker_client::Worker;
use crate::executor::{Executor, Request};
use crate::experiment::Oracle;
use crate::format::{count, fraction};
use strata_oracles::agreement::{Agreement, Distance};
use strata_oracles::recording::PROGRAM_BOUND;
use strata_oracles::truth::{Findings, Operation};
use strata_text::Token;

/// Has the engine continue each prompt, and judges it on the prompt and the continuation.
pub fn examine(worker: &mut Worker, oracle: &Oracle, prompts: Vec<Vec<Token>>) -> Result<Findings, Stop> {
    let mut sequences = Vec::new();
    for prompt in prompts {
        let reply = worker.generate(&[Request::new(prompt.clone(), oracle.new_tokens)])?.swap_remove(0);
        sequences.push(Sequence { prompt: prompt.len(), tokens: [prompt, reply.tokens].concat() });
    }
    worker.inspect(Inspect::Examine { sequences, seconds: oracle.seconds })
}

impl Observer<'_> {
    pub(super) fn truth(&mut self, oracle: &Oracle, prompts: Vec<Vec<Token>>) -> Result<Finding, Stop> {
        let findings = examine(self.worker, oracle, prompts)?;
        let operations = findings.decisive().into_iter().cloned().collect();
        Ok(Finding::Truth(Judged::Computed(Findings { operations, ..findings })))
    }
}

pub fn judge(judged: &Judged) -> (bool, String) {
    match judged {
        Judged::Computed(findings) => (findings.passes(), describe(findings).join("; ")),
        Judged::Recorded { prompt, decode, program, .. } => {
            let is_the_model = program.is_none_or(|program| program.is_within(PROGRAM_BOUND));
            let program = match program {
                Some(far) if !is_the_model => {
                    format!(
                        "the model is described wrongly: our truth is {} from llama.cpp's",
                        against(*far, PROGRAM_BOUND)
                    )
                }
                Some(near) => format!("our truth is {} from llama.cpp's", fraction(near.median)),
                None => "our own truth was not computed".to_owned(),
            };
            let [prompt_words, decode_words] = [prompt, decode].map(|path| logits(path, "llama.cpp"));
            let detail = format!("prompt: {prompt_words}; decode: {decode_words}; {program}");
            (prompt.passes() && decode.passes() && is_the_model, detail)
        }
    }
}

/// What was found and how much was looked at, a clause at a time.
pub fn describe(findings: &Findings) -> Vec<String> {
    let Findings { positions, layers, judged_layers, judged_operations, prompt, decode, .. } = findings;
    let which = match judged_layers.len() {
        all if all == *layers => "every block".to_owned(),
        _ => {
            let numbers: Vec<_> = judged_layers.iter().map(usize::to_string).collect();
            format!("{} of {layers} layers ({})", numbers.len(), numbers.join(", "))
        }
    };
    let covered = format!("{} in {which}, over {positions} positions", count(*judged_operations, "operation"));
    let mut clauses = match findings.decisive() {
        Some(fault) if !fault.passes() => vec![leaves(fault), format!("judged {covered}")],
        Some(nearest) => {
            vec![format!("{covered}, are within {:.0}% of their bounds", (100.0 * nearest.share()).ceil())]
        }
        None => vec!["no operation was judged".to_owned()],
    };
    let unsteady = |position| format!("the logits at position {position} changed when it was read again");
    clauses.extend(findings.unsteady.map(unsteady));
    for (name, path) in [("prompt", prompt), ("decode", decode)] {
        clauses.extend(path.as_ref().map(|path| format!("{name} logits: {}", logits(path, "rounding alone"))));
    }
    if prompt.is_none() && decode.is_none() {
        clauses.push("the whole program was not run, for want of time or RAM".to_owned());
    }
    clauses
}

fn leaves(fault: &Operation) -> String {
    let (Operation { place, error, allowed, position }, percent) = (fault, |share: f64| fraction(100.0 * share));
    if error.worst == f64::MAX {
        format!("{place}, gives no valid result at position {position}")
    } else if error.worst > allowed.worst {
        let [error, allowed] = [error.worst, allowed.worst].map(percent);
        format!("{place}, leaves the truth at position {position}: by up to {error}%, where {allowed}% is allowed")
    } else {
        let [error, allowed] = [error.median, allowed.median].map(percent);
        format!("{place}, leaves the truth at most positions: by {error}%, where {allowed}% is allowed")
    }
}

/// A distance with its bound: the tail's if only that is beyond it.
fn against(ours: Distance, allowed: Distance) -> String {
    let shown = |distance: f64| if distance == f64::MAX { "not a number".to_owned() } else { fraction(distance) };
    match ours.median <= allowed.median && ours.tail > allowed.tail {
        true => format!("{} at the 90th percentile (bound {})", shown(ours.tail), shown(allowed.tail)),
        false => format!("{} (bound {})", shown(ours.median), shown(allowed.median)),
    }
}

fn logits(path: &Agreement, yardstick: &str) -> String {
    let Agreement { ours, allowed, wrong, sure, positions, .. } = path;
    let (distance, theirs) = (against(*ours, *allowed), fraction(path.yardstick.median));
    format!("distance {distance}, {yardstick} {theirs}, {wrong} wrong of {sure} sure tokens in {positions}")
}
