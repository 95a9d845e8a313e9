//! What a stream owes its client. Answers are gathered here as they complete, and leave in as few writes as possible.
//!
//! An answer never waits for the client to read, so a client that stops reading holds none of the engine's memory;
//! its stream merely stops being read.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use weirline_io::{spawn, timeout};
use weirline_transport::SendStream;
use weirline_wire::{Failure, Outbox, ServerFrame, Window};

/// With this much not yet taken by QUIC, no more requests are read and no more deliveries fetched.
const BACKLOG_BYTES: usize = 64 * 1024;
/// How long a stream's last frames may take to arrive.
const FAREWELL: Duration = Duration::from_secs(2);

/// All who wait on this are parts of one task.
#[derive(Default)]
pub(crate) struct Replies {
    outbox: RefCell<Outbox>,
    writing_bytes: Cell<usize>,
    unanswered: Cell<usize>,
    unanswered_bytes: Cell<usize>,
    ending: Cell<bool>,
    task: Cell<Option<Waker>>,
}

impl Replies {
    pub fn send(&self, frame: &ServerFrame) {
        frame.encode(&mut self.outbox.borrow_mut());
        self.changed();
    }

    /// Sends `answer` when it is ready. It runs to its end even if the client has gone, so that what it holds is
    /// given back only when the engine is done with the request.
    pub fn send_later(self: &Rc<Self>, bytes: usize, answer: impl Future<Output = ServerFrame> + 'static) {
        self.unanswered.update(|count| count + 1);
        self.unanswered_bytes.update(|total| total + bytes);
        let replies = self.clone();
        // An `async` block would hold `answer` twice.
        spawn(answer.map(move |frame| {
            replies.unanswered.update(|count| count - 1);
            replies.unanswered_bytes.update(|total| total - bytes);
            replies.send(&frame);
        }));
    }

    /// Whether the client is taking what is sent.
    pub fn is_flowing(&self) -> bool {
        self.outbox.borrow().len() + self.writing_bytes.get() < BACKLOG_BYTES
    }

    /// Whether a further request of this size is within the window.
    pub fn admits(&self, window: Window, bytes: usize) -> bool {
        window.admits(self.unanswered.get(), self.unanswered_bytes.get(), bytes)
    }

    /// Whether answers have piled up behind a write that does not end.
    pub fn is_clogged(&self) -> bool {
        self.outbox.borrow().len() >= BACKLOG_BYTES
    }

    /// Ends when `holds` does. It is checked again after each [`Replies::changed`].
    pub async fn until(&self, holds: impl Fn() -> bool) {
        poll_fn(|context| {
            if holds() {
                return Poll::Ready(());
            }
            let kept = self.task.take().filter(|task| task.will_wake(context.waker()));
            self.task.set(kept.or_else(|| Some(context.waker().clone())));
            Poll::Pending
        })
        .await;
    }

    pub fn changed(&self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    /// Writes to `stream` while `work` runs. Then it sends the answers still owed, then the failure if there was one,
    /// and ends the stream. It takes `work` pinned, since it would otherwise hold room for it four times.
    pub async fn deliver(
        &self,
        stream: SendStream,
        work: Pin<&mut impl Future<Output = Result<(), Failure>>>,
    ) -> Result<(), Failure> {
        let work = async {
            let ended = work.await;
            self.until(|| self.unanswered.get() == 0).await;
            ended
        };
        let (work, write) = (pin!(work), pin!(self.write(stream)));
        let Either::Left((ended, write)) = select(work, write).await else { return Ok(()) };
        if let Err(failure) = &ended {
            self.send(&ServerFrame::Failed { request: 0, failure: failure.clone() });
        }
        self.ending.set(true);
        timeout(FAREWELL, write).await;
        ended
    }

    /// Ends when the stream has broken, or has ended and wholly arrived.
    async fn write(&self, mut stream: SendStream) {
        loop {
            self.until(|| !self.outbox.borrow().is_empty() || self.ending.get()).await;
            let bytes = self.outbox.borrow().len();
            if bytes == 0 {
                stream.finish();
                return stream.arrived().await;
            }
            let mut chunks = self.outbox.borrow_mut().take();
            self.writing_bytes.set(bytes);
            if bytes >= BACKLOG_BYTES {
                // The outbox is no longer clogged, even if this write takes long.
                self.changed();
            }
            if stream.write(&mut chunks).await.is_err() {
                return;
            }
            self.writing_bytes.set(0);
            if bytes >= BACKLOG_BYTES || !self.outbox.borrow().is_empty() {
                self.changed();
            }
        }
    }
}
