//! What is in the folder of parked conversations. One change costs about the same however many files there are.

use super::file::Entry;
use crate::Token;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The files of this model.
#[derive(Default)]
pub(super) struct Entries {
    by_path: BTreeMap<PathBuf, Entry>,
    /// By a hash of the [stem](super::History::stem).
    by_stem: HashMap<u64, Vec<PathBuf>>,
}

/// A hash of each start of some tokens, from the empty one to all of them.
fn starts(tokens: &[Token]) -> impl Iterator<Item = u64> {
    let longer = tokens.iter().scan(DefaultHasher::new(), |hasher, &token| {
        hasher.write_u32(token);
        Some(hasher.finish())
    });
    std::iter::once(0).chain(longer)
}

fn stem(entry: &Entry) -> u64 {
    starts(entry.history.stem()).last().unwrap_or_default()
}

impl Entries {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.by_path.values()
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        self.remove(&entry.path);
        self.by_stem.entry(stem(&entry)).or_default().push(entry.path.clone());
        self.by_path.insert(entry.path.clone(), entry);
    }

    pub(super) fn remove(&mut self, path: &Path) {
        if let Some(entry) = self.by_path.remove(path) {
            let mut alike = self.by_stem.remove(&stem(&entry)).unwrap_or_default();
            alike.retain(|other| other != path);
            self.by_stem.extend((!alike.is_empty()).then(|| (stem(&entry), alike)));
        }
    }

    /// The files that hold an earlier turn of the conversation with these tokens.
    pub(super) fn earlier_turns(&self, tokens: &[Token]) -> Vec<PathBuf> {
        let found = starts(tokens).filter_map(|start| self.by_stem.get(&start)).flatten();
        found.filter(|path| !self.by_path[*path].history.outlives(tokens)).cloned().collect()
    }
}

/// The sizes and the ages of the files of all models.
#[derive(Default)]
pub(super) struct Usage {
    by_path: HashMap<PathBuf, (SystemTime, usize)>,
    by_age: BTreeSet<(SystemTime, PathBuf)>,
    bytes: usize,
}

impl Usage {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn oldest(&self) -> Option<PathBuf> {
        self.by_age.first().map(|(_, path)| path.clone())
    }

    /// Counts a file as it is now.
    pub(super) fn insert(&mut self, path: PathBuf) {
        self.remove(&path);
        if let Ok(file) = path.metadata() {
            let (age, bytes) = (file.modified().unwrap_or(SystemTime::UNIX_EPOCH), file.len() as usize);
            self.bytes += bytes;
            self.by_age.insert((age, path.clone()));
            self.by_path.insert(path, (age, bytes));
        }
    }

    pub(super) fn remove(&mut self, path: &Path) {
        if let Some((path, (age, bytes))) = self.by_path.remove_entry(path) {
            self.bytes -= bytes;
            self.by_age.remove(&(age, path));
        }
    }
}
