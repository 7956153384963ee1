//! Asking for memory ahead of its use.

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
