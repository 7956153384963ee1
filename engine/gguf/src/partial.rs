//! A file that takes its name only when it is whole.

use crate::{Error, Result};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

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
        partial.file.set_len(0).and_then(|()| partial.file.set_len(len)).map_err(|cause| partial.error(cause))?;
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
        if let Some(file) = unnamed::create(&Path::new(".").join(path).with_file_name("")) {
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
        write_all_at(&self.file, bytes, offset).map_err(|cause| self.error(cause))
    }

    pub(crate) fn publish(&mut self) -> Result<()> {
        // Without this a crash could leave a file of the right name and length, with holes for weights.
        self.file.sync_data().map_err(|cause| self.error(cause))?;
        // Only a rename can replace a file at once, so an unnamed one takes a name first.
        let temporary = match self.temporary.take() {
            Some(temporary) => temporary,
            None => unnamed::link_beside(&self.file, &self.path).map_err(|cause| self.error(cause))?,
        };
        fs::rename(&temporary, &self.path).map_err(|cause| {
            self.temporary = Some(temporary);
            self.error(cause)
        })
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

/// Files without a name, which vanish even if the process is killed.
#[cfg(target_os = "linux")]
mod unnamed {
    use super::*;
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::os::unix::{ffi::OsStrExt, fs::OpenOptionsExt};

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub(super) fn create(folder: &Path) -> Option<File> {
        let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).ok()?;
        Path::new(&handle(&file)).exists().then_some(file)
    }

    pub(super) fn link_beside(file: &File, path: &Path) -> io::Result<PathBuf> {
        let name = path.with_file_name(format!(".{}-{}.partial", std::process::id(), file.as_raw_fd()));
        let (from, to) = (CString::new(handle(file))?, CString::new(name.as_os_str().as_bytes())?);
        // SAFETY: both pointers are to strings that end in a zero and outlive the call.
        let status = unsafe {
            libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW)
        };
        if status == 0 { Ok(name) } else { Err(io::Error::last_os_error()) }
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::*;

    pub(super) fn create(_: &Path) -> Option<File> {
        None
    }

    pub(super) fn link_beside(_: &File, _: &Path) -> io::Result<PathBuf> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(unix)]
fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn write_all_at(mut file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    use io::{Seek, Write};
    static POSITION: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _held = POSITION.lock();
    file.seek(io::SeekFrom::Start(offset))?;
    file.write_all(bytes)
}
