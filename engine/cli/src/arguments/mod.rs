//! Turns what was typed into the arguments that clap reads: llama-server's options become ours, and `--config` adds
//! those of its file.

mod config;
mod llama;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, Error};
use std::ffi::OsString;

/// The commands that load or plan a model, and so share their options.
pub(crate) const LOADING: [&str; 3] = ["serve", "run", "plan"];

/// One of our options, as it was given.
struct Given {
    long: String,
    value: Option<OsString>,
}

impl Given {
    fn new(long: &str, value: impl Into<OsString>) -> Self {
        Self { long: long.to_owned(), value: Some(value.into()) }
    }

    fn word(self) -> OsString {
        let mut word = OsString::from(format!("--{}", self.long));
        word.extend(self.value.into_iter().flat_map(|value| ["=".into(), value]));
        word
    }
}

/// The option of a command that a name such as `-m`, `--top-k` or `--top_k` stands for.
fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| match name.strip_prefix("--") {
        Some(long) => {
            let mut names = arg.get_all_aliases().unwrap_or_default().into_iter().chain(arg.get_long());
            names.any(|name| name == long.replace('_', "-"))
        }
        None => arg.get_short().is_some_and(|short| name == format!("-{short}")),
    })
}

fn refusal(message: impl std::fmt::Display) -> Error {
    Error::raw(ErrorKind::UnknownArgument, format!("{message}\n\nFor more information, try '--help'.\n"))
}

/// `typed` starts with the program's name.
pub(crate) fn complete(program: &Command, typed: Vec<OsString>) -> Result<Vec<OsString>, Error> {
    let name = typed.get(1).and_then(|name| name.to_str()).map(|name| name.trim_start_matches("--"));
    let Some(command) = name.filter(|name| LOADING.contains(name)).and_then(|name| program.find_subcommand(name))
    else {
        return Ok(typed);
    };
    let (mut given, rest) = llama::translate(command, &typed[2..]).map_err(refusal)?;
    if let Some(file) = given.iter().find(|given| given.long == "config").and_then(|given| given.value.clone()) {
        given.extend(config::read(program, command, &strata_system::expand_home(file), &given).map_err(refusal)?);
    }
    Ok(typed.into_iter().take(2).chain(given.into_iter().map(Given::word)).chain(rest).collect())
}

/// Adds a tip to a refusal of a model or a prompt that was given in the wrong way.
pub(crate) fn with_tip(mut error: Error, command: &str) -> Error {
    let unknown = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let tip = match (command, unknown.map(ToString::to_string).as_deref()) {
        ("import" | "inspect", Some("-m" | "--model")) => {
            format!("the model takes no option here: strata {command} MODEL")
        }
        ("run", Some(word)) if !word.starts_with('-') => {
            "give the model with -m, and the prompt in quotes with -p".into()
        }
        ("serve" | "--serve" | "plan", Some(word)) if !word.starts_with('-') => "give the model with -m".into(),
        _ => return error,
    };
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
