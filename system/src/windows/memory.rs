//! This process's memory.

use super::{checked, job, process};
use windows_sys::Win32::System::Memory::VirtualUnlock;
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

/// What messages call the limit behind [`memory_room`].
pub const MEMORY_LIMIT: &str = "the commit limit";

/// What this process may still commit. Windows refuses an allocation that RAM and the page file could not hold
/// beside all others, even while RAM is free, and one beyond the limit of the process's job.
pub fn memory_room() -> Option<usize> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..MEMORYSTATUSEX::default() };
    // SAFETY: the structure holds its own size.
    checked(unsafe { GlobalMemoryStatusEx(&mut status) }).ok()?;
    let committed = process::counters(std::process::id()).map_or(0, |counters| counters.PagefileUsage);
    let in_job = job::memory_limit().map_or(usize::MAX, |limit| limit.saturating_sub(committed));
    Some(in_job.min(status.ullAvailPageFile as usize))
}

/// Takes the pages under some bytes of a mapped file out of the process's working set.
///
/// # Safety
/// They must lie in a read-only mapping of a file, as on Linux.
pub unsafe fn drop_pages(mapped: &[u8]) {
    // SAFETY: this changes no byte. For pages that are not locked, it reports a failure and releases them.
    unsafe { VirtualUnlock(mapped.as_ptr().cast(), mapped.len()) };
}

#[test]
fn the_room_is_known() {
    assert!(memory_room().is_some_and(|room| (1 << 20..1 << 50).contains(&room)), "{:?}", memory_room());
}
