//! The calls of Linux.

pub use crate::cgroup::{MEMORY_LIMIT, memory_room};
pub use crate::drm::vram_by_card;
pub(crate) use crate::faults::FaultGuard;
use crate::{HUGE_PAGE, MappedFile};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt, fs::OpenOptionsExt, process::CommandExt};
use std::path::Path;
use std::process::Command;

/// Opens a file again for reads that bypass the page cache, unless another file has taken its name.
pub fn open_direct(mapped: &MappedFile) -> Option<File> {
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(mapped.path()).ok()?;
    let inode = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    (inode(&direct)? == inode(mapped.handle())?).then_some(direct)
}

fn handle(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Makes a file without a name, which vanishes even if the process is killed.
pub fn create_unnamed(folder: &Path) -> Option<File> {
    let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).ok()?;
    Path::new(&handle(&file)).exists().then_some(file)
}

/// Gives a file from [`create_unnamed`] a name that no other has.
pub fn link_unnamed(file: &File, name: &Path) -> io::Result<()> {
    let (from, to) = (CString::new(handle(file))?, CString::new(name.as_os_str().as_bytes())?);
    // SAFETY: both pointers are to strings that end in a zero and outlive the call.
    let status =
        unsafe { libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The share of a file that is in the page cache, from up to 1,024 pages spread over it.
pub fn cached_share(file: &File) -> Option<f64> {
    const STRIDE: usize = 64 << 10;
    let length = usize::try_from(file.metadata().ok()?.len()).ok()?;
    let starts = (0..length).step_by(length.div_ceil(1024).max(1).next_multiple_of(STRIDE));
    let total = starts.len();
    // SAFETY: the mapping is never read, and is gone before the block ends. Each call of `mincore` asks about one
    // byte at a multiple of every page size, and so writes one byte.
    let cached = unsafe {
        let map = libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        if map == libc::MAP_FAILED {
            return None;
        }
        let mut flag = 0;
        let cached = starts.filter(|&at| libc::mincore(map.byte_add(at), 1, &mut flag) == 0 && flag & 1 == 1).count();
        libc::munmap(map, length);
        cached
    };
    Some(cached as f64 / total as f64)
}

/// Drops a file from the page cache. Pages that are dirty would stay, so they are written first.
pub fn evict(file: &File) -> io::Result<()> {
    file.sync_data().ok();
    // SAFETY: advice about an open file touches no memory of ours.
    match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// Gives advice about every page that some bytes touch. A refusal costs only speed.
///
/// # Safety
/// The advice must change no byte of those pages.
unsafe fn advise(bytes: &[u8], advice: libc::c_int) {
    let (start, len) = (bytes.as_ptr(), bytes.len());
    // SAFETY: the kernel checks the range, and the caller answers for the advice.
    unsafe {
        let before = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(start.wrapping_sub(before).cast_mut().cast(), before + len, advice);
    }
}

/// Asks for huge pages, without which streaming weights misses the TLB every 4 KiB.
pub fn prefer_huge_pages(bytes: &[u8]) {
    if bytes.len() >= HUGE_PAGE {
        // SAFETY: this advice changes no byte.
        unsafe { advise(bytes, libc::MADV_HUGEPAGE) }
    }
}

/// Stops reading ahead in a mapped file.
pub fn expect_random_reads(mapped: &[u8]) {
    // SAFETY: this advice changes no byte.
    unsafe { advise(mapped, libc::MADV_RANDOM) }
}

/// Takes the pages under some bytes of a mapped file out of the process's resident set.
///
/// # Safety
/// They must lie in a read-only mapping of a file, whose pages come back unchanged when they are next touched.
pub unsafe fn drop_pages(mapped: &[u8]) {
    // SAFETY: a mapping holds whole pages, and the caller says that these are a file's.
    unsafe { advise(mapped, libc::MADV_DONTNEED) }
}

/// Has the kernel kill the child when the calling thread ends, however it ends.
pub fn tie_to_parent(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: between fork and exec the closure makes two plain system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if libc::getppid() as u32 == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        });
    }
}

/// Makes a write beyond the process's limit on the size of files fail, as on a full disk, and not end the process.
pub fn survive_large_files() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

fn status_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib: u64 = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())?;
    Some(kib << 10)
}

/// The bytes that a process has resident.
pub fn resident_bytes(pid: u32) -> Option<u64> {
    status_bytes(pid, "VmRSS:")
}

/// The most bytes that a process has had resident or, on kernels that keep no such figure, those it has now.
pub fn peak_resident_bytes(pid: u32) -> Option<u64> {
    status_bytes(pid, "VmHWM:").or_else(|| resident_bytes(pid))
}

/// The seconds that all cores have worked, less those of one process. Time taken by a hypervisor counts as work.
pub fn cpu_seconds_except(pid: u32) -> Option<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let sum = |line: &str, fields: &[usize]| -> Option<f64> {
        fields.iter().map(|&field| line.split_whitespace().nth(field)?.parse::<f64>().ok()).sum()
    };
    let all = sum(std::fs::read_to_string("/proc/stat").ok()?.lines().next()?, &[1, 2, 3, 6, 7, 8])?;
    let own = sum(std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(')')?.1, &[11, 12])?;
    (all > 0.0).then_some((all - own) / TICKS_PER_SECOND)
}

/// Tells the scheduler that this thread needs its core briefly and at once, and its timers on time. It gets no larger
/// share. Kernels before 6.12 ignore the first part.
pub fn prefer_short_turns() {
    const TURN_NANOSECONDS: u64 = 500_000;
    // SAFETY: the struct is plain data of the size that is given, and both calls concern this thread alone.
    unsafe {
        let (mut attributes, size) = (std::mem::zeroed::<libc::sched_attr>(), size_of::<libc::sched_attr>());
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = TURN_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
        libc::prctl(libc::PR_SET_TIMERSLACK, 1000);
    }
}
