//! A write while it fills. A payload is copied once, into its buffers, and checksummed while that copy is in the cache.
//!
//! The headers depend on where the write will lie, so they are left blank until [`PendingWrite::finish`].

use crate::catalog::Catalog;
use crate::format::{
    Place, RECORD_HEADER_BYTES, Record, TRAILER_BYTES, Trailer, WRITE_HEADER_BYTES, WriteHeader, padded_bytes,
};
use crate::pool::CHUNK_BYTES;
use crate::{Buffer, Entry, HardState, Pool};

/// A write takes no further entry past this size.
pub(crate) const MAX_WRITE_BYTES: u64 = 8 << 20;

pub(crate) struct PendingWrite {
    /// All but the last are full.
    buffers: Vec<Buffer>,
    length: usize,
    records: Vec<(u64, Record)>,
}

pub(crate) struct FinishedWrite {
    pub buffers: Vec<Buffer>,
    pub header: WriteHeader,
    pub records: Vec<(u64, Record)>,
}

impl PendingWrite {
    pub fn new(pool: &Pool) -> PendingWrite {
        let mut write = PendingWrite { buffers: Vec::new(), length: 0, records: Vec::new() };
        write.skip(pool, WRITE_HEADER_BYTES);
        write
    }

    /// The size that the write would have on disk.
    pub fn bytes(&self) -> u64 {
        padded_bytes(self.length as u64)
    }

    pub fn takes(&self, entry: &Entry, limit_bytes: u64) -> bool {
        let length = self.length + RECORD_HEADER_BYTES + entry.data.len();
        self.records.is_empty() || padded_bytes(length as u64) <= limit_bytes
    }

    pub fn push(&mut self, pool: &Pool, entry: &Entry) {
        let distance = self.length as u64;
        self.skip(pool, RECORD_HEADER_BYTES);
        let mut hasher = crc32fast::Hasher::new();
        let mut rest = &entry.data[..];
        while !rest.is_empty() {
            let buffer = self.last_with_room(pool);
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(buffer.room()));
            buffer.extend_from_slice(piece);
            hasher.update(piece);
        }
        self.length += entry.data.len();
        self.records.push((distance, Record::of(entry, hasher.finalize())));
    }

    /// Makes the write fit the end of the catalog's open segment.
    pub fn finish(mut self, pool: &Pool, catalog: &Catalog, hard_state: HardState) -> FinishedWrite {
        let mut records = std::mem::take(&mut self.records);
        if let Some((_, last)) = records.last_mut() {
            last.ends_write = true;
        }
        let header = catalog.header(&records, self.length as u64, hard_state);
        self.skip(pool, self.bytes() as usize - self.length);
        let salt = catalog.open().salt;
        let place = |distance: u64| Place { salt, position: header.synced_bytes + distance };
        self.fill(0, &header.encode(place(0)));
        for (distance, record) in &records {
            self.fill(*distance as usize, &record.encode(place(*distance)));
        }
        let trailer = Trailer { synced_bytes: header.synced_bytes, term: hard_state.term, vote: hard_state.vote };
        let distance = self.length - TRAILER_BYTES;
        self.fill(distance, &trailer.encode(place(distance as u64)));
        FinishedWrite { buffers: self.buffers, header, records }
    }

    fn last_with_room(&mut self, pool: &Pool) -> &mut Buffer {
        if self.buffers.last().is_none_or(|last| last.room() == 0) {
            self.buffers.push(pool.take());
        }
        self.buffers.last_mut().expect("one was just added")
    }

    fn skip(&mut self, pool: &Pool, mut count: usize) {
        self.length += count;
        while count > 0 {
            let buffer = self.last_with_room(pool);
            let piece = count.min(buffer.room());
            buffer.extend_with_zeros(piece);
            count -= piece;
        }
    }

    fn fill(&mut self, distance: usize, header: &[u8]) {
        let (buffer, start) = (distance / CHUNK_BYTES, distance % CHUNK_BYTES);
        let (first, second) = header.split_at(header.len().min(CHUNK_BYTES - start));
        self.buffers[buffer][start..start + first.len()].copy_from_slice(first);
        if !second.is_empty() {
            self.buffers[buffer + 1][..second.len()].copy_from_slice(second);
        }
    }
}
