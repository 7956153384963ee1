//! A device's address space.

use half::f16;
use memmap2::MmapMut;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use strata_gpu::{Address, Allocation, Handle};

/// Larger allocations are left untouched, so that they take no RAM.
const MOST_POISONED: usize = 32 << 20;

struct Region {
    /// The host's address.
    start: usize,
    bytes: usize,
    pinned: bool,
    _own: Option<MmapMut>,
}

#[derive(Default)]
pub struct Memory(RwLock<BTreeMap<u64, Region>>);

/// Frees a region, once no kernel runs.
struct Owner(Arc<Memory>, u64);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.0.write().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
    }
}

impl Memory {
    fn insert(self: &Arc<Self>, region: Region) -> Allocation {
        // No address is used twice, nor by two devices.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
        let address = NEXT.fetch_add(region.bytes.next_multiple_of(1 << 20) as u64 + (1 << 20), Ordering::Relaxed);
        self.0.write().unwrap_or_else(PoisonError::into_inner).insert(address, region);
        Allocation { address: Address(address), handle: Handle::new(Owner(self.clone(), address)) }
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, pinned: bool) -> (Allocation, *mut u8) {
        let mut own = MmapMut::map_anon(bytes).expect("the host has room");
        if bytes <= MOST_POISONED {
            own.fill(0xff);
        }
        let start = own.as_mut_ptr();
        (self.insert(Region { start: start.expose_provenance(), bytes, pinned, _own: Some(own) }), start)
    }

    /// # Safety
    /// The range must stay mapped until the allocation is dropped.
    pub unsafe fn adopt(self: &Arc<Self>, start: *mut u8, bytes: usize) -> Allocation {
        self.insert(Region { start: start.expose_provenance(), bytes, pinned: true, _own: None })
    }

    /// Nothing is freed while it lives.
    pub fn view(&self) -> View<'_> {
        View(self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn pinned_bytes(&self) -> usize {
        self.view().0.values().filter(|region| region.pinned).map(|region| region.bytes).sum()
    }

    pub fn count(&self) -> usize {
        self.view().0.len()
    }
}

/// Memory as work on the device sees it. An access outside an allocation panics.
pub struct View<'a>(RwLockReadGuard<'a, BTreeMap<u64, Region>>);

impl View<'_> {
    pub fn pointer<T>(&self, at: Address, count: usize) -> *mut T {
        let (bytes, region) = (count * size_of::<T>(), self.0.range(..=at.0).next_back());
        let within = region.map(|(&base, region)| ((at.0 - base) as usize, region));
        let Some((offset, region)) = within.filter(|&(offset, region)| offset + bytes <= region.bytes) else {
            panic!("{bytes} bytes at {:#x} are in no allocation of this device", at.0)
        };
        assert!(offset.is_multiple_of(align_of::<T>()), "{:#x} is not aligned", at.0);
        std::ptr::with_exposed_provenance_mut(region.start + offset)
    }

    /// Whether some of the host's bytes are pinned.
    pub fn is_pinned(&self, bytes: &[u8]) -> bool {
        self.0.values().any(|region| (region.start..region.start + region.bytes).contains(&bytes.as_ptr().addr()))
    }

    /// `T` must be a type of which any bits are a value.
    pub fn read<T: Copy>(&self, at: Address, count: usize) -> Vec<T> {
        // SAFETY: the range is in a live allocation. Whether anything else writes it meanwhile is what tests find out.
        unsafe { std::slice::from_raw_parts(self.pointer(at, count), count) }.to_vec()
    }

    pub fn get<T: Copy>(&self, at: Address) -> T {
        // SAFETY: as above.
        unsafe { self.pointer::<T>(at, 1).read() }
    }

    pub fn write<T: Copy>(&self, at: Address, values: &[T]) {
        // SAFETY: as above.
        unsafe { self.pointer::<T>(at, values.len()).copy_from(values.as_ptr(), values.len()) }
    }

    /// A struct of atomics, which the host touches too.
    pub fn atomics<T: Sync>(&self, at: Address) -> &T {
        // SAFETY: as above.
        unsafe { &*self.pointer(at, 1) }
    }

    /// A row of a buffer.
    pub fn row(&self, start: Address, row: usize, width: usize) -> Vec<f32> {
        self.read(start + 4 * row * width.next_multiple_of(16), width)
    }

    pub fn set_row(&self, start: Address, row: usize, values: &[f32]) {
        self.write(start + 4 * row * values.len().next_multiple_of(16), values);
    }

    /// The same of f16.
    pub fn half_row(&self, start: Address, row: usize, width: usize) -> Vec<f32> {
        self.read(start + 2 * row * width, width).into_iter().map(f16::to_f32).collect()
    }

    pub fn set_half_row(&self, start: Address, row: usize, values: &[f32]) {
        let half = |value: &f32| f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
        self.write(start + 2 * row * values.len(), &values.iter().map(half).collect::<Vec<_>>());
    }

    /// A small tensor, unless its address is null.
    pub fn vector(&self, at: Address, len: usize) -> Option<Vec<f32>> {
        (at != Address::NULL).then(|| self.read(at, len))
    }
}
