//! The names and keys of a model that is split over several files.

use std::path::{Path, PathBuf};

pub(crate) const NUMBER_KEY: &str = "split.no";
pub(crate) const COUNT_KEY: &str = "split.count";
pub(crate) const TENSORS_KEY: &str = "split.tensors.count";

fn suffix(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// The path of shard `index`, counted from 0.
pub(crate) fn shard_path(prefix: &Path, index: usize, count: usize) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix(index, count));
    path.into()
}

/// What the shards' paths share, if `path` is named as shard `index`.
///
/// The given name comes first, because a cache links well-named shards to files that are named by their hashes.
pub(crate) fn prefix(path: &Path, index: usize, count: usize) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.with_file_name("").join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).find_map(|path| {
        let stem = path.file_name()?.to_str()?.strip_suffix(&suffix(index, count))?;
        Some(path.with_file_name(stem))
    })
}
