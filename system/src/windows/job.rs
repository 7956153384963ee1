//! Job objects, which end processes together and limit their memory.

use super::{checked, owned};
use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_JOB_MEMORY, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOBOBJECT_EXTENDED_LIMIT_INFORMATION as Limits,
    JobObjectExtendedLimitInformation as LIMITS, QueryInformationJobObject, SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::{CREATE_NEW_PROCESS_GROUP, GetCurrentProcess};

const SIZE: u32 = size_of::<Limits>() as u32;

/// Has Windows kill the child, and all that it starts, when this process ends, however it ends.
///
/// This process joins the job itself, so that a child is in it from its start. So is every later child, tied or not.
pub fn tie_to_parent(command: &mut Command) {
    /// The only handle, which closes when the process ends.
    static JOB: OnceLock<io::Result<OwnedHandle>> = OnceLock::new();
    JOB.get_or_init(join_new_job);
    // Ctrl-C would reach both at once, and the child's death could be seen first. In its own group it gets none.
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
}

fn join_new_job() -> io::Result<OwnedHandle> {
    let mut limits = Limits::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    // An outer job's limit binds the children anyway, but they can ask only the innermost.
    if let Some(bytes) = memory_limit() {
        limits.BasicLimitInformation.LimitFlags |= JOB_OBJECT_LIMIT_PROCESS_MEMORY;
        limits.ProcessMemoryLimit = bytes;
    }
    // SAFETY: a job needs neither attributes nor a name, its handle is new, and the structure is the one of that class.
    unsafe {
        let job = owned(CreateJobObjectW(null(), null()))?;
        checked(SetInformationJobObject(job.as_raw_handle(), LIMITS, (&raw const limits).cast(), SIZE))?;
        checked(AssignProcessToJobObject(job.as_raw_handle(), GetCurrentProcess()))?;
        Ok(job)
    }
}

/// The most that this process's job lets it commit.
pub(super) fn memory_limit() -> Option<usize> {
    let mut limits = Limits::default();
    // SAFETY: no handle means this process's job, and the structure is the one of that class.
    checked(unsafe { QueryInformationJobObject(null_mut(), LIMITS, (&raw mut limits).cast(), SIZE, null_mut()) })
        .ok()?;
    tightest(&limits)
}

fn tightest(limits: &Limits) -> Option<usize> {
    let set = |flag: u32, bytes| (limits.BasicLimitInformation.LimitFlags & flag != 0).then_some(bytes);
    let of_process = set(JOB_OBJECT_LIMIT_PROCESS_MEMORY, limits.ProcessMemoryLimit);
    of_process.into_iter().chain(set(JOB_OBJECT_LIMIT_JOB_MEMORY, limits.JobMemoryLimit)).min()
}

#[test]
fn a_limit_counts_only_with_its_flag() {
    let mut limits = Limits { ProcessMemoryLimit: 500, JobMemoryLimit: 300, ..Limits::default() };
    let flags = [JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOB_OBJECT_LIMIT_JOB_MEMORY];
    let after_each = flags.map(|flag| {
        limits.BasicLimitInformation.LimitFlags |= flag;
        tightest(&limits)
    });
    assert_eq!(after_each, [None, Some(500), Some(300)]);
}
