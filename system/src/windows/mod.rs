//! What Windows does in place of the calls in `linux.rs`, which has each contract.

mod files;
mod gpu;
mod job;
mod memory;
#[path = "../portable.rs"]
#[expect(dead_code, reason = "Windows has its own form of the rest")]
mod portable;
mod process;

pub use files::open_direct;
pub(crate) use files::{mark_sparse, open_unchanging, read_at, status};
pub use gpu::vram_by_card;
pub use job::tie_to_parent;
pub use memory::{MEMORY_LIMIT, drop_pages, memory_room};
pub(crate) use portable::FaultGuard;
pub use portable::{
    cached_share, create_unnamed, evict, expect_random_reads, link_unnamed, prefer_huge_pages, survive_large_files,
};
pub use process::{cpu_seconds_except, peak_resident_bytes, prefer_short_turns, resident_bytes};

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};
use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};

/// The result of a call that gives zero when it fails.
fn checked(status: i32) -> io::Result<()> {
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The result of a call that opens a handle.
///
/// # Safety
/// It must be new, and nothing else may close it.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and the caller gives it up.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}
