//! The socket as hyper sees it, watched so that a connection always knows its next deadline.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::{Read, ReadBuf, ReadBufCursor, Write};
use weirline_io::{Stream, timeout, yield_if_needed};

use crate::http2::PREFACE;
use crate::settings::{Settings, duration};

/// How long a refused client may go on sending before its connection is reset.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Between requests, since then.
    Idle(Instant),
    /// Receiving a request's headers, since then.
    Head(Instant),
    /// From a request's headers until hyper has taken the last of its answer.
    Busy,
    /// Sending what hyper still holds of an answer.
    Flushing,
}

pub(crate) struct Activity {
    phase: Cell<Phase>,
    /// hyper may begin a pipelined request before it has dropped the body of the last answer.
    requests: Cell<u32>,
    write_blocked_since: Cell<Option<Instant>>,
    refused_by_parser: Cell<bool>,
}

impl Activity {
    pub(crate) fn new() -> Rc<Activity> {
        let phase = Cell::new(Phase::Idle(Instant::now()));
        Rc::new(Activity {
            phase,
            requests: Cell::new(0),
            write_blocked_since: Cell::new(None),
            refused_by_parser: Cell::new(false),
        })
    }

    pub(crate) fn begin_request(self: &Rc<Self>) -> Busy {
        self.phase.set(Phase::Busy);
        self.requests.update(|requests| requests + 1);
        Busy(self.clone())
    }

    /// When to give up on the client. A request that is being handled has deadlines of its own.
    pub(crate) fn deadline(&self, settings: &Settings) -> Option<Instant> {
        let idle = duration(settings.idle_timeout_ms);
        match self.phase.get() {
            Phase::Idle(since) => Some(since + idle),
            Phase::Head(since) => Some(since + duration(settings.header_timeout_ms)),
            Phase::Busy | Phase::Flushing => self.write_blocked_since.get().map(|since| since + idle),
        }
    }

    pub(crate) fn is_reading_head(&self) -> bool {
        matches!(self.phase.get(), Phase::Head(_))
    }

    /// Whether hyper refused a request by itself, and the client is still owed the answer.
    pub(crate) fn was_refused_by_parser(&self) -> bool {
        self.refused_by_parser.get()
    }
}

/// Marks the connection as busy while it lives.
pub(crate) struct Busy(Rc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.requests.update(|requests| requests - 1);
        if self.0.requests.get() == 0 {
            self.0.phase.set(Phase::Flushing);
        }
    }
}

pub(crate) struct Socket {
    pub stream: Stream,
    activity: Rc<Activity>,
    /// What was read to tell the protocols apart, and hyper has yet to see.
    opening: Vec<u8>,
}

impl Socket {
    pub(crate) fn new(stream: Stream, activity: Rc<Activity>) -> Socket {
        Socket { stream, activity, opening: Vec::new() }
    }

    /// Reads until the input is the preface of HTTP/2, or cannot become it. Nothing is read past the preface.
    pub(crate) fn poll_is_http2(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        while self.opening.len() < PREFACE.len() && PREFACE.starts_with(&self.opening) {
            let mut room = [0; PREFACE.len()];
            let mut buffer = ReadBuf::new(&mut room[self.opening.len()..]);
            if ready!(self.poll_stream(context, buffer.unfilled())).is_err() || buffer.filled().is_empty() {
                break;
            }
            self.opening.extend_from_slice(buffer.filled());
        }
        Poll::Ready(self.opening == PREFACE)
    }

    /// Whether the input began with the length of a small Kafka request, as no HTTP does.
    pub(crate) fn speaks_kafka(&self) -> bool {
        matches!(self.opening[..], [0, 0, _, _] | [0, 0, _, _, 0, ..])
    }

    fn poll_stream(&mut self, context: &mut Context<'_>, cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(context, cursor))?;
        if let Phase::Idle(_) = self.activity.phase.get() {
            self.activity.phase.set(Phase::Head(Instant::now()));
        }
        Poll::Ready(Ok(()))
    }

    fn note_progress<T>(&self, poll: Poll<T>) -> Poll<T> {
        let blocked = &self.activity.write_blocked_since;
        blocked.set(poll.is_pending().then(|| blocked.get().unwrap_or_else(Instant::now)));
        poll
    }
}

impl Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut cursor: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        if self.opening.is_empty() {
            return self.poll_stream(context, cursor);
        }
        let length = self.opening.len().min(cursor.remaining());
        cursor.put_slice(self.opening.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl Write for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // With no answer of ours outstanding, this is hyper's bare refusal of a request that it could not parse.
        // It is held back, so that one that names the cause can take its place.
        if let Phase::Idle(_) | Phase::Head(_) = self.activity.phase.get() {
            self.activity.refused_by_parser.set(true);
            return Poll::Ready(Ok(buffers.iter().map(|buffer| buffer.len()).sum()));
        }
        let poll = Pin::new(&mut self.stream).poll_write_vectored(context, buffers);
        self.note_progress(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_flush(context);
        if poll.is_ready() && self.activity.phase.get() == Phase::Flushing {
            self.activity.phase.set(Phase::Idle(Instant::now()));
        }
        self.note_progress(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Sends `last_words` and closes. With `linger`, first discards what the client still sends: closing a socket with
/// unread input resets it, and the client might never see the answer.
pub(crate) async fn close(mut stream: Stream, mut last_words: &[u8], linger: bool) {
    let closing = async {
        while !last_words.is_empty() {
            match poll_fn(|context| Pin::new(&mut stream).poll_write(context, last_words)).await? {
                0 => return Ok(()),
                written => last_words = &last_words[written..],
            }
        }
        poll_fn(|context| Pin::new(&mut stream).poll_shutdown(context)).await?;
        if linger {
            let mut scratch = vec![0; 16 << 10];
            loop {
                let mut buffer = ReadBuf::new(&mut scratch);
                poll_fn(|context| Pin::new(&mut stream).poll_read(context, buffer.unfilled())).await?;
                if buffer.filled().is_empty() {
                    break;
                }
                yield_if_needed().await;
            }
        }
        io::Result::Ok(())
    };
    if let Some(Err(error)) = timeout(LINGER, closing).await {
        tracing::trace!(%error, "an HTTP connection closed abruptly");
    }
}
