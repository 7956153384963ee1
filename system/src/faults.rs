//! Surviving SIGBUS, which a read of a mapped file raises once the file is cut short or its disk has failed.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

struct Guarded {
    addresses: Range<usize>,
    faulted: AtomicBool,
}

/// The handler may take this lock: a fault comes on the thread that reads, and no thread reads a mapping under it.
static GUARDED: Mutex<Vec<Arc<Guarded>>> = Mutex::new(Vec::new());
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

fn guarded() -> MutexGuard<'static, Vec<Arc<Guarded>>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While this lives, a fault in its mapping turns all of the mapping into zeros, and does not end the process.
pub(crate) struct FaultGuard(Arc<Guarded>);

impl FaultGuard {
    /// # Safety
    /// The bytes must be a whole read-only mapping, which outlives the guard.
    pub(crate) unsafe fn new(mapped: &[u8]) -> Self {
        EARLIER_ACTION.get_or_init(install);
        let start = mapped.as_ptr().addr();
        let entry = Arc::new(Guarded { addresses: start..start + mapped.len(), faulted: AtomicBool::new(false) });
        guarded().push(entry.clone());
        Self(entry)
    }

    pub(crate) fn has_faulted(&self) -> bool {
        self.0.faulted.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        guarded().retain(|entry| !Arc::ptr_eq(entry, &self.0));
    }
}

fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid action with an empty mask, and the handler has the form that `SA_SIGINFO` calls.
    unsafe {
        let (mut action, mut earlier): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = on_fault as extern "C" fn(_, _, _) as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid description, which for this code has an address.
    let address = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr().addr()) };
    if address.is_some_and(zero_the_mapping) {
        return;
    }
    // The signal is another's. A fault comes again when this returns, and one that was sent must be sent again.
    // SAFETY: the action is the one that the process had, or the default. Both calls may be made in a handler.
    unsafe {
        libc::sigaction(signal, &EARLIER_ACTION.get().copied().unwrap_or(std::mem::zeroed()), std::ptr::null_mut());
        if address.is_none() {
            libc::raise(signal);
        }
    }
}

fn zero_the_mapping(address: usize) -> bool {
    guarded().iter().find(|entry| entry.addresses.contains(&address)).is_some_and(|entry| {
        entry.faulted.store(true, SeqCst);
        let (start, len) = (entry.addresses.start as *mut c_void, entry.addresses.len());
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: this replaces exactly the guarded mapping, which lives while it is listed, with as readable a one.
        unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    })
}
