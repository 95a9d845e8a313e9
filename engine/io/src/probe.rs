//! Questions put to the kernel about the host. They change no setting, and are safe beside a running node.

use std::ffi::CString;
use std::fs::{self, OpenOptions};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

/// What a node asks for, in each direction of each UDP socket.
pub const WANTED_UDP_BUFFER_BYTES: usize = crate::net::UDP_BUFFER_BYTES;
const BLOCK_BYTES: usize = 4096;
/// The commands of linux/ethtool.h that read one feature, under the names that `ethtool -K` takes.
const OFFLOADS: [(&str, u32); 3] = [("tx", 0x16), ("gso", 0x23), ("gro", 0x2b)];

/// The hard limits on locked memory, in bytes, and on descriptors.
pub fn hard_limits() -> (u64, u64) {
    let hard = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit.rlim_max
    };
    (hard(libc::RLIMIT_MEMLOCK), hard(libc::RLIMIT_NOFILE))
}

/// The bytes that are free for an ordinary user, and all bytes, on the file system of `path`.
pub fn space(path: &Path) -> io::Result<(u64, u64)> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the structure is plain numbers, and the call gets a terminated path and a valid place for it.
    let found = unsafe {
        let mut found: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(path.as_ptr(), &mut found) == 0).then_some(found)
    };
    let found = found.ok_or_else(io::Error::last_os_error)?;
    Ok((found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize))
}

/// Times up to `count` direct writes of one block, each with its sync, ending early once `limit` has passed.
///
/// `InvalidInput` means that the file system has no O_DIRECT.
pub fn time_syncs(directory: &Path, count: usize, limit: Duration) -> io::Result<Vec<Duration>> {
    #[repr(align(4096))]
    struct Block([u8; BLOCK_BYTES]);

    let path = directory.join(format!("sync-probe-{}", std::process::id()));
    let opened = OpenOptions::new().write(true).create_new(true).custom_flags(libc::O_DIRECT).open(&path);
    // At once, so that an interrupted probe leaves nothing. A refused O_DIRECT has made the file too.
    let _ = fs::remove_file(&path);
    let (file, block, started) = (opened?, Block([0x5a; BLOCK_BYTES]), Instant::now());
    // As the log does. Where it fails, the writes allocate, and that shows in their time.
    // SAFETY: the descriptor is open.
    unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, (count * BLOCK_BYTES) as libc::off_t) };
    let mut times = Vec::new();
    while times.len() < count && (times.is_empty() || started.elapsed() < limit) {
        let before = Instant::now();
        file.write_all_at(&block.0, (times.len() * BLOCK_BYTES) as u64)?;
        file.sync_data()?;
        times.push(before.elapsed());
    }
    Ok(times)
}

/// The smaller of the two UDP buffers that a node without privileges is granted.
pub fn udp_buffer_bytes() -> io::Result<usize> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_recv_buffer_size(WANTED_UDP_BUFFER_BYTES)?;
    socket.set_send_buffer_size(WANTED_UDP_BUFFER_BYTES)?;
    // The kernel reports twice what it granted.
    Ok(socket.recv_buffer_size()?.min(socket.send_buffer_size()?) / 2)
}

/// Whether the kernel segments UDP sends, and merges UDP receives.
pub fn has_udp_offloads() -> io::Result<bool> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let state = quinn_udp::UdpSocketState::new((&socket).into())?;
    Ok(state.max_gso_segments() > 1 && state.gro_segments() > 1)
}

/// The offloads that QUIC gains from and that are off on a network interface.
pub fn offloads_turned_off(interface: &str) -> io::Result<Vec<&'static str>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: the structure is numbers and a pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(interface.bytes().take(libc::IFNAMSIZ - 1)) {
        *place = byte as libc::c_char;
    }
    let mut off = Vec::new();
    for (name, command) in OFFLOADS {
        let mut value = [command, 0];
        request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
        // SAFETY: the name is terminated, and `value` is the `ethtool_value` that these commands fill.
        if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) } != 0 {
            return Err(io::Error::last_os_error());
        }
        off.extend((value[1] == 0).then_some(name));
    }
    Ok(off)
}

/// Whether a time service keeps the wall clock right.
pub fn is_clock_synchronised() -> io::Result<bool> {
    // SAFETY: the structure is plain numbers. With no mode set the call only reads.
    match unsafe { libc::adjtimex(&mut std::mem::zeroed()) } {
        -1 => Err(io::Error::last_os_error()),
        state => Ok(state != libc::TIME_ERROR),
    }
}
