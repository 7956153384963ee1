//! What a process holds, and its time on the cores.

use super::{checked, owned};
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, GetProcessTimes, GetSystemTimes, OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_VM_READ,
    SetThreadPriority, THREAD_PRIORITY_ABOVE_NORMAL,
};

fn open(pid: u32) -> Option<OwnedHandle> {
    // SAFETY: the call takes no pointer, and the handle is new.
    unsafe { owned(OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION | PROCESS_VM_READ, 0, pid)) }.ok()
}

pub(super) fn counters(pid: u32) -> Option<PROCESS_MEMORY_COUNTERS> {
    let (process, mut counters) = (open(pid)?, PROCESS_MEMORY_COUNTERS::default());
    let size = size_of_val(&counters) as u32;
    // SAFETY: the handle is open, and the structure has that size.
    checked(unsafe { K32GetProcessMemoryInfo(process.as_raw_handle(), &mut counters, size) }).ok()?;
    Some(counters)
}

/// The bytes in a process's working set.
pub fn resident_bytes(pid: u32) -> Option<u64> {
    counters(pid).map(|counters| counters.WorkingSetSize as u64)
}

/// The most bytes that a process has had in its working set.
pub fn peak_resident_bytes(pid: u32) -> Option<u64> {
    counters(pid).map(|counters| counters.PeakWorkingSetSize as u64)
}

/// The seconds that all cores have worked, less those of one process.
pub fn cpu_seconds_except(pid: u32) -> Option<f64> {
    let seconds = |time: FILETIME| (u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)) as f64 / 1e7;
    let process = open(pid)?;
    let [mut idle, mut kernel, mut user, mut start, mut end, mut own_kernel, mut own_user] = [FILETIME::default(); 7];
    // SAFETY: the handle is open, and each pointer is to a time of its own.
    unsafe {
        checked(GetSystemTimes(&mut idle, &mut kernel, &mut user)).ok()?;
        checked(GetProcessTimes(process.as_raw_handle(), &mut start, &mut end, &mut own_kernel, &mut own_user)).ok()?;
    }
    // The system's time in the kernel includes its idle time.
    Some(seconds(kernel) - seconds(idle) + seconds(user) - seconds(own_kernel) - seconds(own_user))
}

/// Raises this thread one step above ordinary ones. Windows has no shorter turns, and a thread that wakes from a
/// sleep takes a busy core at once only from a thread of lower priority.
pub fn prefer_short_turns() {
    // SAFETY: the call concerns this thread alone.
    unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_ABOVE_NORMAL) };
}

#[test]
fn short_turns_raise_only_the_thread_that_asks() {
    // SAFETY: the call concerns the thread that makes it.
    let priority = || unsafe { windows_sys::Win32::System::Threading::GetThreadPriority(GetCurrentThread()) };
    let raised = std::thread::spawn(move || {
        prefer_short_turns();
        priority()
    });
    assert_eq!([raised.join().unwrap(), priority()], [THREAD_PRIORITY_ABOVE_NORMAL, 0]);
}
