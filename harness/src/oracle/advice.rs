//! The `locate` command that goes with a failed check.

use super::{Outcome, judge};
use crate::evidence::Run;
use crate::experiment::{Arm, Check, Experiment, Kind, Oracle, Program};
use crate::format::quoted;
use crate::host::files;
use crate::table::{Table, flag, is_path, shown};
use serde_json::Value;
use std::path::Path;

/// The commands for a run's failed checks, each once.
pub fn locate_commands(experiment: &Experiment, run: &Run) -> Vec<String> {
    let was_seen =
        |check: &&Check| experiment.arm(&check.arm).is_some_and(|arm| run.finding(check.oracle, arm.setup).is_some());
    let is_wrong =
        |check: &&Check| judge(experiment, run, &Check { required: false, ..(*check).clone() }).0 == Outcome::Fail;
    let mut known = std::collections::HashSet::new();
    let commands = experiment
        .checks
        .iter()
        .filter(was_seen)
        .filter(is_wrong)
        .filter_map(|check| command(experiment, check, &experiment.root));
    commands.filter(|command| known.insert(command.clone())).collect()
}

/// An arm's model, options and environment, by the keys of `locate --against`.
fn settings(arm: &Arm, root: &Path) -> Table {
    let model = ("model".to_owned(), Value::from(&*arm.model));
    let env = arm.env.iter().map(|(name, value)| (format!("env.{name}"), Value::from(&**value)));
    let placed = |(key, value): (String, Value)| match value.as_str().filter(|text| is_path(&key, text)) {
        Some(path) => (key, files::resolve(root, path).display().to_string().into()),
        None => (key, value),
    };
    [model].into_iter().chain(arm.engine.clone()).map(placed).chain(env).collect()
}

fn command(experiment: &Experiment, check: &Check, root: &Path) -> Option<String> {
    let (arm, oracle) = (experiment.arm(&check.arm)?, &experiment.oracles[check.oracle]);
    if oracle.kind == Kind::Task {
        return None;
    }
    let (ours, mut words) = (settings(arm, root), Vec::new());
    for (key, value) in &ours {
        let variable = key.strip_prefix("env.").map(|name| format!("--env={name}={}", shown(value)));
        words.extend(variable.or_else(|| flag(key, value)));
    }
    let Oracle { prompts, prompt_tokens, new_tokens, seed, .. } = oracle;
    let prompt = format!("{:?}", oracle.workload(*prompt_tokens).prompt).to_lowercase();
    let probe =
        format!("--prompt={prompt} --prompts={prompts} --prompt-tokens={prompt_tokens} --new-tokens={new_tokens}");
    words.extend(probe.split(' ').map(str::to_owned));
    words.extend((*seed != 0).then(|| format!("--seed={seed}")));
    words.extend(oracle.file.iter().map(|file| format!("--file={}", files::resolve(root, file).display())));
    words.extend((oracle.seconds != Oracle::default().seconds).then(|| format!("--seconds={}", oracle.seconds)));

    let other = check.against.arm().and_then(|name| experiment.arm(name));
    let is_twin =
        |other: &&Arm| oracle.kind != Kind::Quality && other.program == Program::Head && other.model == arm.model;
    if let Some(theirs) = other.filter(is_twin).map(|other| settings(other, root)) {
        let keys = ours.keys().filter(|key| !theirs.contains_key(*key)).chain(theirs.keys());
        let against = |key: &String| format!("--against={key}={}", theirs.get(key).map(shown).unwrap_or_default());
        words.extend(keys.filter(|key| ours.get(*key) != theirs.get(*key)).map(against));
    }
    Some(words.iter().fold("strata-bench locate".to_owned(), |line, word| line + " " + &quoted(word)))
}
