//! Joins bursts of datagrams into the largest send that the kernel takes.
//!
//! quinn hands over at most ten datagrams at a time, and the kernel's cost is mostly for each send, on both sides. So a
//! full burst waits for the next one. Anything less means that nothing follows, and leaves at once with what waited.
//! Datagrams leave in the order in which they were offered.

use std::io;
use std::task::{Context, Poll, Waker};

/// The most datagrams that quinn hands over at a time.
const BURST_DATAGRAMS: usize = 10;
/// The kernel refuses a segmented send whose segments add up to more than one IP packet could hold.
pub const MAX_SEND_BYTES: usize = 65_507;

/// Datagrams for one send. `R` is all that they share: the addresses and the ECN mark.
#[derive(Clone, Copy)]
pub struct Datagrams<'a, R> {
    pub route: R,
    /// The size of all but the last; `None` if there is only one.
    pub segment_bytes: Option<usize>,
    pub contents: &'a [u8],
}

/// The bursts that wait on one socket. A task of that socket must watch [`Train::poll_left`], and flush what is left.
pub struct Train<R> {
    /// The route and the segment size of what waits.
    head: Option<(R, usize)>,
    contents: Vec<u8>,
    grew: bool,
    watcher: Option<Waker>,
}

impl<R> Default for Train<R> {
    fn default() -> Train<R> {
        Train { head: None, contents: Vec::new(), grew: false, watcher: None }
    }
}

impl<R: Copy + PartialEq> Train<R> {
    /// Sends `datagrams` or keeps them. After an error from `send` they were not taken, and may be offered again.
    pub fn offer(
        &mut self,
        datagrams: Datagrams<'_, R>,
        most_segments: usize,
        mut send: impl FnMut(Datagrams<'_, R>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (length, segment_bytes) = (datagrams.contents.len(), datagrams.segment_bytes.unwrap_or(0));
        let capacity = (segment_bytes * most_segments).min(MAX_SEND_BYTES);
        let is_burst = length == segment_bytes * BURST_DATAGRAMS;
        let head = Some((datagrams.route, segment_bytes));
        let waiting = self.contents.len();
        if self.head != head || !waiting.is_multiple_of(segment_bytes) || waiting + length > capacity {
            self.flush(&mut send)?;
            if !is_burst || 2 * length > capacity {
                return send(datagrams);
            }
        }
        (self.head, self.grew) = (head, true);
        self.contents.extend_from_slice(datagrams.contents);
        if !is_burst || self.contents.len() + length > capacity {
            // They are taken either way: if the socket is full, the watcher sends them later.
            let _ = self.flush(send);
        }
        if let Some(watcher) = self.watcher.take_if(|_| self.head.is_some()) {
            watcher.wake();
        }
        Ok(())
    }

    /// Sends what waits. After an error it still does.
    pub fn flush(&mut self, send: impl FnOnce(Datagrams<'_, R>) -> io::Result<()>) -> io::Result<()> {
        if let Some((route, segment_bytes)) = self.head {
            send(Datagrams { route, segment_bytes: Some(segment_bytes), contents: &self.contents })?;
            self.head = None;
            self.contents.clear();
        }
        Ok(())
    }

    /// Ready when bursts wait and the other tasks have had a turn without adding to them.
    pub fn poll_left(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.head.is_none() {
            self.watcher = Some(context.waker().clone());
        } else if std::mem::take(&mut self.grew) {
            context.waker().wake_by_ref();
        } else {
            return Poll::Ready(());
        }
        Poll::Pending
    }
}

impl<R> Drop for Train<R> {
    /// The watcher then finds that its socket has gone.
    fn drop(&mut self) {
        self.watcher.take().into_iter().for_each(Waker::wake);
    }
}
