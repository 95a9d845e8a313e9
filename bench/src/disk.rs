//! The disk's ceiling: synced O_DIRECT writes through io_uring, with nothing else to do.
//!
//! As in the log, each file is allocated first and has one write in flight.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};
use weirline_store::Buffer;

/// A run ends early once its files hold this many writes each, or this many bytes together.
const MOST_WRITES: u64 = 32_768;
const MOST_BYTES: u64 = 8 << 30;

/// What one run achieved.
pub struct Writes {
    pub bytes: u64,
    pub elapsed: Duration,
    pub median: Duration,
}

impl Writes {
    /// In millions of bytes a second.
    pub fn mb_per_s(&self) -> f64 {
        self.bytes as f64 / 1e6 / self.elapsed.as_secs_f64()
    }
}

/// Appends `write_bytes` at a time to each of `files` new files in `directory`, for `duration`.
pub fn write(directory: &Path, files: usize, write_bytes: usize, duration: Duration) -> io::Result<Writes> {
    let step = write_bytes as u64;
    let file_bytes = (MOST_BYTES / files as u64 / step).clamp(1, MOST_WRITES) * step;
    let create = |number| allocated(&directory.join(format!("ceiling-{number}")), file_bytes);
    let files = (0..files).map(create).collect::<io::Result<Vec<_>>>()?;
    let mut content = vec![0; write_bytes];
    fastrand::fill(&mut content);
    // Never freed, so that no way out of this function takes it from under a write.
    let buffer = std::mem::ManuallyDrop::new(Buffer::padded(&content));
    let mut ring = IoUring::new(files.len().next_power_of_two() as u32)?;
    let started = Instant::now();
    let (mut positions, mut issued) = (vec![0; files.len()], vec![started; files.len()]);
    let (mut idle, mut in_flight, mut times) = (Vec::from_iter(0..files.len()), 0, Vec::new());
    loop {
        let goes_on = times.is_empty() || started.elapsed() < duration;
        for index in idle.drain(..) {
            if goes_on && positions[index] < file_bytes {
                let write = opcode::Write::new(types::Fd(files[index].as_raw_fd()), buffer.as_ptr(), step as u32);
                let entry = write.offset(positions[index]).rw_flags(libc::RWF_DSYNC).build().user_data(index as u64);
                // SAFETY: the buffer is never freed, and the kernel holds the file from the submission below.
                unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
                (positions[index], issued[index], in_flight) = (positions[index] + step, Instant::now(), in_flight + 1);
            }
        }
        if in_flight == 0 {
            break;
        }
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for completion in ring.completion() {
            match completion.result() {
                code @ ..0 => return Err(io::Error::from_raw_os_error(-code)),
                written if written as usize != write_bytes => return Err(io::ErrorKind::WriteZero.into()),
                _ => in_flight -= 1,
            }
            idle.push(completion.user_data() as usize);
            times.push(issued[completion.user_data() as usize].elapsed());
        }
    }
    let elapsed = started.elapsed();
    times.sort();
    Ok(Writes { bytes: times.len() as u64 * step, elapsed, median: times[times.len() / 2] })
}

fn allocated(path: &Path, bytes: u64) -> io::Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).custom_flags(libc::O_DIRECT).open(path)?;
    // SAFETY: the descriptor is open, and the call takes no pointer.
    if unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, bytes as libc::off_t) } != 0 {
        return Err(io::Error::last_os_error());
    }
    file.sync_all()?;
    Ok(file)
}
