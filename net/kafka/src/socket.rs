//! A connection's bytes. A request is read into one buffer, as far as memory is reserved for it.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::io::{self, IoSlice};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use weirline_broker::{BodySize, Reservation};
use weirline_io::{Stream, timeout};

use crate::errors::Close;

/// What is read before it is known what it belongs to. Most requests fit.
const AHEAD_BYTES: usize = 2048;
/// The least that must move in each `kafka.body_timeout_ms`.
pub(crate) const STEP_BYTES: usize = 128 << 10;
/// A frame begins with its length, and a request goes on with its API key.
const START_BYTES: usize = 6;

/// One task reads and writes it.
pub(crate) struct Socket {
    stream: RefCell<Stream>,
    ahead: RefCell<Vec<u8>>,
}

/// The first bytes of a frame.
#[derive(Clone, Copy)]
pub(crate) struct Start(pub [u8; START_BYTES]);

impl Start {
    pub fn length(self) -> usize {
        u32::from_be_bytes([self.0[0], self.0[1], self.0[2], self.0[3]]) as usize
    }

    pub fn api_key(self) -> i16 {
        i16::from_be_bytes([self.0[4], self.0[5]])
    }
}

impl Socket {
    pub fn new(stream: Stream) -> Socket {
        Socket { stream: RefCell::new(stream), ahead: RefCell::default() }
    }

    /// Waits for the next frame to begin.
    pub async fn start(&self) -> Result<Start, Close> {
        loop {
            if let Some(&start) = self.ahead.borrow().first_chunk() {
                return Ok(Start(start));
            }
            self.read_ahead().await?;
        }
    }

    /// The frame that has begun, without its length. Without `memory` it must be a small one.
    pub async fn frame(
        &self,
        start: Start,
        mut memory: Option<&mut Reservation>,
        step_limit: Duration,
    ) -> Result<Bytes, Close> {
        let (length, mut frame) = (start.length(), Vec::new());
        self.ahead.borrow_mut().drain(..4);
        while frame.len() < length {
            let covered = match &mut memory {
                Some(memory) => memory.cover(frame.len() + 1, BodySize::Exactly(length)).await,
                None => length,
            };
            frame.reserve_exact(covered - frame.len());
            let goal = covered.min(frame.len() + STEP_BYTES);
            let late = || Close::Because("its request arrives too slowly (kafka.body_timeout_ms)".into());
            timeout(step_limit, self.fill(&mut frame, goal)).await.ok_or_else(late)??;
        }
        if let Some(memory) = memory {
            memory.shrink_to(length);
        }
        Ok(frame.into())
    }

    /// Ends if the client is seen to close the connection. What it sends meanwhile is kept.
    pub async fn closed(&self) {
        while self.ahead.borrow().len() < AHEAD_BYTES {
            if self.read_ahead().await.is_err() {
                return;
            }
        }
        pending().await
    }

    pub fn poll_write(&self, task: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.stream.borrow_mut().poll_write_parts(task, parts)
    }

    pub fn poll_flush(&self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.borrow_mut().poll_sent(task)
    }

    async fn fill(&self, frame: &mut Vec<u8>, goal: usize) -> Result<(), Close> {
        let early = self.ahead.borrow().len().min(goal - frame.len());
        frame.extend_from_slice(self.ahead.borrow_mut().drain(..early).as_slice());
        while frame.len() < goal {
            let most = goal - frame.len();
            if poll_fn(|task| self.stream.borrow_mut().poll_append(task, frame, most)).await? == 0 {
                return Err(Close::Quietly);
            }
        }
        Ok(())
    }

    async fn read_ahead(&self) -> Result<(), Close> {
        let most = AHEAD_BYTES - self.ahead.borrow().len();
        match poll_fn(|task| self.stream.borrow_mut().poll_append(task, &mut self.ahead.borrow_mut(), most)).await? {
            0 => Err(Close::Quietly),
            _ => Ok(()),
        }
    }
}
