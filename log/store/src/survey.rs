//! A pass over one segment that checks every byte, builds its index, and names the entries that cannot be read.
//!
//! The catalog says which index and term each entry must have, so the pass needs nothing from the bytes that are bad.

use std::io;
use std::path::Path;

use weirline_record::Offset;

use crate::catalog::Extent;
use crate::error::optional;
use crate::format::{self, BLOCK, Record};
use crate::index::Points;
use crate::names::Name;
use crate::scan::{Found, SWEEP_BYTES, Scanner, Window};
use crate::{BLOCK_BYTES, Cause, Damage, Disk};

/// A pass that can be made in steps. It holds no file and no buffer between them.
pub(crate) struct Survey {
    pub extent: Extent,
    pub points: Points,
    pub newest_ms: u64,
    /// Complete once [`Survey::is_done`].
    pub damage: Vec<Damage>,
    scanner: Scanner,
    /// The index and offset of the entry that should come next.
    expected: (u64, Offset),
    /// The first bad byte since the last good entry, and in the whole segment.
    flaw: Option<u64>,
    first_flaw: Option<u64>,
    done: bool,
}

impl Survey {
    pub fn new(extent: Extent) -> Survey {
        Survey {
            scanner: Scanner::new(extent.salt, BLOCK, extent.bytes),
            expected: (extent.start.index + 1, extent.start.offset),
            done: extent.bytes == 0,
            extent,
            points: Points::default(),
            newest_ms: 0,
            damage: Vec::new(),
            flaw: None,
            first_flaw: None,
        }
    }

    pub async fn whole(disk: &dyn Disk, directory: &Path, extent: Extent) -> io::Result<Survey> {
        let mut survey = Survey::new(extent);
        survey.step(disk, directory, u64::MAX).await?;
        Ok(survey)
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Checks about `max_bytes` more, and returns how many it was.
    pub async fn step(&mut self, disk: &dyn Disk, directory: &Path, max_bytes: u64) -> io::Result<u64> {
        if self.done {
            return Ok(0);
        }
        let path = Name::Segment(self.extent.id).within(directory);
        let file = optional(disk.open(&path).await)?;
        let cause = match &file {
            None => Cause::Missing,
            Some(file) if file.size().await? < self.extent.bytes => Cause::Truncated,
            Some(_) => Cause::Checksum,
        };
        let ahead_bytes = max_bytes.saturating_add(2 * BLOCK).min(SWEEP_BYTES as u64) as usize;
        let mut window = Window::new(file, self.extent.bytes, ahead_bytes);
        let start = self.scanner.position;
        if start == BLOCK {
            let salt = format::salt_of(self.extent.id, &window.take(0, BLOCK_BYTES).await?)?;
            if salt != Some(self.extent.salt) {
                self.first_flaw = Some(0);
            }
        }
        let gap_at = |position| Damage::at(path.clone(), position, cause);
        while self.scanner.position - start < max_bytes.max(1) {
            let Some((position, found)) = self.scanner.next(&mut window).await? else {
                self.finish(gap_at);
                break;
            };
            match found {
                Found::Record(record) if window.data(position, &record).await?.is_some() => {
                    self.take(position, &record, gap_at);
                }
                Found::Record(_) | Found::Flaw => {
                    self.flaw.get_or_insert(position);
                    self.first_flaw.get_or_insert(position);
                }
                Found::Write | Found::EndOfWrite => {}
            }
        }
        Ok(self.scanner.position - start)
    }

    fn take(&mut self, position: u64, record: &Record, gap_at: impl Fn(u64) -> Damage) {
        if !self.extent.holds(record) {
            return;
        }
        if record.index < self.expected.0 {
            // A truncation took these entries away and a later leader brought them back: the later copies count.
            self.points.truncate(record.index - 1);
            self.damage.retain(|gap| gap.entries.start < record.index);
            if let Some(gap) = self.damage.last_mut().filter(|gap| gap.entries.end > record.index) {
                (gap.entries.end, gap.offsets.end) = (record.index, record.offset);
            }
        }
        self.expect((record.index, record.offset), position, gap_at);
        self.points.add(record, position, self.newest_ms);
        self.newest_ms = self.newest_ms.max(record.event_time_ms());
        self.expected = (record.index + 1, record.end().offset);
        self.flaw = None;
    }

    fn expect(&mut self, (index, offset): (u64, Offset), position: u64, gap_at: impl Fn(u64) -> Damage) {
        if index > self.expected.0 {
            let (entries, offsets) = (self.expected.0..index, self.expected.1..offset);
            self.damage.push(Damage { entries, offsets, ..gap_at(self.flaw.unwrap_or(position)) });
        }
    }

    fn finish(&mut self, gap_at: impl Fn(u64) -> Damage) {
        self.expect((self.extent.end.index + 1, self.extent.end.offset), self.extent.bytes, &gap_at);
        if self.damage.is_empty() {
            self.damage.extend(self.first_flaw.map(gap_at));
        }
        self.done = true;
    }
}
