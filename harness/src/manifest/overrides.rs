//! What `--model`, `--set` and `--only` do to a manifest.

use super::arms::{Section, setting};
use super::selector::{Selector, listed};
use super::source::{Source, join, key_name};
use super::{Manifest, Request, commas, defaults};
use crate::error::{BadInput, refuse};
use crate::experiment::{MOST_TOKENS, Workload};
use crate::host::files;
use crate::table::{Table, is_path};
use anyhow::Result;
use serde_json::Value;
use std::path::Path;

/// Edits the manifest's tree, and returns the arguments that did so.
pub fn apply(request: &Request, source: &mut Source, root: &mut Table) -> Result<Vec<String>> {
    let mut arguments: Vec<_> = request.model.iter().map(|model| format!("--model {model}")).collect();
    match &request.model[..] {
        [] => {}
        [model] => set(source, root, "model", model.as_str().into(), "--model")?,
        models => set(source, root, "model", models.into(), "--model")?,
    }
    for assignment in &request.set {
        let argument = format!("--set {assignment}");
        let Some((key, value)) = assignment.split_once('=') else {
            refuse!("{argument}: expected KEY=VALUE, as in --set repeats=3");
        };
        if !request.model.is_empty() && matches!(key_name(key).as_str(), "model" | "sweep.model") {
            refuse!("--model and {argument} both choose the model; give one of them");
        }
        let value = if key.starts_with("env.") { value.into() } else { typed_value(source, key, value)? };
        set(source, root, key, value, &argument)?;
        arguments.push(argument);
    }
    arguments.extend(request.only.iter().map(|only| format!("--only {only}")));
    Ok(arguments)
}

fn set(source: &mut Source, root: &mut Table, key: &str, mut value: Value, argument: &str) -> Result<()> {
    let (named, typed) = key.split_once('.').unwrap_or(("", key));
    let key = if named == "env" { typed.to_owned() } else { key_name(typed) };
    let top = defaults::<Manifest>();
    let home = match (named, Section::of(&key)) {
        ("env", _) => "env",
        ("" | "engine" | "workload" | "sweep", Some(Section::Engine)) => "engine",
        ("" | "engine" | "workload" | "sweep", Some(Section::Workload)) => "workload",
        ("" | "sweep", Some(Section::Model)) => "",
        ("", None) if top.contains_key(&key) => "",
        _ => {
            source.moved_to("set", argument);
            let known: Vec<String> = top.keys().cloned().chain(Section::keys()).collect();
            return Err(source.unknown_key("set", &key, known.iter().map(String::as_str)).into());
        }
    };
    anchor(&key, &mut value);
    let mut table = home;
    if home != "env" && Section::of(&key).is_some() {
        for arm in root.get_mut("arm").and_then(Value::as_array_mut).into_iter().flatten() {
            for place in ["", "/engine", "/workload"] {
                arm.pointer_mut(place).and_then(Value::as_object_mut).map(|table| table.shift_remove(&key));
            }
        }
        if value.is_array() || root.get("sweep").is_some_and(|sweep| sweep.get(&key).is_some()) {
            table = "sweep";
        }
    }
    source.moved_to(&join(table, &key), argument);
    let target =
        if table.is_empty() { Some(root) } else { root.entry(table).or_insert(Table::new().into()).as_object_mut() };
    target.map(|target| target.insert(key, value));
    Ok(())
}

/// A path on the command line is relative to where the command runs, not to the manifest.
fn anchor(key: &str, value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| anchor(key, item)),
        Value::String(text) if is_path(key, text) && !text.starts_with('~') => {
            if let Ok(path) = std::path::absolute(&*text) {
                *text = path.display().to_string();
            }
        }
        _ => {}
    }
}

/// The value of `--set`: the reading of its commas that the key can take.
fn typed_value(source: &Source, typed_key: &str, text: &str) -> Result<Value, BadInput> {
    let key = &key_name(typed_key.rsplit('.').next().unwrap_or_default());
    let is_in_range = |value: Value| {
        let longest = ("prompt_tokens", MOST_TOKENS.into());
        let workload = serde_json::from_value::<Workload>(Value::from_iter([longest, (&**key, value)]));
        workload.map_or(true, |workload| workload.check().is_ok())
    };
    let is_possible = |value: &Value| match Section::of(key) {
        Some(_) => listed(value).iter().all(|item| setting(source, "", key, item).is_ok_and(is_in_range)),
        None => source.accepted::<Manifest>("", key, value).is_ok(),
    };
    let is_prose = matches!(&**key, "name" | "hypothesis" | "references") && !text.starts_with(['"', '\'']);
    if text.contains(',') && (is_prose || is_path(key, text) && files::resolve(Path::new(""), text).exists()) {
        return Ok(text.into());
    }
    if text.contains(',') && !text.trim_start().starts_with(['[', '"', '\'']) {
        match &**key {
            "layers" | "stage_vram_mib" => return Ok(text.into()),
            "device" if text.contains(':') => {
                return Err(BadInput(format!(
                    "--set {typed_key}={text} can be read in more than one way. Write\n  --set \"{typed_key}='{text}'\" \
                     for the stages of one engine\n  --set \"{typed_key}=[{text}]\" for a list"
                )));
            }
            _ => {}
        }
    }
    commas::value(&format!("--set {typed_key}"), text, is_possible).map_err(BadInput)
}

/// The arms that `--only` keeps, of those with these settings.
pub fn filter(only: &[String], views: &[Table]) -> Result<Selector, BadInput> {
    let mut table = Table::new();
    let mut add = |key: String, value: Value| {
        if let Value::Array(values) = table.entry(key).or_insert(Value::Array(Vec::new())) {
            values.extend_from_slice(listed(&value));
        }
    };
    for item in only {
        let is_an_arm = views.iter().any(|view| view.get("arm").is_some_and(|name| name == item));
        let Some(pairs) = pairs(item, !is_an_arm) else {
            add("arm".to_owned(), item.as_str().into());
            continue;
        };
        for (key, text) in pairs {
            let picks_an_arm = |value: &Value| {
                let selector = Selector(Table::from_iter([(key.clone(), value.clone())]));
                views.iter().any(|view| selector.matches(view))
            };
            let mut value = commas::value(&format!("--only {key}"), &text, picks_an_arm).map_err(BadInput)?;
            add(key.clone(), value.clone());
            // A path may have come from the manifest as it is typed here, or from the command line.
            anchor(&key, &mut value);
            add(key, value);
        }
    }
    Ok(Selector(table))
}

/// The words of `text` as KEY=VALUE, if they all are. With `spaced_paths`, a word without a key continues a path.
fn pairs(text: &str, spaced_paths: bool) -> Option<Vec<(String, String)>> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for word in text.split_inclusive(char::is_whitespace) {
        match (word.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key_name(key), value.into())),
            (None, Some((key, value))) if spaced_paths && is_path(key, value.trim()) => *value += word,
            _ if word.trim().is_empty() => {}
            _ => return None,
        }
    }
    Some(pairs)
}
