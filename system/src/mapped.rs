//! A mapped file that other programs may change at any time.

use crate::os::FaultGuard;
use crate::read_exact_at;
use crate::stamp::Stamp;
use memmap2::Mmap;
use std::fmt::{self, Debug, Formatter};
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 64;

/// The bytes of a file. What was read of them, here or through [`handle`](Self::handle), is what the file held when it
/// was opened if [`check`](Self::check) passes afterwards.
///
/// Renaming or deleting the file, or giving another its name, changes nothing. Windows lets nobody write to it. On
/// Linux a read beyond a new end gives zeros, and not SIGBUS.
pub struct MappedFile {
    // It is dropped before the mapping.
    guard: FaultGuard,
    map: Mmap,
    file: File,
    path: PathBuf,
    /// Bytes from all over the file.
    sample: Vec<u8>,
    /// The last stamp that passed, or what happened. A file that has changed stays so, whatever is put back.
    state: Mutex<Result<Stamp, String>>,
}

impl MappedFile {
    /// Maps a regular file.
    pub fn open(path: &Path) -> io::Result<Self> {
        #[cfg(windows)]
        let file = crate::os::open_unchanging(path)?;
        #[cfg(not(windows))]
        let file = File::open(path)?;
        let stamp = Stamp::of(&file)?;
        // SAFETY: the map is read-only, and any bytes are valid. Whoever reads them asks `check` before trusting them.
        let map = unsafe { Mmap::map(&file) }?;
        let sample = sample(&file, stamp.len)?;
        // SAFETY: this is the whole mapping, and the guard is dropped first.
        let guard = unsafe { FaultGuard::new(&map) };
        Ok(Self { guard, map, file, path: path.into(), sample, state: Mutex::new(Ok(stamp)) })
    }

    /// The name that it was opened by, which may be another file's by now.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file, only for [`read_at`](crate::read_at) and its like. Unlike the mapping's, their reads add nothing to the
    /// resident set.
    pub fn handle(&self) -> &File {
        &self.file
    }

    /// Fails, with the file's name and what happened to it, if it has changed since it was opened. One system call.
    pub fn check(&self) -> io::Result<()> {
        self.stamp().map(drop)
    }

    /// Bytes that are the same only for this very file, and only until it is next changed in any way.
    pub fn version(&self) -> io::Result<Vec<u8>> {
        Ok([format!("{:?}", self.stamp()?).as_bytes(), &self.sample].concat())
    }

    fn stamp(&self) -> io::Result<Stamp> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(known) = *state {
            *state = self.compare(known);
        }
        state.clone().map_err(|how| io::Error::other(format!("{} {how}", self.path.display())))
    }

    fn compare(&self, known: Stamp) -> Result<Stamp, String> {
        let unreadable = |cause| format!("can no longer be read ({cause})");
        let now = Stamp::of(&self.file).map_err(unreadable)?;
        if now.len < known.len {
            return Err(format!("has changed while in use: it was cut short, from {} to {} bytes", known.len, now.len));
        }
        // A write sets the date before it changes a byte. A copy may then put the old date back, and only the bytes
        // tell that from a new name or owner.
        let written = (now.len, now.modified) != (known.len, known.modified)
            || now.status != known.status && sample(&self.file, now.len).map_err(unreadable)? != self.sample;
        match (written, self.guard.has_faulted()) {
            (true, _) => Err("has changed while in use: it was overwritten or modified".into()),
            (false, true) => Err("can no longer be read (it has changed, or its disk has failed)".into()),
            (false, false) => Ok(now),
        }
    }
}

fn sample(file: &File, len: u64) -> io::Result<Vec<u8>> {
    let each = SAMPLE_BYTES.min(len);
    let mut bytes = vec![0; (SAMPLES * each) as usize];
    for (index, part) in (1..).zip(bytes.chunks_mut(each.max(1) as usize)) {
        read_exact_at(file, part, (len - each) / SAMPLES * index)?;
    }
    Ok(bytes)
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl Debug for MappedFile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MappedFile").field(&self.path).finish()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::fs;

    const LEN: usize = 1 << 16;

    /// The last byte that a file of ones gives after a change, and what the check then says.
    fn after(change: impl FnOnce(&Path, &File)) -> (u8, String) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ones");
        fs::write(&path, [1; LEN]).unwrap();
        let writer = File::options().write(true).open(&path).unwrap();
        writer.set_modified(std::time::UNIX_EPOCH).unwrap();
        let mapped = MappedFile::open(&path).unwrap();
        // Some kernels date changes by a clock that ticks every 10 ms.
        std::thread::sleep(std::time::Duration::from_millis(20));
        change(&path, &writer);
        (std::hint::black_box(mapped[LEN - 1]), mapped.check().err().map(|it| it.to_string()).unwrap_or_default())
    }

    #[test]
    fn a_change_is_named_and_raises_no_signal() {
        let (byte, said) = after(|_, file| file.set_len(10).unwrap());
        assert!(byte == 0 && said.ends_with("ones has changed while in use: it was cut short, from 65536 to 10 bytes"));
        assert!(after(|_, file| crate::write_all_at(file, &[2], 5).unwrap()).1.contains("overwritten"));
        let with_the_same_date = |path: &Path, file: &File| {
            fs::write(path, [2; LEN]).and_then(|()| file.set_modified(std::time::UNIX_EPOCH)).unwrap();
        };
        assert!(after(with_the_same_date).1.contains("overwritten"));
    }

    #[test]
    fn a_name_is_no_change() {
        let replace = |path: &Path, _: &File| {
            fs::write(path.with_extension("new"), [2; LEN]).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        };
        assert_eq!(after(replace), (1, String::new()));
        assert_eq!(after(|path, _| fs::rename(path, path.with_extension("old")).unwrap()), (1, String::new()));
    }
}
