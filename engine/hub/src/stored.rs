//! What Strata has stored, and removing it.

use crate::source::Source;
use crate::synth::Synth;
use crate::{Error, Hub, Result, cache, import, names};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use strata_gguf::Gguf;

/// Unfinished work that nobody has written to for this long is given up.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// The folders of the cache, beside `models`.
const FOLDERS: [(&str, StoredKind); 4] = [
    ("nvrtc", StoredKind::Compiler),
    ("kernels", StoredKind::Kernels),
    ("digests", StoredKind::Notes),
    ("bench", StoredKind::Notes),
];

/// A file or a folder that can be removed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// What [`Hub::stored_as`] knows it by.
    pub name: String,
    /// What it is.
    pub kind: StoredKind,
    /// Where it is.
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
    /// When it was last written or, if it is a model, used.
    pub used: SystemTime,
}

/// What a [`Stored`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoredKind {
    /// An imported or seeded model.
    Model,
    /// A repository in the folder that other Hugging Face clients use too.
    Download,
    /// Compiled GPU kernels.
    Kernels,
    /// The NVRTC that `strata setup` fetched.
    Compiler,
    /// Hashes of files, and copies of the stock manifests.
    Notes,
    /// What a process that was killed has left, or a damaged model.
    Leftover,
}

/// The paths in a folder, if there is one.
fn inside(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    names::file_names(folder).unwrap_or_default().into_iter().map(move |name| (name.clone(), folder.join(name)))
}

/// The bytes under a path and the date of the latest write. Links are not followed.
fn measure(path: &Path) -> (u64, SystemTime) {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            let parts = inside(path).map(|(_, path)| measure(&path));
            parts.fold((0, found.modified().unwrap_or(SystemTime::UNIX_EPOCH)), |a, b| (a.0 + b.0, a.1.max(b.1)))
        }
        Ok(found) => (found.len(), found.modified().unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) => (0, SystemTime::UNIX_EPOCH),
    }
}

impl Stored {
    fn new(name: impl Into<String>, kind: StoredKind, path: PathBuf) -> Self {
        let (bytes, used) = measure(&path);
        Self { name: name.into(), kind, path, bytes, used }
    }

    /// Whether nobody has used it for this long.
    pub fn is_older_than(&self, age: Duration) -> bool {
        self.used.elapsed().is_ok_and(|idle| idle >= age)
    }

    /// Deletes it. A process that has the model open keeps running.
    pub fn remove(&self) -> Result<()> {
        let is_folder = self.path.symlink_metadata().is_ok_and(|found| found.is_dir());
        if is_folder { fs::remove_dir_all(&self.path) } else { fs::remove_file(&self.path) }
            .map_err(Error::io("remove", &self.path))
    }
}

impl Hub {
    /// All that is stored: models, downloads, and then the rest.
    pub fn stored(&self) -> Vec<Stored> {
        let folder = self.cache.join("models");
        let models = inside(&folder).filter_map(|(file, path)| {
            let model = Stored::new(file.strip_suffix(".gguf")?, StoredKind::Model, path);
            Some(Stored { used: model.used.max(measure(&cache::lock_path(&self.cache, &model.name)).1), ..model })
        });
        let downloads = inside(&self.hf_cache).filter_map(|(folder, path)| {
            let id = folder.strip_prefix("models--")?.replacen("--", "/", 1);
            Some(Stored::new(format!("hf:{id}"), StoredKind::Download, path))
        });
        let rest = FOLDERS.into_iter().map(|(name, kind)| Stored::new(name, kind, self.cache.join(name)));
        models.chain(downloads).chain(rest.filter(|stored| stored.bytes > 0)).collect()
    }

    /// What a name stands for: one of [`stored`](Self::stored), a `synth:` model, or a repository with its imports.
    pub fn stored_as(&self, name: &str) -> Result<Vec<Stored>> {
        let mut all = self.stored();
        match Source::parse(name) {
            Ok(Source::Synth { preset, quant }) => {
                let name = Synth::new(preset, quant)?.cache_name();
                all.retain(|stored| stored.name == name);
            }
            Ok(Source::Hf { address, label: None }) if !name.contains('@') => {
                let download = format!("hf:{}", address.id);
                all.retain(|stored| stored.name == download || import::is_import_of(&stored.name, address.id));
            }
            Ok(Source::Hf { address, .. }) => {
                let problem = format!("a download is removed whole, with every file of it: give hf:{}", address.id);
                return Err(Error::input(name, problem));
            }
            _ => all.retain(|stored| stored.name == name.trim().trim_end_matches(".gguf")),
        }
        if all.is_empty() {
            return Err(Error::input(name, "nothing of this name is stored; `strata cache list` gives the names"));
        }
        Ok(all)
    }

    /// What can never be used: damaged models, and work that was given up a day ago or more.
    pub fn leftovers(&self) -> Vec<Stored> {
        let leftover = |(name, path): (String, PathBuf)| Stored::new(name, StoredKind::Leftover, path);
        let (models, bench) = (self.cache.join("models"), self.cache.join("bench"));
        let is_damaged = |path: &Path| matches!(Gguf::open(path), Err(strata_gguf::Error::Invalid { .. }));
        let damaged = inside(&models).filter(|(name, path)| name.ends_with(".gguf") && is_damaged(path));
        let mut unfinished: Vec<_> = inside(&models).filter(|(name, _)| name.ends_with(".partial")).collect();
        unfinished
            .extend(inside(&bench).filter(|(name, _)| name.starts_with("expanded-") || name.starts_with("locate-")));
        unfinished.extend(inside(&self.cache.join("nvrtc")).filter(|(name, _)| name.starts_with(".tmp")));
        for (folder, repository) in inside(&self.hf_cache) {
            let locks = self.hf_cache.join(".locks").join(folder);
            let is_free =
                |hash: &str| !File::open(locks.join(format!("{hash}.lock"))).is_ok_and(|it| it.try_lock().is_err());
            let blobs = repository.join("blobs");
            unfinished.extend(inside(&blobs).filter(|(name, _)| name.strip_suffix(".incomplete").is_some_and(is_free)));
        }
        let abandoned = unfinished.into_iter().map(leftover).filter(|stored| stored.is_older_than(ABANDONED));
        damaged.map(leftover).chain(abandoned).collect()
    }
}
