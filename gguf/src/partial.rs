//! A file that takes its name only when it is whole.

use crate::{Error, Result};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use tempfile::TempPath;

#[derive(Debug)]
pub(crate) struct PartialFile {
    pub(crate) path: PathBuf,
    file: File,
    /// Its name for now, where the system cannot make a file without one.
    temporary: Option<PathBuf>,
}

impl PartialFile {
    pub(crate) fn create(path: &Path, header: &[u8], len: u64) -> Result<Self> {
        let partial = Self::open(path).map_err(|cause| Error::Write { path: path.into(), cause })?;
        let emptied = partial.file.set_len(0);
        emptied
            .and_then(|()| strata_system::set_len_sparse(&partial.file, len))
            .map_err(|cause| partial.error(cause))?;
        partial.write_at(header, 0)?;
        Ok(partial)
    }

    fn open(path: &Path) -> io::Result<Self> {
        match path.metadata() {
            Ok(found) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a regular file")),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        if let Some(file) = strata_system::create_unnamed(&Path::new(".").join(path).with_file_name("")) {
            return Ok(Self { path: path.into(), file, temporary: None });
        }
        // The name is fixed, so that the next attempt reuses what a killed process left.
        let temporary = path.with_added_extension("partial");
        let file = File::options().write(true).create(true).truncate(false).open(&temporary)?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another process is writing it"));
        }
        Ok(Self { path: path.into(), file, temporary: Some(temporary) })
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        strata_system::write_all_at(&self.file, bytes, offset).map_err(|cause| self.error(cause))
    }

    /// Gives the file its name. A file that has the name already is replaced, or else that is an error.
    pub(crate) fn publish(&mut self, replace: bool) -> Result<()> {
        // Without this a crash could leave a file of the right name and length, with holes for weights.
        self.file.sync_data().map_err(|cause| self.error(cause))?;
        // Only a rename can replace a file at once, so an unnamed one takes a name first.
        let temporary = match self.temporary.take() {
            Some(temporary) => temporary,
            None => self.name_beside().map_err(|cause| self.error(cause))?,
        };
        // This removes the file unless it gets the name.
        let temporary = TempPath::try_from_path(temporary).map_err(|cause| self.error(cause))?;
        let named = if replace { temporary.persist(&self.path) } else { temporary.persist_noclobber(&self.path) };
        named.map_err(|failed| self.error(failed.error))
    }

    fn name_beside(&self) -> io::Result<PathBuf> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!(".{}-{}.partial", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let name = self.path.with_file_name(name);
        strata_system::link_unnamed(&self.file, &name).map(|()| name)
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Write { path: self.path.clone(), cause }
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let _ = fs::remove_file(temporary);
        }
    }
}
