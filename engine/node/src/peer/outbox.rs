//! The frames that wait for one lane of one peer. When it is full, new frames are dropped.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::frame::{Encoder, MAX_FRAME_BYTES};

/// What a frame is charged beside its bytes, so that empty ones are bounded too.
const OVERHEAD_BYTES: usize = 128;
/// About how much is handed to the stream at once.
const WRITE_BYTES: usize = 1 << 20;

pub(super) struct Outbox {
    limit_bytes: usize,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    frames: VecDeque<Waiting>,
    bytes: usize,
    writer: Option<Waker>,
}

struct Waiting {
    parts: Vec<Bytes>,
    bytes: usize,
    since: Instant,
}

impl State {
    fn pop_if(&mut self, condition: impl FnOnce(&mut Waiting) -> bool) -> Option<Waiting> {
        let frame = self.frames.pop_front_if(condition)?;
        self.bytes -= frame.bytes;
        Some(frame)
    }
}

impl Outbox {
    pub(super) fn new(limit_bytes: usize) -> Outbox {
        Outbox { limit_bytes, state: RefCell::default() }
    }

    /// Whether the frame was taken. One may pass the limit, so that a frame larger than it can still be sent.
    pub(super) fn push(&self, parts: Vec<Bytes>) -> bool {
        let mut state = self.state.borrow_mut();
        let bytes = parts.iter().map(Bytes::len).sum::<usize>() + OVERHEAD_BYTES;
        if state.bytes >= self.limit_bytes || bytes > MAX_FRAME_BYTES {
            return false;
        }
        state.bytes += bytes;
        state.frames.push_back(Waiting { parts, bytes, since: Instant::now() });
        state.writer.take().into_iter().for_each(Waker::wake);
        true
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.borrow().frames.is_empty()
    }

    pub(super) fn drop_older_than(&self, age: Duration) {
        while self.state.borrow_mut().pop_if(|frame| frame.since.elapsed() > age).is_some() {}
    }

    /// Ends once a frame waits. For one task at a time.
    pub(super) async fn filled(&self) {
        poll_fn(|context| {
            if !self.is_empty() {
                return Poll::Ready(());
            }
            self.state.borrow_mut().writer = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// The oldest frames, as chunks for the stream.
    pub(super) fn take(&self, encoder: &mut Encoder) -> Vec<Bytes> {
        let (mut state, mut taken_bytes) = (self.state.borrow_mut(), 0);
        while let Some(frame) = state.pop_if(|_| taken_bytes < WRITE_BYTES) {
            taken_bytes += frame.bytes;
            encoder.push(frame.parts);
        }
        encoder.take()
    }
}
