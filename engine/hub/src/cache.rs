//! The folder of models that were made here.

use crate::{Error, Result, names};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use strata_gguf::Gguf;

pub(crate) fn model_path(root: &Path, name: &str) -> PathBuf {
    root.join("models").join(format!("{name}.gguf"))
}

/// The lock of a model, whose date is that of the model's last use.
pub(crate) fn lock_path(root: &Path, name: &str) -> PathBuf {
    root.join("locks").join(format!("{name}.lock"))
}

/// The model `name` under `root`, if a whole copy is there.
pub(crate) fn get(root: &Path, name: &str) -> Option<PathBuf> {
    let path = Some(model_path(root, name)).filter(|path| Gguf::open(path).is_ok())?;
    let lock = File::options().append(true).create(true).open(lock_path(root, name));
    lock.and_then(|lock| lock.set_modified(SystemTime::now())).ok();
    Some(path)
}

/// The name of a model under `root` that ends so.
pub(crate) fn name_ending_in(root: &Path, end: &str) -> Option<String> {
    let files = names::file_names(&root.join("models")).ok()?;
    files.iter().filter_map(|file| file.strip_suffix(".gguf")).find(|name| name.ends_with(end)).map(String::from)
}

/// The model `name` under `root`. `make` writes it, unless it is there or another process is at it.
pub(crate) fn get_or_make(root: &Path, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let path = model_path(root, name);
    if get(root, name).is_none() {
        create_parent(&path)
            .map_err(|error| Error::input(error, "set STRATA_CACHE to a folder that can be written"))?;
        let _held = lock(&lock_path(root, name))?;
        if get(root, name).is_none() {
            // What is there is damaged.
            fs::remove_file(&path).ok();
            // Where locks do not work, another process may have been quicker.
            make(&path).or_else(|error| get(root, name).map(drop).ok_or(error))?;
        }
    }
    Ok(path)
}

/// Waits for a lock, which the system frees when the file is dropped or the process dies.
pub(crate) fn lock(path: &Path) -> Result<File> {
    create_parent(path)?;
    // Windows does not lock a file that is open only for appending.
    let file =
        File::options().write(true).create(true).truncate(false).open(path).map_err(Error::io("create", path))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::info!("waiting for the process that holds {}", path.display());
            file.lock().map_err(Error::io("lock", path))?;
        }
        // Some network file systems have no locks, and most of the time nobody else is writing.
        Err(TryLockError::Error(cause)) => tracing::warn!("cannot lock {}: {cause}", path.display()),
    }
    Ok(file)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io("create the folder", parent)))
}
