//! The sending half. Bytes are copied once, into the place where their record is sealed and from which it is sent.

use std::future::poll_fn;
use std::io::{self, Write};
use std::rc::Rc;

use weirline_store::Buffer;

use super::BUFFER_BYTES;
use super::record::{DATA, HANDSHAKE, HEADER_BYTES, KEY_UPDATE, Key, MAX_CONTENT_BYTES, Session, TRAILER_BYTES};
use crate::readiness::Readiness;
use crate::yield_if_needed;

/// A full record, and one that announces a key before it.
const ROOM_BYTES: usize = 2 * (HEADER_BYTES + TRAILER_BYTES) + KEY_UPDATE.len() + 1 + MAX_CONTENT_BYTES;

/// After an error, or a call that was not awaited to its end, it must be dropped.
pub struct TlsWriter {
    writable: Readiness,
    session: Rc<Session>,
    key: Key,
    /// It is filled with sealed records, and the open one is in its spare room. A flush gives it back to the pool.
    buffer: Option<Buffer>,
    open_bytes: usize,
}

impl TlsWriter {
    pub(super) fn new(writable: Readiness, session: Rc<Session>, key: Key) -> TlsWriter {
        TlsWriter { writable, session, key, buffer: None, open_bytes: 0 }
    }

    /// Gathers `bytes`, and sends only what does not fit. The rest waits for a [flush](TlsWriter::flush).
    pub async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.open_bytes == 0 {
                self.start_record().await?;
            }
            let (taken, rest) = bytes.split_at(bytes.len().min(MAX_CONTENT_BYTES - self.open_bytes));
            self.add(taken);
            bytes = rest;
            if self.open_bytes == MAX_CONTENT_BYTES {
                self.seal(DATA)?;
            }
        }
        Ok(())
    }

    /// Ends once the kernel has everything.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.seal(DATA)?;
        let Some(buffer) = self.buffer.take() else { return Ok(()) };
        let mut unsent = &buffer[..];
        while !unsent.is_empty() {
            let send = || (&self.session.socket).write(unsent);
            unsent = &unsent[poll_fn(|context| self.writable.poll_io(context, send)).await?..];
        }
        Ok(())
    }

    async fn start_record(&mut self) -> io::Result<()> {
        if self.buffer.as_ref().is_some_and(|buffer| buffer.room() < ROOM_BYTES) {
            self.flush().await?;
            yield_if_needed().await;
        }
        if self.session.owes_update.take() || self.key.is_worn() {
            self.add(&KEY_UPDATE);
            self.add(&[0]);
            self.seal(HANDSHAKE)?;
            self.key = self.session.next_sending_key()?;
        }
        Ok(())
    }

    fn add(&mut self, bytes: &[u8]) {
        let buffer = self.buffer.get_or_insert_with(|| Buffer::with_capacity(BUFFER_BYTES));
        buffer.spare_mut()[HEADER_BYTES + self.open_bytes..][..bytes.len()].copy_from_slice(bytes);
        self.open_bytes += bytes.len();
    }

    fn seal(&mut self, kind: u8) -> io::Result<()> {
        let Some(buffer) = self.buffer.as_mut().filter(|_| self.open_bytes > 0) else { return Ok(()) };
        let record_bytes = HEADER_BYTES + std::mem::take(&mut self.open_bytes) + TRAILER_BYTES;
        self.key.seal(&mut buffer.spare_mut()[..record_bytes], kind)?;
        buffer.advance(record_bytes);
        Ok(())
    }
}
