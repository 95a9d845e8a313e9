//! The receiving half. Records are opened where the kernel put them, and no byte is given out before its tag is checked.

use std::future::poll_fn;
use std::io::{self, Read};
use std::ops::Range;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use rustls::{AlertDescription, Error};
use weirline_store::Buffer;

use super::record::{ALERT, DATA, HANDSHAKE, HEADER_BYTES, KEY_UPDATE, Key, Session, body_bytes};
use super::{BUFFER_BYTES, closed, invalid};
use crate::readiness::Readiness;
use crate::yield_if_needed;

/// After an error it must be dropped.
pub struct TlsReader {
    readable: Readiness,
    session: Rc<Session>,
    key: Key,
    /// Only its spare room is used. It goes back to the pool whenever it is empty.
    buffer: Option<Buffer>,
    /// What is opened and not yet consumed, and what has come and is not yet opened.
    plain: Range<usize>,
    sealed: Range<usize>,
    /// The last read took all there was, so another would only be told to wait.
    is_drained: bool,
}

impl TlsReader {
    pub(super) fn new(readable: Readiness, session: Rc<Session>, key: Key) -> TlsReader {
        TlsReader { readable, session, key, buffer: None, plain: 0..0, sealed: 0..0, is_drained: false }
    }

    /// The next bytes, at least one, until they are [consumed](TlsReader::consume). The end of the connection is an error.
    pub async fn peek(&mut self) -> io::Result<&[u8]> {
        while self.plain.is_empty() {
            if !self.open_record()? {
                self.make_room();
                yield_if_needed().await;
                poll_fn(|context| self.poll_receive(context)).await?;
            }
        }
        Ok(&self.buffer.as_mut().expect("a record is in the buffer").spare_mut()[self.plain.clone()])
    }

    pub fn consume(&mut self, bytes: usize) {
        assert!(bytes <= self.plain.len(), "only what was seen is consumed");
        self.plain.start += bytes;
    }

    pub async fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (mut array, mut filled) = ([0; N], 0);
        while filled < N {
            let taken = self.peek().await?.read(&mut array[filled..])?;
            self.consume(taken);
            filled += taken;
        }
        Ok(array)
    }

    /// False if no whole record has come.
    fn open_record(&mut self) -> io::Result<bool> {
        let Some(buffer) = &mut self.buffer else { return Ok(false) };
        let sealed = &mut buffer.spare_mut()[self.sealed.clone()];
        let Some(&header) = sealed.first_chunk() else { return Ok(false) };
        let Some(record) = sealed.get_mut(..HEADER_BYTES + body_bytes(header)?) else { return Ok(false) };
        let (kind, length) = self.key.open(record)?;
        let start = self.sealed.start + HEADER_BYTES;
        self.sealed.start += record.len();
        match (kind, &record[HEADER_BYTES..][..length]) {
            (DATA, _) => self.plain = start..start + length,
            (HANDSHAKE, [message @ .., is_asked @ (0 | 1)]) if message == KEY_UPDATE => {
                self.session.owes_update.update(|owes| owes || *is_asked == 1);
                self.key = self.session.next_receiving_key()?;
            }
            (ALERT, &[_, description]) => {
                return Err(match AlertDescription::from(description) {
                    AlertDescription::CloseNotify => closed(),
                    alert => invalid(Error::AlertReceived(alert)),
                });
            }
            _ => return Err(invalid("it sent a TLS message that is not expected")),
        }
        Ok(true)
    }

    fn make_room(&mut self) {
        match &mut self.buffer {
            Some(buffer) if !self.sealed.is_empty() => buffer.spare_mut().copy_within(self.sealed.clone(), 0),
            _ => self.buffer = None,
        }
        self.sealed = 0..self.sealed.len();
    }

    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_drained {
            ready!(self.readable.poll_ready(context))?;
            self.is_drained = false;
        }
        let received = self.readable.poll_io(context, || {
            let buffer = self.buffer.get_or_insert_with(|| Buffer::with_capacity(BUFFER_BYTES));
            (&self.session.socket).read(&mut buffer.spare_mut()[self.sealed.end..])
        });
        match received? {
            Poll::Ready(0) => Poll::Ready(Err(closed())),
            Poll::Ready(bytes) => {
                self.sealed.end += bytes;
                self.is_drained = self.sealed.end < BUFFER_BYTES;
                Poll::Ready(Ok(()))
            }
            Poll::Pending => {
                self.buffer.take_if(|_| self.sealed.is_empty());
                Poll::Pending
            }
        }
    }
}
