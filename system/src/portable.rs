//! What other systems do in place of the calls in `linux.rs`.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "linux.rs has each contract")]

use crate::MappedFile;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

pub(crate) struct FaultGuard;

impl FaultGuard {
    pub(crate) unsafe fn new(_: &[u8]) -> Self {
        Self
    }

    pub(crate) fn has_faulted(&self) -> bool {
        false
    }
}

pub fn open_direct(_: &MappedFile) -> Option<File> {
    None
}

pub fn create_unnamed(_: &Path) -> Option<File> {
    None
}

pub fn link_unnamed(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn cached_share(_: &File) -> Option<f64> {
    None
}

pub fn evict(_: &File) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux can drop a file from it"))
}

pub fn prefer_huge_pages(_: &[u8]) {}

pub fn expect_random_reads(_: &[u8]) {}

pub unsafe fn drop_pages(_: &[u8]) {}

pub fn tie_to_parent(_: &mut Command) {}

pub fn survive_large_files() {}

pub const MEMORY_LIMIT: &str = "the system's limit";

pub fn memory_room() -> Option<usize> {
    None
}

pub fn resident_bytes(_: u32) -> Option<u64> {
    None
}

pub fn peak_resident_bytes(_: u32) -> Option<u64> {
    None
}

pub fn vram_by_card(_: u32) -> Vec<u64> {
    Vec::new()
}

pub fn cpu_seconds_except(_: u32) -> Option<f64> {
    None
}

/// Advice that this system does not take.
pub fn prefer_short_turns() {}
