//! Keeps the names of the user's folders out of what programs say, so that a report can be posted.

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Each folder and what stands for it, the longest first.
static FOLDERS: LazyLock<Vec<(String, &str)>> = LazyLock::new(|| {
    let program = std::env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned));
    let folders: [(Option<PathBuf>, _); 4] = [
        (std::env::home_dir(), "~"),
        (std::path::absolute(strata_hub::Hub::from_env().cache).ok(), "$STRATA_CACHE"),
        (std::env::current_dir().ok(), "."),
        (program, "(the program's folder)"),
    ];
    let named =
        folders.into_iter().filter_map(|(folder, name)| Some((folder.filter(|it| it.parent().is_some())?, name)));
    let mut folders: Vec<_> = named.map(|(folder, name)| (folder.display().to_string(), name)).collect();
    folders.sort_by_key(|(folder, _)| std::cmp::Reverse(folder.len()));
    folders
});

pub fn conceal(text: &mut String) {
    for (folder, name) in &*FOLDERS {
        let mut parts = text.split(&**folder);
        let first = parts.next().unwrap_or_default().to_owned();
        *text = parts.fold(first, |before, rest| {
            // Otherwise it is only a part of another folder's path.
            let is_whole = !before.ends_with(char::is_alphanumeric) && !rest.starts_with(char::is_alphanumeric);
            before + if is_whole { name } else { folder.as_str() } + rest
        });
    }
}

pub fn conceal_in(value: &mut Value) {
    match value {
        Value::String(text) => conceal(text),
        Value::Array(items) => items.iter_mut().for_each(conceal_in),
        Value::Object(table) => table.values_mut().for_each(conceal_in),
        _ => {}
    }
}
