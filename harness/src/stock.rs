//! The stock manifests and their references, which are built in so that they run away from a checkout.

use crate::console::say;
use crate::error::refuse;
use crate::host::{files, hash};
use anyhow::Result;
use std::path::{Path, PathBuf};

/// Paths from the repository's root, with their texts.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/stock.rs"));

/// The name and text of each reference.
pub fn references() -> impl Iterator<Item = (&'static str, &'static str)> {
    FILES.iter().filter_map(|(path, text)| Some((path.strip_prefix("oracles/references/")?, *text)))
}

/// The names of the manifests.
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter_map(|(path, _)| path.strip_prefix("manifests/")?.strip_suffix(".toml"))
}

/// The file of a manifest that is given by its path or by a stock name.
pub fn locate(typed: &Path) -> Result<PathBuf> {
    let path = files::resolve(Path::new(""), &typed.to_string_lossy());
    if path.exists() && !path.is_dir() {
        return Ok(path);
    }
    let Some(name) = names().find(|name| typed == Path::new(name)) else {
        let known = names().collect::<Vec<_>>().join(", ");
        refuse!("there is no manifest {}; give a file, or one of the stock names: {known}", typed.display());
    };
    let all: String = FILES.iter().flat_map(|(path, text)| [*path, *text]).collect();
    let root = files::cache().join(format!("stock-{:.12}", hash::of_bytes(all.as_bytes())));
    for (path, text) in FILES.iter().filter(|(path, _)| !root.join(path).exists()) {
        files::write(&root.join(path), text)?;
    }
    Ok(root.join("manifests").join(format!("{name}.toml")))
}

/// A file with all the stock texts, one after another.
pub fn all_texts() -> Result<PathBuf> {
    let texts = FILES.iter().filter(|(path, _)| path.starts_with("manifests/texts/") && path.ends_with(".txt"));
    let text: String = texts.map(|(_, text)| *text).collect();
    let path = files::cache().join(format!("texts-{:.12}.txt", hash::of_bytes(text.as_bytes())));
    files::write(&path, text).map(|()| path)
}

/// Writes them all under `root`, unless that would change a file.
pub fn init(root: &Path) -> Result<()> {
    let differs =
        |(path, text): &&(&str, &str)| std::fs::read(root.join(path)).is_ok_and(|bytes| bytes != text.as_bytes());
    if let Some((path, _)) = FILES.iter().find(differs) {
        refuse!("{} exists and differs from the stock one; choose another folder", root.join(path).display());
    }
    FILES.iter().try_for_each(|(path, text)| files::write(&root.join(path), text))?;
    say!("wrote {} manifests to {}", names().count(), root.join("manifests").display());
    Ok(())
}
