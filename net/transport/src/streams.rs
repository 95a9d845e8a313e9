//! The two halves of a stream. Data passes through both as shared `Bytes`.

use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::Bytes;
use quinn_proto::{ConnectionError, FinishError, ReadError, StreamId, VarInt, WriteError};
use weirline_wire::Source;

use crate::Connection;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StreamError {
    #[error("the other end reset the stream, with code {0}")]
    Reset(VarInt),
    #[error("the other end stopped reading the stream, with code {0}")]
    Stopped(VarInt),
    #[error("the stream has ended")]
    Ended,
    #[error(transparent)]
    Connection(#[from] ConnectionError),
}

/// Dropping it finishes the stream.
pub struct SendStream {
    connection: Connection,
    id: StreamId,
}

impl SendStream {
    pub(crate) fn new(connection: Connection, id: StreamId) -> SendStream {
        SendStream { connection, id }
    }

    /// Ends when the connection has taken them all. If it is cancelled, a part may have been taken.
    pub async fn write(&mut self, chunks: &mut [Bytes]) -> Result<(), StreamError> {
        let mut taken = 0;
        poll_fn(|context| {
            let mut link = self.connection.link();
            link.check()?;
            while taken < chunks.len() {
                match link.quic.send_stream(self.id).write_chunks(&mut chunks[taken..]) {
                    Ok(written) => taken += written.chunks,
                    Err(WriteError::Blocked) => {
                        // quinn-proto looks at the connection's window first, and a stopped stream gets no more credit.
                        if let Ok(Some(code)) = link.quic.send_stream(self.id).stopped() {
                            return Poll::Ready(Err(StreamError::Stopped(code)));
                        }
                        link.writers.insert(self.id, context.waker().clone());
                        return Poll::Pending;
                    }
                    Err(WriteError::Stopped(code)) => return Poll::Ready(Err(StreamError::Stopped(code))),
                    Err(WriteError::ClosedStream) => return Poll::Ready(Err(StreamError::Ended)),
                }
                link.queue();
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Says that nothing follows.
    pub fn finish(&mut self) {
        let mut link = self.connection.link();
        if link.error.is_none() {
            if let Err(FinishError::Stopped(code)) = link.quic.send_stream(self.id).finish() {
                let _ = link.quic.send_stream(self.id).reset(code);
            }
            link.queue();
        }
    }

    /// After [`SendStream::finish`], ends when all has arrived, or no more will.
    pub async fn arrived(&mut self) {
        poll_fn(|context| {
            let mut link = self.connection.link();
            if link.error.is_some() || link.quic.send_stream(self.id).stopped() != Ok(None) {
                return Poll::Ready(());
            }
            link.writers.insert(self.id, context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for SendStream {
    fn drop(&mut self) {
        self.connection.link().writers.remove(&self.id);
        self.finish();
    }
}

/// Dropping it before its end tells the other side to stop.
pub struct RecvStream {
    connection: Connection,
    id: StreamId,
    /// How the stream ended. That is told after the data before it.
    end: Option<Result<(), StreamError>>,
}

impl RecvStream {
    pub(crate) fn new(connection: Connection, id: StreamId) -> RecvStream {
        RecvStream { connection, id, end: None }
    }

    /// What arrived before the connection ended can still be read.
    fn poll_read(&mut self, context: &Context<'_>, into: &mut [Bytes]) -> Poll<Result<Option<usize>, StreamError>> {
        let (mut link, mut count) = (self.connection.link(), 0);
        if self.end.is_none() {
            let mut stream = link.quic.recv_stream(self.id);
            let mut chunks = stream.read(true).or(Err(StreamError::Ended))?;
            while count < into.len() && self.end.is_none() {
                match chunks.next(usize::MAX) {
                    Ok(Some(chunk)) => (into[count], count) = (chunk.bytes, count + 1),
                    Ok(None) => self.end = Some(Ok(())),
                    Err(ReadError::Reset(code)) => self.end = Some(Err(StreamError::Reset(code))),
                    Err(ReadError::Blocked) => break,
                }
            }
            if chunks.finalize().should_transmit() {
                link.queue();
            }
        }
        if count > 0 {
            return Poll::Ready(Ok(Some(count)));
        }
        if let Some(end) = &self.end {
            return Poll::Ready(end.clone().map(|()| None));
        }
        link.check()?;
        link.readers.insert(self.id, context.waker().clone());
        Poll::Pending
    }
}

impl Source for RecvStream {
    type Error = StreamError;

    fn read(&mut self, chunks: &mut [Bytes]) -> impl Future<Output = Result<Option<usize>, StreamError>> {
        poll_fn(|context| self.poll_read(context, chunks))
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        let mut link = self.connection.link();
        link.readers.remove(&self.id);
        if self.end.is_none() && link.error.is_none() {
            let _ = link.quic.recv_stream(self.id).stop(0u8.into());
            link.queue();
        }
    }
}
