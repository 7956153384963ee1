//! Reads and writes at an offset, which several threads may make on one file; links; and typed paths.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Reads some bytes at an offset, and says how many.
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return crate::os::read_at(file, buffer, offset);
}

fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_at(file, bytes, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
}

/// Fills a buffer from an offset.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    whole(buffer.len(), ErrorKind::UnexpectedEof, |done| read_at(file, &mut buffer[done..], offset + done as u64))
}

/// Writes all the bytes at an offset.
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    whole(bytes.len(), ErrorKind::WriteZero, |done| write_at(file, &bytes[done..], offset + done as u64))
}

/// Repeats a transfer, which is told how many bytes are done, until all are.
fn whole(len: usize, stalled: ErrorKind, mut transfer: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match transfer(done) {
            Ok(0) => return Err(stalled.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Sets the length of a file that is then written in any order. Unless it is sparse, NTFS first fills all that lies
/// before a write with zeros.
pub fn set_len_sparse(file: &File, len: u64) -> io::Result<()> {
    #[cfg(windows)]
    crate::os::mark_sparse(file);
    file.set_len(len)
}

/// Makes a symbolic link to a file. Windows allows that only to some users, so callers need another way too.
pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    // Windows can be set not to follow the links that it makes, and Wine only claims to make them.
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target.components().collect::<PathBuf>(), link)
        .and_then(|()| link.metadata().map(drop));
}

/// Replaces a leading `~` with the home folder. Shells leave it alone in quotes and after `=`, and on Windows.
pub fn expand_home(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.into(), |(rest, home)| home.join(rest))
}

/// The folder in which Strata keeps what it makes: `STRATA_CACHE`, or `strata` among the user's caches.
pub fn cache_folder() -> PathBuf {
    cache_folders(|name| std::env::var_os(name))[0].clone()
}

/// That folder and the user's caches, with `lookup` in place of the environment.
pub fn cache_folders(lookup: impl Fn(&str) -> Option<OsString>) -> [PathBuf; 2] {
    let path = |name| lookup(name).filter(|value| !value.is_empty()).map(expand_home);
    let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"));
    [path("STRATA_CACHE").unwrap_or_else(|| caches.join("strata")), caches]
}

#[test]
fn a_read_past_the_end_is_an_error() {
    let file = tempfile::tempfile().unwrap();
    write_all_at(&file, b"ata", 3).unwrap();
    write_all_at(&file, b"str", 0).unwrap();
    let mut buffer = [0; 4];
    read_exact_at(&file, &mut buffer, 2).unwrap();
    assert_eq!(&buffer, b"rata");
    assert_eq!(read_exact_at(&file, &mut buffer, 3).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_sparse_file_is_written_and_read_beyond_4_gib() {
    let (file, mut buffer) = (tempfile::tempfile().unwrap(), [1; 8]);
    set_len_sparse(&file, 5 << 30).unwrap();
    write_all_at(&file, b"end", (4 << 30) + 5).unwrap();
    read_exact_at(&file, &mut buffer, 4 << 30).unwrap();
    assert_eq!((&buffer, file.metadata().unwrap().len()), (b"\0\0\0\0\0end", 5 << 30));
    read_exact_at(&file, &mut buffer, 0).unwrap();
    assert_eq!(buffer, [0; 8]);
}
