//! Frames on their way out. Small fields are gathered into one buffer; large payloads are shared, not copied.

use bytes::{BufMut, Bytes, BytesMut};

use crate::Header;

/// Below this, a copy costs less than a chunk of its own, and keeps no larger buffer alive.
const SHARE_FROM_BYTES: usize = 2048;

/// Encoded frames, in order.
#[derive(Default)]
pub struct Outbox {
    chunks: Vec<Bytes>,
    small: BytesMut,
    bytes: usize,
}

impl Outbox {
    /// The bytes that wait.
    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Everything that waits, as chunks to write one after another.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.cut();
        self.bytes = 0;
        std::mem::take(&mut self.chunks)
    }

    /// Adds one frame: the fields that `fields` writes, then `payload`.
    pub(crate) fn frame(&mut self, kind: u8, payload: &Bytes, fields: impl FnOnce(&mut BytesMut)) {
        let start = self.small.len();
        self.small.reserve(512);
        self.small.put_bytes(0, Header::BYTES);
        fields(&mut self.small);
        let length = self.small.len() - start - Header::BYTES + payload.len();
        self.small[start..][..Header::BYTES].copy_from_slice(&Header { kind, length }.encode());
        self.bytes += Header::BYTES + length;
        if payload.len() < SHARE_FROM_BYTES {
            self.small.put_slice(payload);
        } else {
            self.cut();
            self.chunks.push(payload.clone());
        }
    }

    fn cut(&mut self) {
        if !self.small.is_empty() {
            self.chunks.push(self.small.split().freeze());
        }
    }
}
