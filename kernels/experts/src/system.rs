//! The calls that differ between systems.

use std::fs::File;
use std::io;
use std::path::Path;

/// Opens a file for reads that bypass the page cache, if the system has them.
#[cfg(target_os = "linux")]
pub(crate) fn open_direct(path: &Path) -> Option<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn open_direct(_: &Path) -> Option<File> {
    None
}

/// Asks for huge pages. A refusal only costs speed.
#[cfg(target_os = "linux")]
pub(crate) fn prefer_huge_pages(map: &memmap2::MmapRaw) {
    map.advise(memmap2::Advice::HugePage).ok();
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn prefer_huge_pages(_: &memmap2::MmapRaw) {}

#[cfg(unix)]
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::read_at(file, buffer, offset)
}

#[cfg(windows)]
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, buffer, offset)
}
