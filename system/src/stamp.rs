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
        let status = crate::os::status(file);
        Ok(Self { len: found.len(), modified: found.modified()?, status })
    }
}
