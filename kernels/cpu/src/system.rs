//! Advice to Linux about memory. Other systems go without.
#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use std::ops::Range;
use strata_gguf::Tensor;

#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// Zeros that are about to be overwritten. They ask for huge pages, which spare the copy most of its page faults.
pub fn zeroed_bytes(len: usize) -> Vec<u8> {
    let bytes = vec![0; len];
    #[cfg(target_os = "linux")]
    if let Some(aligned) = bytes.get(bytes.as_ptr().align_offset(HUGE_PAGE)..) {
        let whole = aligned.len() / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within the vector, and this advice changes no byte.
        unsafe { libc::madvise(aligned.as_ptr().cast_mut().cast(), whole, libc::MADV_HUGEPAGE) };
    }
    bytes
}

/// Asks for huge pages, without which streaming weights misses the TLB every 4 KiB. A refusal costs only speed.
pub fn prefer_huge_pages(map: &memmap2::MmapMut) {
    #[cfg(target_os = "linux")]
    if map.len() >= HUGE_PAGE {
        _ = map.advise(memmap2::Advice::HugePage);
    }
}

/// Takes the file's pages under some of a tensor's bytes out of the process's resident set.
pub fn drop_pages(tensor: &Tensor, bytes: Range<usize>) {
    #[cfg(target_os = "linux")]
    {
        let bytes = &tensor.data()[bytes];
        // SAFETY: a tensor lies in a read-only mapping of a file, which holds whole pages. They come back unchanged
        // when they are next touched.
        unsafe {
            let before = bytes.as_ptr().addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::madvise(bytes.as_ptr().sub(before).cast_mut().cast(), before + bytes.len(), libc::MADV_DONTNEED);
        }
    }
}
