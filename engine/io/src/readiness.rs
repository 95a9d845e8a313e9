//! Waiting until a descriptor can be read or written.
//!
//! glommio keeps a copy of the waker for every poll of a pending wait, which would grow without bound on a busy
//! connection. So it gets one waker of ours for each wait, and is asked again only after that has fired.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};

use futures_util::task::AtomicWaker;
use glommio::io::{PollState, PollableFd};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Interest {
    Read,
    Write,
}

/// One task's wait on one direction of a descriptor. The descriptor must outlive it.
pub(crate) struct Readiness {
    descriptor: PollableFd<RawFd>,
    interest: Interest,
    state: PollState,
    armed: bool,
    signal: Arc<Signal>,
}

#[derive(Default)]
struct Signal {
    fired: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.fired.store(true, Ordering::Relaxed);
        self.task.wake();
    }
}

impl Readiness {
    pub(crate) fn new(descriptor: RawFd, interest: Interest) -> io::Result<Readiness> {
        let descriptor = PollableFd::new(descriptor)?;
        Ok(Readiness { descriptor, interest, state: PollState::new(), armed: false, signal: Arc::default() })
    }

    /// Asks the kernel, so it is pending at least once, even for a descriptor that is ready.
    pub(crate) fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.armed || self.signal.fired.swap(false, Ordering::Relaxed) {
            let waker = Waker::from(self.signal.clone());
            let own = &mut Context::from_waker(&waker);
            let polled = match self.interest {
                Interest::Read => self.descriptor.poll_readable(own, &mut self.state),
                Interest::Write => self.descriptor.poll_writable(own, &mut self.state),
            };
            self.armed = polled.is_pending();
            if let Poll::Ready(result) = polled {
                return Poll::Ready(result.map_err(io::Error::from));
            }
        }
        self.signal.task.register(context.waker());
        Poll::Pending
    }

    /// Tries `operation` until it no longer says `WouldBlock`, waiting in between.
    pub(crate) fn poll_io<T>(
        &mut self,
        context: &mut Context<'_>,
        mut operation: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        if self.armed {
            ready!(self.poll_ready(context))?;
        }
        loop {
            match operation() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready!(self.poll_ready(context))?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return Poll::Ready(result),
            }
        }
    }
}
