//! What differs between operating systems: their calls, and how their users write paths and text.
//!
//! `linux.rs`, `windows/` and `portable.rs` have functions of the same names. The last serves where a system has no
//! form of its own: advice is ignored and measurements are `None`, so a caller needs no case of its own.

#[cfg_attr(not(any(target_os = "linux", windows)), path = "portable.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
mod os;

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(target_os = "linux")]
mod drm;
#[cfg(target_os = "linux")]
mod faults;
mod files;
#[cfg(any(test, all(windows, target_env = "gnu")))]
mod fma;
mod mapped;
mod stamp;
mod text;

pub use files::{
    cache_folder, cache_folders, expand_home, read_at, read_exact_at, set_len_sparse, symlink, write_all_at,
};
pub use mapped::MappedFile;
pub use os::{
    MEMORY_LIMIT, cached_share, cpu_seconds_except, create_unnamed, drop_pages, evict, expect_random_reads,
    link_unnamed, memory_room, open_direct, peak_resident_bytes, prefer_huge_pages, prefer_short_turns, resident_bytes,
    survive_large_files, tie_to_parent, vram_by_card,
};
pub use text::{TextLines, decode_text, read_text};

/// The size of a huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Zeros that are about to be overwritten. They ask for huge pages, which spare the copy most of its page faults.
pub fn zeroed_bytes(len: usize) -> Vec<u8> {
    let bytes = vec![0; len];
    prefer_huge_pages(&bytes);
    bytes
}
