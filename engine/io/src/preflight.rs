//! Checks made before any core starts. Each failure says what is wrong and how to mend it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// What one core's four rings and its registered buffer lock, rounded up to the least that glommio accepts.
const MEMLOCK_PER_CORE_BYTES: u64 = 512 << 10;
/// The kernel frees a dead process's rings, and the ports and lock that they hold, a moment after it has gone.
const RELEASE_WAIT: Duration = Duration::from_secs(2);
const LOCK_FILE: &str = "lock";
const PROBE_FILE: &str = "direct-io-probe";

/// Why a node cannot start on this machine.
#[derive(Debug, thiserror::Error)]
pub enum PreflightError {
    #[error(
        "the data directory {path:?} is in use by {holder}; stop that process, or give this one its own directory \
         with --data-dir"
    )]
    DirectoryInUse { path: PathBuf, holder: String },
    #[error(
        "cannot use the data directory {path:?}: {error}; give a directory that this user can write with --data-dir"
    )]
    Directory { path: PathBuf, error: io::Error },
    #[error(
        "the file system of {path:?} does not support O_DIRECT, which the log needs; put the data directory on \
         ext4 or XFS with --data-dir"
    )]
    NoDirectIo { path: PathBuf },
    #[error(
        "{protocol} port {address} is in use; stop the process that holds it (`ss -lntup` names it), or choose \
         another address"
    )]
    PortInUse { protocol: &'static str, address: SocketAddr },
    #[error("cannot listen on {protocol} {address}: {error}; {advice}")]
    Bind { protocol: &'static str, address: SocketAddr, error: io::Error, advice: &'static str },
    #[error(
        "{count} cores need {count} consecutive {protocol} ports from {first}, and there is no such run; choose a \
         lower port"
    )]
    PortRange { protocol: &'static str, first: SocketAddr, count: usize },
    #[error(
        "io_uring is not available: {0}. Weirline needs it, on Linux 5.8 or later. On a host, run \
         `sysctl -w kernel.io_uring_disabled=0`. In a container or a systemd unit, let the seccomp filter allow \
         io_uring_setup, io_uring_enter and io_uring_register"
    )]
    IoUringBlocked(io::Error),
    #[error(
        "too little locked memory: the memlock limit is {limit_kib} KiB, and io_uring needs {needed_kib} KiB beside \
         what this user's other processes hold. Raise it with `ulimit -l 65536`, `LimitMEMLOCK=64M` in a systemd \
         unit or `--ulimit memlock=-1` for a container, or run fewer cores"
    )]
    Memlock { limit_kib: u64, needed_kib: u64 },
}

/// Raises the limits on descriptors and locked memory as far as allowed, and checks that `cores` executors can start.
pub fn check_process(cores: usize) -> Result<(), PreflightError> {
    raise_limit(libc::RLIMIT_NOFILE as _);
    let limit_bytes = raise_limit(libc::RLIMIT_MEMLOCK as _);
    let needed_bytes = MEMLOCK_PER_CORE_BYTES * cores as u64;
    let too_little = PreflightError::Memlock { limit_kib: limit_bytes >> 10, needed_kib: needed_bytes >> 10 };
    if limit_bytes < MEMLOCK_PER_CORE_BYTES {
        return Err(too_little);
    }
    // Whether rings count against the limit depends on the kernel and on our capabilities, so try: about as many
    // entries for each core as its rings will have, and each of the three system calls.
    let try_ring = |_| {
        let ring = io_uring::IoUring::new(1024)?;
        ring.submitter().register_probe(&mut io_uring::Probe::new())?;
        ring.submit()?;
        Ok(ring)
    };
    match (0..cores).map(try_ring).collect::<io::Result<Vec<_>>>() {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(too_little),
        Err(error) => Err(PreflightError::IoUringBlocked(error)),
    }
}

/// Lifts a soft limit to the hard one, and returns the limit now in force.
fn raise_limit(resource: libc::c_int) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`.
    unsafe {
        libc::getrlimit(resource as _, &mut limit);
        let raised = libc::rlimit { rlim_cur: limit.rlim_max, ..limit };
        if libc::setrlimit(resource as _, &raised) == 0 { raised.rlim_cur } else { limit.rlim_cur }
    }
}

/// The sole right to a data directory. It ends with the process, however that ends.
#[derive(Debug)]
pub struct DirectoryLock(File);

impl DirectoryLock {
    /// The name of the locked file within the directory.
    pub const FILE: &str = LOCK_FILE;

    /// Makes the directory if need be, locks it, and checks that it takes direct I/O.
    pub fn acquire(path: &Path) -> Result<DirectoryLock, PreflightError> {
        let unusable = |error| PreflightError::Directory { path: path.into(), error };
        crate::disk::create_directory(path).map_err(unusable)?;
        let lock_path = path.join(LOCK_FILE);
        let mut file = OpenOptions::new().append(true).create(true).open(&lock_path).map_err(unusable)?;
        match retry_while_busy(io::ErrorKind::WouldBlock, || Ok(file.try_lock()?)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let process = fs::read_to_string(&lock_path).ok().and_then(|text| text.trim().parse::<u32>().ok());
                let holder = process.map_or("another process".into(), |id| format!("process {id}"));
                return Err(PreflightError::DirectoryInUse { path: path.into(), holder });
            }
            Err(error) => return Err(unusable(error)),
        }
        // The id only improves a message. A full disk must not keep a node from starting and freeing space.
        let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));

        let probe = path.join(PROBE_FILE);
        let opened = OpenOptions::new().append(true).create(true).custom_flags(libc::O_DIRECT).open(&probe);
        let _ = fs::remove_file(&probe);
        match opened {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                Err(PreflightError::NoDirectIo { path: path.into() })
            }
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(unusable(error)),
            _ => Ok(DirectoryLock(file)),
        }
    }
}

impl AsFd for DirectoryLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Repeats `attempt` for a short while if it fails with `busy`, so that a restart straight after a kill works.
pub(crate) fn retry_while_busy<T>(busy: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_WAIT;
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}
