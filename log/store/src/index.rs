//! A segment's sparse index: points in order of entry index, offset, time and position, all at once.
//!
//! The open segment's points are in memory, in the form that a sealed segment's file has, so one search serves both.

use bytes::{Buf, BufMut, Bytes};
use weirline_record::Offset;

use crate::files;
use crate::format::{Record, VERSION};

/// The bytes of segment between two points, and so the most that a read passes over.
pub(crate) const SPACING_BYTES: u64 = 64 << 10;
const POINT_BYTES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Point {
    pub index: u64,
    pub offset: Offset,
    /// No event before this point in the segment is newer.
    pub newest_before_ms: u64,
    pub position: u64,
}

fn decode(point: &[u8; POINT_BYTES]) -> Point {
    let mut fields = &point[..];
    Point {
        index: fields.get_u64_le(),
        offset: Offset(fields.get_u64_le()),
        newest_before_ms: fields.get_u64_le(),
        position: fields.get_u64_le(),
    }
}

/// The last point that is `before`, and the first that is not.
pub(crate) fn search(points: &[u8], before: impl Fn(Point) -> bool) -> (Option<Point>, Option<Point>) {
    let (points, _) = points.as_chunks();
    let split = points.partition_point(|point| before(decode(point)));
    (points[..split].last().map(decode), points.get(split).map(decode))
}

/// An index that is being built.
#[derive(Clone, Debug, Default)]
pub(crate) struct Points {
    encoded: Vec<u8>,
    due_at: u64,
}

impl Points {
    pub fn as_bytes(&self) -> &[u8] {
        &self.encoded
    }

    pub fn add(&mut self, record: &Record, position: u64, newest_before_ms: u64) {
        if position >= self.due_at {
            for field in [record.index, record.offset.0, newest_before_ms, position] {
                self.encoded.put_u64_le(field);
            }
            self.due_at = position + SPACING_BYTES;
        }
    }

    /// Forgets the points after the entry at `index`. The next entry gets one, so that reads skip what was replaced.
    pub fn truncate(&mut self, index: u64) {
        let kept = self.encoded.as_chunks().0.partition_point(|point| decode(point).index <= index);
        self.encoded.truncate(kept * POINT_BYTES);
        self.due_at = 0;
    }

    /// The index file of the segment with this salt and size.
    pub fn to_file(&self, salt: u64, segment_bytes: u64) -> Bytes {
        files::frame(VERSION, &[&salt.to_le_bytes(), &segment_bytes.to_le_bytes(), &self.encoded])
    }
}

/// The points in an index file, if it is sound and belongs to the segment with this salt and size.
pub(crate) fn from_file(file: &Bytes, salt: u64, segment_bytes: u64) -> Option<Bytes> {
    let (version, mut content) = files::unframe(file)?;
    let fits = version == VERSION && content.try_get_u64_le() == Ok(salt);
    (fits && content.try_get_u64_le() == Ok(segment_bytes)).then_some(content)
}
