//! Asks a file system what it can do and what it has left. Both calls block.

use std::ffi::CString;
use std::fs::OpenOptions;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use weirline_store::Capabilities;

const PROBE_FILE: &str = "capability-probe";
/// The magic numbers of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

fn file_system(path: &Path) -> io::Result<libc::statfs> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut status = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the path ends in a zero byte, and `status` is a valid place for the result.
    if unsafe { libc::statfs(path.as_ptr(), status.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call succeeded, so it filled `status`.
    Ok(unsafe { status.assume_init() })
}

/// A file system that states no size counts as one with room.
pub(super) fn free_bytes(path: &Path) -> io::Result<u64> {
    let status = file_system(path)?;
    Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail.saturating_mul(status.f_frsize as u64) })
}

/// Only a plain "not supported" counts against a file system, so that a full one loses no capability.
pub(super) fn capabilities(directory: &Path) -> io::Result<Capabilities> {
    let (status, path) = (file_system(directory)?, directory.join(PROBE_FILE));
    let opened = OpenOptions::new().append(true).create(true).custom_flags(libc::O_DIRECT).open(&path);
    let _ = std::fs::remove_file(&path);
    let direct = !opened.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL));
    let cannot_allocate = opened.is_ok_and(|file| {
        // SAFETY: the descriptor is open, and the call takes no pointer.
        let failed = unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, 1) } != 0;
        failed && io::Error::last_os_error().raw_os_error() == Some(libc::EOPNOTSUPP)
    });
    let durable = !IN_MEMORY.contains(&(status.f_type as u32));
    Ok(Capabilities { durable, direct, allocates: !cannot_allocate, reports_free_space: status.f_blocks > 0 })
}
