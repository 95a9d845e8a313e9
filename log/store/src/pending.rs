//! A write while it fills, and its bytes once its place is known.
//!
//! Small entries are copied next to their headers. A large entry's data starts on a block in the file, so if it does in
//! memory too, the device reads it from where it is, and only its last, partial block is copied.

use bytes::Bytes;

use crate::catalog::Catalog;
use crate::format::{
    Place, RECORD_HEADER_BYTES, Record, TRAILER_BYTES, Trailer, WRITE_HEADER_BYTES, WriteHeader, padded_bytes,
};
use crate::{ALIGNED_ENTRY_BYTES, BLOCK_BYTES, Buffer, Entry, HardState};

/// A write takes no further entry past this size.
pub(crate) const MAX_WRITE_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub(crate) struct PendingWrite {
    /// See [`crate::Options::aligns_large_entries`].
    aligns: bool,
    /// The header and the records.
    length: usize,
    /// Each has its checksum.
    entries: Vec<Entry>,
}

pub(crate) struct FinishedWrite {
    pub parts: Vec<Bytes>,
    pub header: WriteHeader,
    pub records: Vec<(u64, Record)>,
}

impl PendingWrite {
    pub fn new(aligns: bool) -> PendingWrite {
        PendingWrite { aligns, length: WRITE_HEADER_BYTES, entries: Vec::new() }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The header and the records.
    pub fn content_bytes(&self) -> usize {
        self.length
    }

    /// The size that the write would have on disk.
    pub fn bytes(&self) -> u64 {
        padded_bytes(self.length as u64)
    }

    pub fn takes(&self, entry: &Entry, limit_bytes: u64) -> bool {
        let length = self.length_with(entry);
        self.entries.is_empty() || padded_bytes(length as u64) <= limit_bytes
    }

    fn length_with(&self, entry: &Entry) -> usize {
        self.length + RECORD_HEADER_BYTES + self.gap_before(self.length, entry) + entry.data.len()
    }

    fn gap_before(&self, distance: usize, entry: &Entry) -> usize {
        let start = distance + RECORD_HEADER_BYTES;
        let is_aligned = self.aligns && entry.data.len() >= ALIGNED_ENTRY_BYTES;
        if is_aligned { start.next_multiple_of(BLOCK_BYTES) - start } else { 0 }
    }

    pub fn push(&mut self, entry: Entry) {
        self.length = self.length_with(&entry);
        self.entries.push(Entry { checksum: Some(entry.checksum()), ..entry });
    }

    /// Makes the write fit the end of the catalog's open segment.
    pub fn finish(&self, catalog: &Catalog, hard_state: HardState) -> FinishedWrite {
        let (total_bytes, mut length) = (self.bytes() as usize, WRITE_HEADER_BYTES);
        let mut records = Vec::with_capacity(self.entries.len());
        for entry in &self.entries {
            let record = Record { gap_bytes: self.gap_before(length, entry) as u16, ..Record::of(entry) };
            records.push((length as u64, record));
            length += record.bytes() as usize;
        }
        if let Some((_, last)) = records.last_mut() {
            last.ends_write = true;
        }
        let header = catalog.header(&records, length as u64, hard_state);
        let salt = catalog.open().salt;
        let place = |distance: u64| Place { salt, position: header.synced_bytes + distance };

        let entries = || records.iter().zip(self.entries.iter().map(|entry| &entry.data));
        let shared_bytes: usize = entries().map(|(placed, data)| uncopied_bytes(placed, data)).sum();
        let (mut copied, mut shared) = (Buffer::with_capacity(total_bytes - shared_bytes), Vec::new());
        copied.extend_from_slice(&header.encode(place(0)));
        for (placed @ (distance, record), data) in entries() {
            copied.extend_from_slice(&record.encode(place(*distance)));
            copied.extend_with_zeros(record.gap_bytes.into());
            let uncopied = uncopied_bytes(placed, data);
            if uncopied > 0 {
                shared.push((copied.len(), data.slice(..uncopied)));
            }
            copied.extend_from_slice(&data[uncopied..]);
        }
        copied.extend_with_zeros(total_bytes - length - TRAILER_BYTES);
        let trailer = Trailer { synced_bytes: header.synced_bytes, term: hard_state.term, vote: hard_state.vote };
        copied.extend_from_slice(&trailer.encode(place((total_bytes - TRAILER_BYTES) as u64)));
        FinishedWrite { parts: interleave(copied.freeze(), shared), header, records }
    }
}

/// How much of a record's data the device can read from where it is.
fn uncopied_bytes((distance, record): &(u64, Record), data: &Bytes) -> usize {
    let starts = [(distance + record.data_distance()) as usize, data.as_ptr().addr()];
    let is_aligned = data.len() >= ALIGNED_ENTRY_BYTES && starts.iter().all(|start| start.is_multiple_of(BLOCK_BYTES));
    if is_aligned { data.len() / BLOCK_BYTES * BLOCK_BYTES } else { 0 }
}

/// `copied`, with each of `shared` put in at its position in that.
fn interleave(copied: Bytes, shared: Vec<(usize, Bytes)>) -> Vec<Bytes> {
    let (mut parts, mut start) = (Vec::with_capacity(2 * shared.len() + 1), 0);
    for (position, data) in shared {
        parts.extend([copied.slice(start..position), data]);
        start = position;
    }
    parts.push(copied.slice(start..));
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Spare;
    use crate::names::SegmentId;

    #[test]
    fn large_aligned_data_is_written_from_where_it_is() {
        let data = Buffer::padded(&[7; 50_000]).freeze().slice(..50_000);
        let catalog = Catalog::new(Default::default(), Spare { id: SegmentId { number: 1, revision: 0 }, salt: 1 });
        let mut write = PendingWrite::new(true);
        (1..=2).for_each(|index| write.push(Entry { index, data: data.clone(), ..Entry::default() }));
        let parts = write.finish(&catalog, HardState::default()).parts;
        let found = Vec::from_iter(parts.iter().map(|part| (part.as_ptr() == data.as_ptr(), part.len() / BLOCK_BYTES)));
        assert_eq!(found, [(false, 1), (true, 12), (false, 1), (true, 12), (false, 1)]);
    }
}
