//! What `--model`, `--set` and `--only` do to a manifest.

use super::arms::Section;
use super::selector::Selector;
use super::source::{Source, Table, join, key_name};
use super::{Manifest, Request, defaults, is_path};
use crate::console::note;
use crate::error::refuse;
use anyhow::Result;
use serde_json::Value;

/// Edits the manifest's tree, and returns the arguments that did so.
pub fn apply(request: &Request, source: &mut Source, root: &mut Table) -> Result<Vec<String>> {
    let mut arguments = Vec::new();
    if let Some(model) = &request.model {
        arguments.push(format!("--model {model}"));
        set(source, root, "model", model.as_str().into(), "--model")?;
    }
    for assignment in &request.set {
        let argument = format!("--set {assignment}");
        let Some((key, value)) = assignment.split_once('=') else {
            refuse!("{argument}: expected KEY=VALUE, as in --set repeats=3");
        };
        if request.model.is_some() && matches!(key_name(key).as_str(), "model" | "sweep.model") {
            refuse!("--model and {argument} both choose the model; give one of them");
        }
        let value = if key.starts_with("env.") { value.into() } else { parse_value(value) };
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

/// A TOML value, or else bare words, which commas make a list.
fn parse_value(text: &str) -> Value {
    let parsed = Source::parse("", &format!("value = {text}")).ok().and_then(|(_, mut table)| table.remove("value"));
    parsed.unwrap_or_else(|| {
        let list = text.trim().trim_start_matches('[').trim_end_matches(']');
        if let Some(number) = grouped_number(list) {
            // No item of a list starts with a zero, as 024 would in 1,024.
            if list.contains(",0") {
                return number.into();
            }
            note!("{list} is taken as a list; write {number} for one number, or [{list}] to say that it is a list.");
        }
        if list.contains(',') { list.split(',').map(parse_value).collect() } else { list.into() }
    })
}

/// The number that this is, if its commas may stand between thousands.
fn grouped_number(text: &str) -> Option<u64> {
    let (first, rest) = text.split_once(',')?;
    let is_grouped = (1..=3).contains(&first.len()) && rest.split(',').all(|group| group.len() == 3);
    text.replace(',', "").parse().ok().filter(|_| is_grouped && !first.starts_with('0'))
}

/// The arms that `--only` keeps.
pub fn filter(only: &[String]) -> Selector {
    let mut table = Table::new();
    for item in only {
        let pairs: Option<Vec<_>> = item.split_whitespace().map(|pair| pair.split_once('=')).collect();
        let pairs =
            pairs.map(|pairs| pairs.into_iter().map(|(key, value)| (key_name(key), parse_value(value))).collect());
        for (key, value) in pairs.unwrap_or_else(|| vec![("arm".to_owned(), item.as_str().into())]) {
            if let Value::Array(values) = table.entry(key).or_insert(Value::Array(Vec::new())) {
                values.extend_from_slice(super::selector::listed(&value));
            }
        }
    }
    Selector(table)
}
