//! Cuts a stream of chunks into frames.
//!
//! The header comes first and alone, so that the caller can check a frame's size and find memory for it. The body is
//! then copied once, into a buffer of exactly its size. Every call can be cancelled and made again without loss.

use std::cell::Cell;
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
    chunks: Chunks,
    head: Vec<u8>,
    body: Vec<u8>,
}

impl<S: Source> FrameReader<S> {
    pub fn new(source: S) -> FrameReader<S> {
        let chunks = Chunks { places: vec![Bytes::new(); CHUNKS_A_READ].into(), unread: 0..0 };
        FrameReader { source, chunks, head: Vec::with_capacity(Header::BYTES), body: Vec::new() }
    }

    /// The header of the frame that is next, or `None` if the stream ended between frames.
    pub async fn header(&mut self) -> Result<Option<Header>, ReadError<S::Error>> {
        loop {
            let wanted = Header::BYTES - self.head.len();
            self.chunks.take(wanted, |bytes| self.head.extend_from_slice(bytes));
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
            let wanted = bytes.saturating_sub(self.body.len());
            self.chunks.take(wanted, |bytes| self.body.extend_from_slice(bytes));
            if self.body.len() >= bytes {
                return Ok(());
            }
            if !self.refill().await? {
                return Err(ended_early());
            }
        }
    }

    /// Hands the next `left` bytes of the stream to `put`, and counts them down. This is for a caller who has taken only
    /// the start of a body, and has its own buffer for the rest.
    pub async fn pass(&mut self, left: &Cell<usize>, mut put: impl FnMut(&[u8])) -> Result<(), ReadError<S::Error>> {
        loop {
            left.set(self.chunks.take(left.get(), &mut put));
            if left.get() == 0 {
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
        let count = self.source.read(&mut self.chunks.places).await.map_err(ReadError::Source)?;
        self.chunks.unread = 0..count.unwrap_or(0);
        Ok(count.is_some())
    }
}

fn ended_early<E>() -> ReadError<E> {
    malformed("the stream ends inside it").into()
}

struct Chunks {
    places: Box<[Bytes]>,
    unread: Range<usize>,
}

impl Chunks {
    /// Hands up to `wanted` bytes to `put`, and tells how many are still wanted.
    fn take(&mut self, mut wanted: usize, mut put: impl FnMut(&[u8])) -> usize {
        let first = self.unread.start;
        while wanted > 0 && !self.unread.is_empty() {
            let chunk = &mut self.places[self.unread.start];
            let length = chunk.len().min(wanted);
            put(&chunk[..length]);
            chunk.advance(length);
            wanted -= length;
            self.unread.start += usize::from(chunk.is_empty());
        }
        // After all the copies: releasing a share is an atomic step, which waits for every store before it.
        self.places[first..self.unread.start].fill(Bytes::new());
        wanted
    }
}
