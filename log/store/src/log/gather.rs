//! One read in progress: what it wants next, how much more it takes, and the entries that it has found.

use std::cmp::Ordering;
use std::io;
use std::rc::Rc;

use weirline_record::Offset;

use crate::catalog::Extent;
use crate::format::BLOCK;
use crate::index::{self, SPACING_BYTES};
use crate::scan::{Found, SWEEP_BYTES, Scanner, Window};
use crate::{Damage, DiskFile, Entry, LogPosition};

/// The next entry that a read wants.
#[derive(Clone, Copy)]
pub(super) enum Cursor {
    Index(u64),
    Offset(Offset),
}

impl Cursor {
    /// Whether what it wants comes after this place.
    pub fn is_after(self, end: LogPosition) -> bool {
        match self {
            Cursor::Index(index) => index > end.index,
            Cursor::Offset(offset) => offset >= end.offset,
        }
    }

    fn is_at_or_after(self, index: u64, offset: Offset) -> bool {
        match self {
            Cursor::Index(wanted) => wanted >= index,
            Cursor::Offset(wanted) => wanted >= offset,
        }
    }

    /// Where the entry that starts at `offset` and ends at `end` lies, seen from what is wanted.
    fn compare(self, offset: Offset, end: LogPosition) -> Ordering {
        match (self.is_after(end), self.is_at_or_after(end.index, offset)) {
            (true, _) => Ordering::Less,
            (false, true) => Ordering::Equal,
            (false, false) => Ordering::Greater,
        }
    }

    pub fn is_in(self, damage: &Damage) -> bool {
        match self {
            Cursor::Index(index) => damage.entries.contains(&index),
            Cursor::Offset(offset) => damage.offsets.contains(&offset),
        }
    }
}

/// A read in progress.
pub(super) struct Gather {
    pub cursor: Cursor,
    pub through: u64,
    room_bytes: usize,
    pub entries: Vec<Entry>,
    pub done: bool,
}

impl Gather {
    pub fn new(cursor: Cursor, through: u64, max_bytes: usize) -> Gather {
        Gather { cursor, through, room_bytes: max_bytes, entries: Vec::new(), done: false }
    }

    /// Whether the read takes an entry of this size. The first may be larger than the limit.
    fn takes(&mut self, index: u64, bytes: usize) -> bool {
        self.done |= index > self.through || (!self.entries.is_empty() && cost(bytes) > self.room_bytes);
        !self.done
    }

    fn push(&mut self, entry: Entry) {
        self.cursor = match self.cursor {
            Cursor::Index(_) => Cursor::Index(entry.index + 1),
            Cursor::Offset(_) => Cursor::Offset(entry.end_offset()),
        };
        self.room_bytes = self.room_bytes.saturating_sub(cost(entry.data.len()));
        self.done = entry.index == self.through || self.room_bytes == 0;
        self.entries.push(entry);
    }

    /// Takes what it can from entries in memory.
    pub fn take_from<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>) {
        for entry in entries {
            if !self.cursor.is_after(entry.end()) && self.takes(entry.index, entry.data.len()) {
                self.push(entry.clone());
            }
            if self.done {
                break;
            }
        }
    }

    /// Where in a segment to start, and how much of it is likely to be needed.
    pub fn span(&self, points: &[u8], extent: &Extent) -> (u64, usize) {
        let (start, _) = index::search(points, |point| self.cursor.is_at_or_after(point.index, point.offset));
        let (_, end) = index::search(points, |point| point.index <= self.through);
        let start = start.map_or(BLOCK, |point| point.position);
        let to_end = end.map_or(extent.bytes, |point| point.position).saturating_sub(start) + BLOCK;
        (start, to_end.min(self.room_bytes.min(SWEEP_BYTES) as u64 + SPACING_BYTES + BLOCK) as usize)
    }

    /// Takes what it can from one segment. False if an entry that should be there is not.
    pub async fn scan(
        &mut self,
        file: Option<Rc<dyn DiskFile>>,
        extent: &Extent,
        span: (u64, usize),
    ) -> io::Result<bool> {
        let mut window = Window::new(file, extent.bytes, span.1);
        let mut scanner = Scanner::new(extent.salt, span.0, extent.bytes);
        while !self.done && !self.cursor.is_after(extent.end) {
            let Some((position, found)) = scanner.next(&mut window).await? else { return Ok(false) };
            let Found::Record(record) = found else { continue };
            if !extent.holds(&record) {
                continue;
            }
            match self.cursor.compare(record.offset, record.end()) {
                Ordering::Less => self.done = record.index >= self.through,
                Ordering::Greater => return Ok(false),
                Ordering::Equal if self.takes(record.index, record.data_bytes as usize) => {
                    let Some(data) = window.data(position, &record).await? else { return Ok(false) };
                    self.push(record.with_data(data));
                }
                Ordering::Equal => {}
            }
        }
        Ok(true)
    }
}

/// Empty entries count for something, so that a read of many is bounded too.
fn cost(data_bytes: usize) -> usize {
    data_bytes.max(1)
}
