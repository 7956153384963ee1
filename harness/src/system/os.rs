//! The calls that only Linux has. Elsewhere nothing is measured, and a worker ends when its input closes.

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::process::CommandExt;
    use std::process::Command;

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

    /// The most bytes that a process has had resident or, on kernels that keep no such figure, those it has now.
    pub fn resident_bytes(pid: u32) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        field("VmHWM:").or_else(|| field("VmRSS:")).map(|kib: u64| kib << 10)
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
            let cached =
                starts.filter(|&at| libc::mincore(map.byte_add(at), 1, &mut flag) == 0 && flag & 1 == 1).count();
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
}

#[cfg(not(target_os = "linux"))]
mod portable {
    use std::{fs::File, io, process::Command};

    pub fn tie_to_parent(_: &mut Command) {}

    pub fn resident_bytes(_: u32) -> Option<u64> {
        None
    }

    pub fn cpu_seconds_except(_: u32) -> Option<f64> {
        None
    }

    pub fn cached_share(_: &File) -> Option<f64> {
        None
    }

    pub fn evict(_: &File) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
