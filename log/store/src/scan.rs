//! Reading a segment record by record, in large reads. After bad bytes it finds the next valid header and goes on.

use std::io;
use std::rc::Rc;

use bytes::Bytes;

use crate::format::{
    self, BLOCK, Place, RECORD_HEADER_BYTES, Record, TRAILER_BYTES, Trailer, WRITE_HEADER_BYTES, WriteHeader,
};
use crate::{BLOCK_BYTES, DiskFile};

/// The size of a read when a whole segment is passed over.
pub(crate) const SWEEP_BYTES: usize = 4 << 20;
pub(crate) const EIO: i32 = 5;

/// Reads, with filler in place of blocks that the device cannot read, so that they count as damage and can be repaired.
pub(crate) async fn read_what_is_left(file: &dyn DiskFile, position: u64, length: usize) -> io::Result<Bytes> {
    match file.read(position, length).await {
        Err(error) if error.raw_os_error() == Some(EIO) => {}
        other => return other,
    }
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let at = position + bytes.len() as u64;
        let piece = (BLOCK_BYTES - (at % BLOCK) as usize).min(length - bytes.len());
        match file.read(at, piece).await {
            Ok(read) if read.is_empty() => break,
            Ok(read) => bytes.extend_from_slice(&read),
            Err(error) if error.raw_os_error() == Some(EIO) => bytes.resize(bytes.len() + piece, 0xFF),
            Err(error) => return Err(error),
        }
    }
    Ok(bytes.into())
}

/// The part of a file that was read last. A missing file reads as an empty one.
pub(crate) struct Window {
    file: Option<Rc<dyn DiskFile>>,
    start: u64,
    bytes: Bytes,
    end: u64,
    ahead_bytes: usize,
    strict: bool,
}

impl Window {
    /// A window that reads nothing past `end`, and `ahead_bytes` at a time.
    pub fn new(file: Option<Rc<dyn DiskFile>>, end: u64, ahead_bytes: usize) -> Window {
        Window { file, start: 0, bytes: Bytes::new(), end, ahead_bytes, strict: false }
    }

    /// Makes every read error an error: what recovery could not read, it must not cut.
    pub fn strict(self) -> Window {
        Window { strict: true, ..self }
    }

    /// At least `length` bytes from `position`, unless the window ends first.
    pub async fn at_least(&mut self, position: u64, length: usize) -> io::Result<&[u8]> {
        let Some(file) = self.file.as_ref().filter(|_| position < self.end) else { return Ok(&[]) };
        let wanted_end = self.end.min(position + length as u64);
        if position < self.start || wanted_end > self.start + self.bytes.len() as u64 {
            let length = (self.end - position).min(length.max(self.ahead_bytes) as u64) as usize;
            self.bytes = match self.strict {
                true => file.read(position, length).await?,
                false => read_what_is_left(&**file, position, length).await?,
            };
            self.start = position;
            if self.bytes.len() < length {
                self.end = position + self.bytes.len() as u64;
            }
        }
        Ok(&self.bytes[(position - self.start) as usize..])
    }

    /// Up to `length` bytes from `position`, shared with the window.
    pub async fn take(&mut self, position: u64, length: usize) -> io::Result<Bytes> {
        let length = length.min(self.at_least(position, length).await?.len());
        if length == 0 {
            return Ok(Bytes::new());
        }
        let start = (position - self.start) as usize;
        Ok(self.bytes.slice(start..start + length))
    }

    /// The data of the record at `position`, if it passes its checksum.
    pub async fn data(&mut self, position: u64, record: &Record) -> io::Result<Option<Bytes>> {
        let gap_bytes = usize::from(record.gap_bytes);
        let length = gap_bytes + record.data_bytes as usize;
        let mut data = self.take(position + RECORD_HEADER_BYTES as u64, length).await?;
        let is_whole = data.len() == length && format::is_zero(&data.split_to(gap_bytes));
        Ok((is_whole && crc32fast::hash(&data) == record.data_checksum).then_some(data))
    }
}

pub(crate) enum Found {
    /// A valid header. Its data is not yet checked.
    Record(Record),
    Write,
    /// The zeros and the trailer that end a write.
    EndOfWrite,
    Flaw,
}

/// A place in a segment.
#[derive(Clone, Copy)]
pub(crate) struct Scanner {
    salt: u64,
    pub position: u64,
    end: u64,
    at_padding: bool,
}

impl Scanner {
    pub fn new(salt: u64, position: u64, end: u64) -> Scanner {
        Scanner { salt, position, end, at_padding: false }
    }

    /// The next thing in the segment, and its position.
    pub async fn next(&mut self, window: &mut Window) -> io::Result<Option<(u64, Found)>> {
        let (salt, position) = (self.salt, self.position);
        if position >= self.end {
            return Ok(None);
        }
        if std::mem::take(&mut self.at_padding) {
            self.position = format::padded_bytes(position);
            let zeros = (self.position - position) as usize - TRAILER_BYTES;
            let bytes = window.at_least(position, zeros + TRAILER_BYTES).await?;
            let place = Place { salt, position: position + zeros as u64 };
            let sound = match bytes.split_at_checked(zeros) {
                Some((padding, trailer)) => format::is_zero(padding) && Trailer::decode(place, trailer)?.is_some(),
                None => false,
            };
            return Ok(Some((position, if sound { Found::EndOfWrite } else { Found::Flaw })));
        }
        let place = Place { salt, position };
        let bytes = window.at_least(position, WRITE_HEADER_BYTES).await?;
        if let Some(record) = Record::decode(place, bytes)? {
            self.position += record.bytes();
            self.at_padding = record.ends_write;
            return Ok(Some((position, Found::Record(record))));
        }
        if let Some(header) = WriteHeader::decode(place, bytes)? {
            self.position += WRITE_HEADER_BYTES as u64;
            self.at_padding = header.content_bytes == WRITE_HEADER_BYTES as u64;
            return Ok(Some((position, Found::Write)));
        }
        self.position = match bytes {
            [] => self.end,
            [_, rest @ ..] => position + 1 + format::find_mark(rest).unwrap_or(rest.len()) as u64,
        };
        Ok(Some((position, Found::Flaw)))
    }
}
