//! Writes to a pipe or a Unix socket, and learns when the reader has taken what was written.
//!
//! Invariant: there is one line in it at most. Readers take all that there is and may use only the first line, as
//! `head -1` does, so with more nobody could tell which lines were wanted.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// A write of this much does not block once `poll` allows one.
const PART_BYTES: usize = libc::PIPE_BUF;
/// Where the kernel gives no sign that the reader has taken all, it is asked without a pause for this long.
const EAGER_TIME: Duration = Duration::from_micros(200);

pub struct Pipe {
    file: File,
    /// The pipe's size before it was shrunk; `None` for a socket.
    old_bytes: Option<libc::c_int>,
}

pub enum Progress {
    Taken,
    /// The time is up. Call again with what is left.
    Waiting,
    ReaderLeft,
}

impl Pipe {
    /// `None` for a file, a terminal or a network, where a line has left once it is written.
    pub fn new(output: &File) -> io::Result<Option<Pipe>> {
        let (kind, file) = (output.metadata()?.file_type(), output.try_clone()?);
        // SAFETY: these two commands take no argument, and only read.
        let [flags, bytes] =
            [libc::F_GETFL, libc::F_GETPIPE_SZ].map(|command| unsafe { libc::fcntl(file.as_raw_fd(), command) });
        let is_local =
            || output.try_clone().and_then(|copy| UnixStream::from(OwnedFd::from(copy)).local_addr()).is_ok();
        if flags & libc::O_ACCMODE == libc::O_RDONLY || !(kind.is_fifo() || kind.is_socket() && is_local()) {
            return Ok(None);
        }
        Ok(Some(Pipe { file, old_bytes: kind.is_fifo().then_some(bytes) }))
    }

    /// Writes `rest`, and waits until it has been read, for about `patience` at most.
    pub fn pass(&self, rest: &mut &[u8], patience: Duration) -> io::Result<Progress> {
        let (started, mut may_shrink) = (Instant::now(), self.old_bytes.is_some());
        while let Some(left) = patience.checked_sub(started.elapsed()) {
            let events = self.poll(left)?;
            if !rest.is_empty() {
                if events != 0 {
                    match (&self.file).write(&rest[..rest.len().min(PART_BYTES)]) {
                        Ok(bytes) => *rest = &rest[bytes..],
                        Err(error) => match error.kind() {
                            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => return Ok(Progress::ReaderLeft),
                            ErrorKind::Interrupted | ErrorKind::WouldBlock => {}
                            _ => return Err(error),
                        },
                    }
                }
            } else if self.is_empty()? {
                // A socket that is closed drops what it holds, and leaves an error to say so.
                let was_dropped = self.old_bytes.is_none() && self.poll(Duration::ZERO)? & libc::POLLERR != 0;
                return Ok(if was_dropped { Progress::ReaderLeft } else { Progress::Taken });
            } else if events & libc::POLLERR != 0 && self.old_bytes.is_some() {
                return Ok(Progress::ReaderLeft);
            } else if events != 0 && std::mem::take(&mut may_shrink) {
                // A pipe of one page takes no write until it is empty, so `poll` then waits for the reader.
                self.resize(1);
            } else if events != 0 {
                match started.elapsed() {
                    waited if waited < EAGER_TIME => std::thread::yield_now(),
                    waited => std::thread::sleep(waited / 4),
                }
            }
        }
        Ok(Progress::Waiting)
    }

    /// It fails while the pipe holds more than that, which costs only speed.
    fn resize(&self, bytes: libc::c_int) {
        // SAFETY: this command takes an integer.
        unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_SETPIPE_SZ, bytes) };
    }

    fn is_empty(&self) -> io::Result<bool> {
        let (request, mut bytes) =
            (if self.old_bytes.is_some() { libc::FIONREAD } else { libc::TIOCOUTQ }, 0 as libc::c_int);
        // SAFETY: both requests write one `int` through the pointer.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, &raw mut bytes) } {
            0 => Ok(bytes == 0),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Waits until it takes a write or has no reader. 0 if neither came about.
    fn poll(&self, limit: Duration) -> io::Result<libc::c_short> {
        let mut entry = libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLOUT, revents: 0 };
        let limit_ms = limit.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: the pointer is to one live entry.
        let failure = (unsafe { libc::poll(&raw mut entry, 1, limit_ms) } < 0).then(io::Error::last_os_error);
        failure.filter(|error| error.kind() != ErrorKind::Interrupted).map_or(Ok(entry.revents), Err)
    }
}

impl Drop for Pipe {
    /// Another command may write to it next.
    fn drop(&mut self) {
        if let Some(bytes) = self.old_bytes {
            self.resize(bytes);
        }
    }
}
