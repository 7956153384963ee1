//! What the file system knows of the last change to a file.

use std::fs::File;
use std::io;
use std::time::SystemTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) len: u64,
    /// A copy may set this to any date.
    pub(crate) modified: SystemTime,
    /// Which file it is, and when anything about it last changed: its name and its owner too. No copy carries these.
    pub(crate) status: [i64; 3],
}

impl Stamp {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        #[cfg(unix)]
        let status = {
            use std::os::unix::fs::MetadataExt;
            [found.ino() as i64, found.ctime(), found.ctime_nsec()]
        };
        #[cfg(windows)]
        let status = windows_status(file);
        Ok(Self { len: found.len(), modified: found.modified()?, status })
    }
}

/// The times of creation and of the last change, or zeros where the file system does not tell.
#[cfg(windows)]
fn windows_status(file: &File) -> [i64; 3] {
    use std::os::windows::io::{AsRawHandle, RawHandle};
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetFileInformationByHandleEx(file: RawHandle, class: i32, info: *mut [i64; 5], bytes: u32) -> i32;
    }
    const FILE_BASIC_INFO: i32 = 0;
    let mut info = [0; 5];
    // SAFETY: the handle is open, and the array has the size and alignment of that structure.
    unsafe {
        GetFileInformationByHandleEx(file.as_raw_handle(), FILE_BASIC_INFO, &mut info, size_of_val(&info) as u32)
    };
    let [created, _accessed, _written, changed, _attributes] = info;
    [created, changed, 0]
}
