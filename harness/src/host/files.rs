//! Reading what people wrote, and writing without leaving half a file.

use crate::error::BadInput;
use anyhow::{Context, Result};
use clap::builder::{PathBufValueParser, TypedValueParser};
use std::path::{Path, PathBuf};

/// A typed path: under the home folder if it starts with `~`, else relative to `root`.
pub fn resolve(root: &Path, typed: &str) -> PathBuf {
    root.join(strata_system::expand_home(typed))
}

/// Reads a path on the command line. A shell leaves the `~` of `--out=~/results` alone, and Windows has none.
pub fn path_argument() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(strata_system::expand_home)
}

/// A text file in UTF-8 or UTF-16, without its byte-order mark and with plain line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let unreadable = |error| BadInput(format!("cannot read {}: {error}", path.display()));
    let text = strata_system::read_text(path).map_err(unreadable)?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_together(&[(path.to_owned(), contents)])
}

/// Writes files so that a full disk changes none of them. They take their names in order.
pub fn write_together(files: &[(PathBuf, impl AsRef<[u8]>)]) -> Result<()> {
    let partial = |path: &Path| path.with_added_extension(format!("{}.partial", std::process::id()));
    let failed = |path: &Path| format!("cannot write {}", path.display());
    let write = || {
        for (path, contents) in files {
            let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
            folder.and_then(|()| std::fs::write(partial(path), contents)).with_context(|| failed(path))?;
        }
        files.iter().try_for_each(|(path, _)| std::fs::rename(partial(path), path).with_context(|| failed(path)))
    };
    write().inspect_err(|_| files.iter().for_each(|(path, _)| drop(std::fs::remove_file(partial(path)))))
}

/// A name reduced to what is safe in a file's name.
pub fn slug(name: &str) -> String {
    let words = name.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_')).filter(|word| !word.is_empty());
    let slug: String = words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(100).collect();
    if slug.is_empty() { "run".to_owned() } else { slug }
}

/// JSON with a line for each record: short, and still readable in a diff.
pub fn json(value: &impl serde::Serialize) -> Result<String> {
    use serde_json::Value;
    fn write(value: &Value, depth: usize, in_list: bool) -> String {
        let (items, [open, close]): (Vec<String>, _) = match value {
            Value::Object(table) if !table.is_empty() && (!in_list || depth <= 2) => {
                let entry =
                    |(key, value): (&String, _)| format!("{}: {}", Value::from(&**key), write(value, depth + 1, false));
                (table.iter().map(entry).collect(), ['{', '}'])
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                (items.iter().map(|item| write(item, depth + 1, true)).collect(), ['[', ']'])
            }
            _ => return value.to_string(),
        };
        let indent = " ".repeat(depth);
        format!("{open}\n{indent} {}\n{indent}{close}", items.join(&format!(",\n{indent} ")))
    }
    Ok(write(&serde_json::from_str(&serde_json::to_string(value)?)?, 0, false) + "\n")
}

/// The harness's part of the cache.
pub fn cache() -> PathBuf {
    strata_hub::Hub::from_env().cache.join("bench")
}
