//! `--config FILE`: TOML with the options' names.

use super::{Given, LOADING, find};
use clap::{Arg, ArgAction, Command};
use std::path::Path;
use toml::{Table, Value};

/// Options that say the same thing in different ways, so that one on the command line sets aside the others.
const RIVALS: [&[&str]; 5] = [
    &["no-draft", "mtp", "spec"],
    &["no-draft", "spec-min-p"],
    &["cap", "resident-budget-gib"],
    &["prompt", "file", "tokens", "synthetic"],
    &["model", "pack"],
];

/// The options in a file that the command takes, and that neither `typed` nor the environment gives.
pub(super) fn read(program: &Command, command: &Command, path: &Path, typed: &[Given]) -> Result<Vec<Given>, String> {
    let text = strata_system::read_text(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    let table = text.parse::<Table>().map_err(|error| {
        let advice = if text.contains('\\') { "\nPut a path with backslashes in single quotes." } else { "" };
        format!("{}: {}{advice}", path.display(), error.to_string().trim_end())
    })?;
    let (mut given, mut keys) = (Vec::new(), std::collections::HashMap::new());
    for (key, value) in table {
        let refused = |problem: String| format!("{}: `{key}` {problem}", path.display());
        let name = format!("--{}", key.to_lowercase());
        let Some(arg) = find(command, &name).filter(|arg| arg.get_id() != "config") else {
            let mut others = LOADING.iter().filter_map(|name| program.find_subcommand(name));
            // One file serves all three commands.
            if name != "--config" && others.any(|other| find(other, &name).is_some()) {
                continue;
            }
            return Err(refused(unknown(command, &name, &value)));
        };
        let long = arg.get_long().unwrap_or_default();
        if let Some(other) = keys.insert(long, key.clone()) {
            return Err(refused(format!("is the same option as `{other}`; give one of them")));
        }
        let is_rival = |other: &str| RIVALS.iter().any(|rivals| rivals.contains(&long) && rivals.contains(&other));
        let is_set = typed.iter().any(|other| other.long == long || is_rival(&other.long))
            || arg.get_env().is_some_and(|name| std::env::var_os(name).is_some());
        let values = values(arg, value, path.parent().unwrap_or(Path::new(""))).map_err(refused)?;
        given.extend(values.into_iter().filter(|_| !is_set));
    }
    Ok(given)
}

/// Why a key is refused, with the option that clap takes it for.
fn unknown(command: &Command, name: &str, value: &Value) -> String {
    if value.is_table() {
        return "is a table; write the options at the top of the file, under no heading".into();
    }
    let error = command.clone().try_get_matches_from([command.get_name(), &name.replace('_', "-")]).err();
    match error.as_ref().and_then(|error| error.get(clap::error::ContextKind::SuggestedArg)) {
        Some(near) => format!("is no option; did you mean `{}`?", near.to_string()[2..].replace('-', "_")),
        None => "is no option".into(),
    }
}

fn values(arg: &Arg, value: Value, folder: &Path) -> Result<Vec<Given>, String> {
    let long = arg.get_long().unwrap_or_default();
    let text = match (value, arg.get_action()) {
        (Value::Boolean(on), ArgAction::SetTrue) => {
            return Ok(Vec::from_iter(on.then(|| Given { long: long.into(), value: None })));
        }
        (other, ArgAction::SetTrue) => return Err(format!("is {other}, but must be true or false")),
        (Value::Array(items), ArgAction::Append) => {
            let each = items.into_iter().map(|item| values(arg, item, folder));
            return Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect());
        }
        (Value::Array(_), _) => return Err("is a list, but takes one value".into()),
        (Value::Table(table), _) => serde_json::to_string(&table).map_err(|cause| cause.to_string())?,
        (Value::Boolean(on), _) if long == "reasoning" => if on { "on" } else { "off" }.into(),
        (Value::String(text), _) => text,
        (other, _) => other.to_string(),
    };
    let given = match is_path(arg, &text) {
        true if text.contains(char::is_control) => {
            return Err(format!("is {text:?}, in which a backslash began an escape; put the path in single quotes"));
        }
        true => Given::new(long, folder.join(strata_system::expand_home(text))),
        false => Given::new(long, text),
    };
    // Parsed alone, so that the refusal can name the file.
    let alone = Arg::new("value").long("value").value_parser(arg.get_value_parser().clone());
    let word = Given { long: "value".into(), value: given.value.clone() }.word();
    match Command::new("").no_binary_name(true).arg(alone).try_get_matches_from([word]) {
        Ok(_) => Ok(vec![given]),
        Err(error) => {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            let choices: Vec<_> = arg.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
            Err(format!("is refused: {}", cause.unwrap_or_else(|| format!("it must be one of {}", choices.join(", ")))))
        }
    }
}

/// Whether a value is a path, and so relative to the file.
fn is_path(arg: &Arg, text: &str) -> bool {
    let is_named =
        |scheme: &str| text.split_once(':').is_some_and(|(start, _)| start.trim().eq_ignore_ascii_case(scheme));
    match arg.get_id().as_str() {
        "model" | "mmproj" => !["hf", "synth", "http", "https"].into_iter().any(is_named),
        "mtp" => matches!(text.parse(), Ok(strata_runtime::Mtp::File(_))),
        _ => arg.get_value_parser().type_id() == std::any::TypeId::of::<std::path::PathBuf>(),
    }
}
