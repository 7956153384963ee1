//! Memory from the system, and its sharing among tasks.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use strata_ops::Result;

/// A type for which every pattern of bits is a value.
///
/// # Safety
/// It must also have no padding.
pub unsafe trait Plain: Copy + Send + Sync {}

// SAFETY: any bits are a number.
unsafe impl Plain for u8 {}
// SAFETY: any bits are a number.
unsafe impl Plain for f32 {}

/// An array that starts as zeros on a page boundary, and takes RAM only where it is touched.
///
/// With the feature `sanitize` it lies on the heap instead, with no slack, so that a memory checker knows its ends.
pub struct Region<T> {
    #[cfg(not(feature = "sanitize"))]
    block: memmap2::MmapMut,
    #[cfg(feature = "sanitize")]
    block: Box<[std::mem::MaybeUninit<T>]>,
    len: usize,
    values: PhantomData<T>,
}

impl<T: Plain> Region<T> {
    #[cfg(not(feature = "sanitize"))]
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = memmap2::MmapMut::map_anon(bytes.max(1)).map_err(|error| {
            strata_ops::Error::OutOfMemory(format!("the system refused {bytes} bytes of RAM: {error}"))
        })?;
        strata_system::prefer_huge_pages(&map);
        Ok(Self { block: map, len, values: PhantomData })
    }

    #[cfg(feature = "sanitize")]
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { block: Box::new_zeroed_slice(len), len, values: PhantomData })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; and since `T` is plain, all its bytes are initialised and may take any value.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_mut_ptr().cast(), self.len * size_of::<T>()) }
    }
}

impl<T: Plain> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, initialised and long enough, and `T` is plain.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_mut_ptr().cast(), self.len) }
    }
}

/// A slice of which each task writes its own part.
pub struct Parts<'a, T> {
    first: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and the callers of `take` keep threads apart.
unsafe impl<T: Send + Sync> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { first: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller promises that parts are disjoint")]
    pub unsafe fn take(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the part is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(start), len) }
    }

    /// # Safety
    /// Nothing may write these elements while the result lives.
    #[inline(always)]
    pub unsafe fn view(&self, start: usize, len: usize) -> &[T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the part is in bounds, and nobody writes it.
        unsafe { std::slice::from_raw_parts(self.first.add(start), len) }
    }
}
