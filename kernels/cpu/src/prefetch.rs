//! Asking for memory ahead of its use.

use std::cell::Cell;
use std::sync::LazyLock;

/// The size of a cache line.
pub const CACHE_LINE: usize = 64;

/// Asks for `lines` cache lines from an address, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8, lines: usize) {
    request::<true>(address, lines);
}

/// As [`prefetch`], but only into the second cache.
#[inline(always)]
pub fn prefetch_far(address: *const u8, lines: usize) {
    request::<false>(address, lines);
}

#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables))]
fn request<const NEAR: bool>(address: *const u8, lines: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..lines {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = address.wrapping_add(line * CACHE_LINE).cast();
        // SAFETY: a prefetch never faults, and SSE is part of x86-64.
        unsafe { if NEAR { _mm_prefetch::<_MM_HINT_T0>(address) } else { _mm_prefetch::<_MM_HINT_T1>(address) } }
    }
    #[cfg(target_arch = "aarch64")]
    for line in 0..lines {
        use std::arch::asm;
        let address = address.addr().wrapping_add(line * CACHE_LINE);
        // SAFETY: a prefetch never faults, and changes nothing that the program can see.
        unsafe {
            if NEAR {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
            } else {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
            }
        }
    }
}

/// How a core best streams weights from RAM.
#[derive(Clone, Copy)]
pub struct Lookahead {
    /// How many bytes ahead of their use they are asked for.
    pub distance: usize,
    /// Whether they come only as far as the second cache.
    far: bool,
}

impl Lookahead {
    /// An Intel core tracks more misses in its second cache than in its first, and needs them all. On AMD's, asking
    /// that far ahead upsets the hardware's own prefetcher.
    pub fn of_this_processor() -> Self {
        static INTEL: LazyLock<bool> = LazyLock::new(is_intel);
        if *INTEL { Self { distance: 4096, far: true } } else { Self { distance: 1024, far: false } }
    }

    /// Asks for `lines` cache lines from an address, which need not be valid.
    #[inline(always)]
    pub fn fetch(self, address: *const u8, lines: usize) {
        if self.far { prefetch_far(address, lines) } else { prefetch(address, lines) }
    }

    /// Asks for the start of a stream, which nothing comes before.
    pub fn start(self, stream: &[u8]) {
        self.fetch(stream.as_ptr(), stream.len().min(self.distance) / CACHE_LINE);
    }
}

/// The starts of two streams that a thread will read. It only asks for them, so they need not stay valid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expected {
    addresses: [usize; 2],
    bytes: [usize; 2],
}

thread_local! {
    static EXPECTED: Cell<Expected> = const { Cell::new(Expected { addresses: [0; 2], bytes: [0; 2] }) };
}

impl Expected {
    /// Of each stream. Both then fit most second caches.
    const MOST: usize = 256 << 10;

    /// What is asked for of each stream between two looks at what the thread waits for.
    const STEP: usize = 512;

    pub fn new(streams: [&[u8]; 2]) -> Self {
        let addresses = streams.map(|stream| stream.as_ptr().expose_provenance());
        Self { addresses, bytes: streams.map(|stream| stream.len().min(Self::MOST)) }
    }

    /// Has this thread fetch them whenever it waits, in place of what it expected before.
    pub fn set(self) {
        EXPECTED.set(self);
    }

    /// Asks for a little more of what this thread expects. False if nothing was left.
    pub fn fetch_more() -> bool {
        let mut left = EXPECTED.get();
        let any = left.bytes != [0; 2];
        for (address, bytes) in left.addresses.iter_mut().zip(&mut left.bytes) {
            let step = Self::STEP.min(*bytes);
            prefetch_far(std::ptr::with_exposed_provenance(*address), step / CACHE_LINE);
            (*address, *bytes) = (*address + step, *bytes - step);
        }
        EXPECTED.set(left);
        any
    }
}

/// Takes some memory out of every cache, where the processor lets a program do so.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn evict(values: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(CACHE_LINE / size_of::<f32>()) {
        // SAFETY: the address is valid, and SSE2 is part of x86-64.
        unsafe { std::arch::x86_64::_mm_clflush(line.as_ptr().cast()) }
    }
}

fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Genu")
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_fetches_its_longer_stream_to_the_end_or_the_limit_and_then_rests() {
        let bytes = vec![0; 2 * Expected::MOST];
        for (len, steps) in [(0, 0), (3 * Expected::STEP + 1, 4), (bytes.len(), Expected::MOST / Expected::STEP)] {
            Expected::new([&bytes[..len / 2], &bytes[..len]]).set();
            assert_eq!((0..).take_while(|_| Expected::fetch_more()).count(), steps);
        }
    }
}
