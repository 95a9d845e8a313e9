//! Cuts a stream of chunks into frames.
//!
//! The header comes first and alone, so that the caller can check a frame's size and find memory for it. The body is
//! then copied once, into a buffer of exactly its size. Every call can be cancelled and made again without loss.

use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::fields::malformed;
use crate::{Header, WireError};

/// A QUIC stream gives about a packet a chunk; taking many at once spares its lock.
const CHUNKS_A_READ: usize = 64;

/// The receiving half of a stream.
pub trait Source {
    type Error;

    /// Fills the first places of `chunks` and tells how many, or `None` at the stream's end. Must be cancel-safe.
    fn read(&mut self, chunks: &mut [Bytes]) -> impl Future<Output = Result<Option<usize>, Self::Error>>;
}

/// Why no frame could be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError<E> {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{0}")]
    Source(E),
}

pub struct FrameReader<S> {
    source: S,
    chunks: Box<[Bytes]>,
    unread: Range<usize>,
    head: Vec<u8>,
    body: Vec<u8>,
}

impl<S: Source> FrameReader<S> {
    pub fn new(source: S) -> FrameReader<S> {
        let chunks = vec![Bytes::new(); CHUNKS_A_READ].into();
        FrameReader { source, chunks, unread: 0..0, head: Vec::with_capacity(Header::BYTES), body: Vec::new() }
    }

    /// The header of the frame that is next, or `None` if the stream ended between frames.
    pub async fn header(&mut self) -> Result<Option<Header>, ReadError<S::Error>> {
        loop {
            take(&mut self.chunks, &mut self.unread, &mut self.head, Header::BYTES);
            if let Some(&bytes) = self.head.first_chunk() {
                return Ok(Some(Header::decode(bytes)?));
            }
            if !self.refill().await? {
                return if self.head.is_empty() { Ok(None) } else { Err(ended_early()) };
            }
        }
    }

    /// The body of the frame that `header` starts. The caller has checked its length.
    pub async fn body(&mut self, header: Header) -> Result<Bytes, ReadError<S::Error>> {
        self.fill(header.length).await?;
        self.head.clear();
        Ok(std::mem::take(&mut self.body).into())
    }

    /// Reads the first `bytes` of the current body, and takes memory for no more. The body must be that long.
    pub async fn fill(&mut self, bytes: usize) -> Result<(), ReadError<S::Error>> {
        self.body.reserve_exact(bytes.saturating_sub(self.body.len()));
        loop {
            take(&mut self.chunks, &mut self.unread, &mut self.body, bytes);
            if self.body.len() >= bytes {
                return Ok(());
            }
            if !self.refill().await? {
                return Err(ended_early());
            }
        }
    }

    /// How much of the current body has arrived.
    pub fn body_progress(&self) -> usize {
        self.body.len()
    }

    async fn refill(&mut self) -> Result<bool, ReadError<S::Error>> {
        let count = self.source.read(&mut self.chunks).await.map_err(ReadError::Source)?;
        self.unread = 0..count.unwrap_or(0);
        Ok(count.is_some())
    }
}

fn ended_early<E>() -> ReadError<E> {
    malformed("the stream ends inside it").into()
}

/// Moves bytes from the unread chunks until `into` has `length` of them.
fn take(chunks: &mut [Bytes], unread: &mut Range<usize>, into: &mut Vec<u8>, length: usize) {
    while into.len() < length && unread.start < unread.end {
        let chunk = &mut chunks[unread.start];
        let wanted = length - into.len();
        if chunk.len() > wanted {
            into.extend_from_slice(&chunk[..wanted]);
            chunk.advance(wanted);
        } else {
            into.extend_from_slice(&std::mem::take(chunk));
            unread.start += 1;
        }
    }
}
