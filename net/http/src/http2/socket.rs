//! The socket as h2 sees it, watched for what h2 does not tell: unfinished headers, and a client that reads nothing.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use hyper::rt::{Read, Write};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weirline_io::Stream;

use super::PREFACE;

/// h2 reads for as long as there is input, so after this much the core's other tasks get a turn.
const TURN_BYTES: usize = 128 << 10;
/// The most that is zeroed for one read.
const READ_BYTES: usize = 32 << 10;

const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

#[derive(Default)]
pub(super) struct Progress {
    /// When the headers began that have not ended yet.
    pub head_since: Cell<Option<Instant>>,
    pub write_blocked_since: Cell<Option<Instant>>,
    read_this_turn: Cell<usize>,
}

impl Progress {
    pub(super) fn begin_turn(&self) {
        self.read_this_turn.set(0);
    }
}

/// Follows the borders between frames, and reads nothing of their content.
#[derive(Default)]
struct Frames {
    header: [u8; FRAME_HEADER_BYTES],
    header_filled: usize,
    payload_left: usize,
    head_since: Option<Instant>,
}

impl Frames {
    fn pass(&mut self, mut input: &[u8], now: Instant) {
        while !input.is_empty() {
            if self.header_filled < FRAME_HEADER_BYTES {
                let (part, rest) = input.split_at(input.len().min(FRAME_HEADER_BYTES - self.header_filled));
                self.header[self.header_filled..][..part.len()].copy_from_slice(part);
                (self.header_filled, input) = (self.header_filled + part.len(), rest);
                if self.header_filled < FRAME_HEADER_BYTES {
                    return;
                }
                let [high, middle, low, kind, ..] = self.header;
                self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                if kind == HEADERS {
                    self.head_since.get_or_insert(now);
                }
            }
            let passed = input.len().min(self.payload_left);
            (self.payload_left, input) = (self.payload_left - passed, &input[passed..]);
            if self.payload_left == 0 {
                self.header_filled = 0;
                if matches!(self.header[3], HEADERS | CONTINUATION) && self.header[4] & END_HEADERS != 0 {
                    self.head_since = None;
                }
            }
        }
    }
}

pub(super) struct Socket<'a> {
    stream: &'a mut Stream,
    progress: &'a Progress,
    /// What h2 has yet to be shown of the preface, which was read to tell the protocols apart.
    preface: &'static [u8],
    frames: Frames,
}

impl<'a> Socket<'a> {
    pub(super) fn new(stream: &'a mut Stream, progress: &'a Progress) -> Socket<'a> {
        Socket { stream, progress, preface: PREFACE, frames: Frames::default() }
    }

    fn note_progress<T>(&self, poll: Poll<T>) -> Poll<T> {
        let blocked = &self.progress.write_blocked_since;
        blocked.set(poll.is_pending().then(|| blocked.get().unwrap_or_else(Instant::now)));
        poll
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Socket { stream, progress, preface, frames } = self.get_mut();
        if !preface.is_empty() {
            let (shown, rest) = preface.split_at(preface.len().min(buffer.remaining()));
            buffer.put_slice(shown);
            *preface = rest;
            return Poll::Ready(Ok(()));
        }
        if progress.read_this_turn.get() >= TURN_BYTES {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut room = hyper::rt::ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(READ_BYTES)));
        ready!(Pin::new(&mut **stream).poll_read(context, room.unfilled()))?;
        let length = room.filled().len();
        frames.pass(room.filled(), Instant::now());
        progress.head_since.set(frames.head_since);
        progress.read_this_turn.update(|read| read + length);
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut *self.stream).poll_write_vectored(context, buffers);
        self.note_progress(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut *self.stream).poll_flush(context);
        self.note_progress(poll)
    }

    /// The stream's owner closes it, once h2 is done with it.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_open_from_their_first_frame_to_the_end_of_their_last_however_the_input_is_cut() {
        let frame =
            |kind, flags, length: u8| [&[0, 0, length, kind, flags, 0, 0, 0, 1][..], &vec![1; length.into()]].concat();
        let input =
            [frame(0, END_HEADERS, 12), frame(HEADERS, 0, 3), frame(CONTINUATION, END_HEADERS, 2), frame(4, 0, 0)];
        let (input, open) = (input.concat(), 21 + 9..21 + 12 + 11);
        for step in 1..=input.len() {
            let (mut frames, mut passed) = (Frames::default(), 0);
            for part in input.chunks(step) {
                frames.pass(part, Instant::now());
                passed += part.len();
                assert_eq!(frames.head_since.is_some(), open.contains(&passed), "{passed} bytes, by {step}");
            }
        }
    }
}
