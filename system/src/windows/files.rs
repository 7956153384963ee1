//! Files. Windows makes the reads of an ordinary handle one at a time, so a model's handles are overlapped.

use super::{checked, owned};
use crate::MappedFile;
use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::ptr::{null, null_mut};
use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING, GENERIC_READ, TRUE};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_BASIC_INFO, FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, FILE_SHARE_DELETE, FILE_SHARE_READ, FileBasicInfo,
    GetFileInformationByHandleEx, ReOpenFile, ReadFile,
};
use windows_sys::Win32::System::IO::{DeviceIoControl, GetOverlappedResult, OVERLAPPED, OVERLAPPED_0_0};
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;
use windows_sys::Win32::System::Threading::CreateEventW;

/// Others may read, rename and delete the file, but not write to it.
const SHARING: u32 = FILE_SHARE_READ | FILE_SHARE_DELETE;

/// Opens a file for [`read_at`] and for mapping, and keeps writers away from it.
pub(crate) fn open_unchanging(path: &Path) -> io::Result<File> {
    File::options().read(true).share_mode(SHARING).custom_flags(FILE_FLAG_OVERLAPPED).open(path)
}

/// Opens a file again for reads that bypass the file cache. Read it only with [`read_at`](crate::read_at).
pub fn open_direct(mapped: &MappedFile) -> Option<File> {
    let flags = FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED;
    // SAFETY: the first handle is open, and the second is new.
    unsafe { owned(ReOpenFile(mapped.handle().as_raw_handle(), GENERIC_READ, SHARING, flags)) }.ok().map(File::from)
}

/// Unlike `seek_read`, this waits for its own read, and not for any read of the handle.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    const MOST_BYTES: usize = 1 << 30;
    let is = |error: &io::Error, code: u32| error.raw_os_error() == Some(code as i32);
    // SAFETY: an event needs neither attributes nor a name, and its handle is new.
    let event = unsafe { owned(CreateEventW(null(), TRUE, 0, null())) }?;
    let mut request = OVERLAPPED { hEvent: event.as_raw_handle(), ..OVERLAPPED::default() };
    request.Anonymous.Anonymous = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
    let (file, len, mut count) = (file.as_raw_handle(), buffer.len().min(MOST_BYTES) as u32, 0);
    // SAFETY: the buffer has `len` bytes. A read that has begun is waited for, so it outlives nothing that it uses.
    let read = unsafe {
        match checked(ReadFile(file, buffer.as_mut_ptr(), len, null_mut(), &raw mut request)) {
            Err(error) if !is(&error, ERROR_IO_PENDING) => Err(error),
            _ => checked(GetOverlappedResult(file, &raw const request, &mut count, TRUE)),
        }
    };
    match read {
        Err(error) if is(&error, ERROR_HANDLE_EOF) => Ok(0),
        read => read.map(|()| count as usize),
    }
}

/// A file system without sparse files refuses, which costs only time.
pub(crate) fn mark_sparse(file: &File) {
    // SAFETY: the handle is open and not overlapped, and the request has no buffers.
    unsafe { DeviceIoControl(file.as_raw_handle(), FSCTL_SET_SPARSE, null(), 0, null_mut(), 0, &mut 0, null_mut()) };
}

/// The times of creation and of the last change, or zeros where the file system does not tell.
pub(crate) fn status(file: &File) -> [i64; 3] {
    let (mut info, size) = (FILE_BASIC_INFO::default(), size_of::<FILE_BASIC_INFO>() as u32);
    // SAFETY: the handle is open, and the structure is the one of that class.
    unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, (&raw mut info).cast(), size) };
    [info.CreationTime, info.ChangeTime, 0]
}

#[test]
fn nobody_writes_to_a_mapped_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ones");
    std::fs::write(&path, [1; 100]).unwrap();
    let mapped = MappedFile::open(&path).unwrap();
    let refusal = std::fs::write(&path, [2; 100]).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(windows_sys::Win32::Foundation::ERROR_SHARING_VIOLATION as i32));
    assert!(mapped.check().is_ok() && mapped[..] == [1; 100]);
}
