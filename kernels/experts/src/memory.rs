//! Anonymous memory that several threads, and a device, use in disjoint parts.

use memmap2::{MmapMut, MmapRaw};
use strata_ops::{Error, Result};
use strata_system::HUGE_PAGE;

/// Zeroed bytes that start at a huge page. They take no RAM until they are touched.
pub(crate) struct Memory {
    map: Option<MmapRaw>,
    len: usize,
}

impl Memory {
    pub(crate) fn new(len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self { map: None, len });
        }
        let map = MmapMut::map_anon(len.saturating_add(HUGE_PAGE)).map_err(|error| {
            let mib = len >> 20;
            Error::OutOfMemory(format!("{mib} MiB of RAM for experts were refused ({error}); try a lower RAM budget"))
        })?;
        strata_system::prefer_huge_pages(&map);
        Ok(Self { map: Some(map.into()), len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`.
    pub(crate) fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        let Some(map) = &self.map else { return std::ptr::dangling_mut() };
        map.as_mut_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE) + offset)
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    pub(crate) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: `pointer` checks the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    /// # Safety
    /// Nothing else may read or write these bytes while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "threads write disjoint parts of one mapping")]
    pub(crate) unsafe fn bytes_mut(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: `pointer` checks the bounds, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }
}
