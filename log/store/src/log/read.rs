//! Reading by index, by offset and by time. Every entry that is returned has just passed its checksums.
//!
//! An entry that is not where the index says leads to one survey of its segment, which tells a bad index from damage.

use std::cmp::Ordering;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use weirline_record::Offset;

use super::{Log, State};
use crate::catalog::Extent;
use crate::error::optional;
use crate::format::BLOCK;
use crate::index::{self, Point, SPACING_BYTES};
use crate::names::Name;
use crate::scan::{Found, SWEEP_BYTES, Scanner, Window};
use crate::survey::Survey;
use crate::{Checkpoint, Damage, DiskFile, Entry, OpenError, ReadError, Tip, inspect};

/// The next entry that a read wants.
#[derive(Clone, Copy)]
pub(super) enum Cursor {
    Index(u64),
    Offset(Offset),
}

impl Cursor {
    /// Whether what it wants comes after this place.
    fn is_after(self, tip: Tip) -> bool {
        match self {
            Cursor::Index(index) => index > tip.index,
            Cursor::Offset(offset) => offset >= tip.offset,
        }
    }

    fn is_at_or_after(self, index: u64, offset: Offset) -> bool {
        match self {
            Cursor::Index(wanted) => wanted >= index,
            Cursor::Offset(wanted) => wanted >= offset,
        }
    }

    /// Where the entry that starts at `offset` and ends at `tip` lies, seen from what is wanted.
    fn compare(self, offset: Offset, tip: Tip) -> Ordering {
        match (self.is_after(tip), self.is_at_or_after(tip.index, offset)) {
            (true, _) => Ordering::Less,
            (false, true) => Ordering::Equal,
            (false, false) => Ordering::Greater,
        }
    }

    fn is_in(self, damage: &Damage) -> bool {
        match self {
            Cursor::Index(index) => damage.entries.contains(&index),
            Cursor::Offset(offset) => damage.offsets.contains(&offset),
        }
    }
}

/// A read in progress.
pub(super) struct Gather {
    cursor: Cursor,
    through: u64,
    room_bytes: usize,
    pub entries: Vec<Entry>,
    done: bool,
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
            match self.cursor.compare(record.offset, record.tip()) {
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

impl State {
    fn synced_tip(&self) -> Tip {
        let first = self.unsynced.front().and_then(|(_, first)| self.history.before(first.index, first.offset));
        first.unwrap_or(self.history.tip())
    }

    /// A segment without the entries that an unsynced truncation has replaced.
    fn readable(&self, at: usize) -> Extent {
        let extent = self.catalog.extent(at);
        Extent { end: std::cmp::min_by_key(extent.end, self.synced_tip(), |tip| tip.index), ..extent }
    }
    /// The segment that holds what the read wants next, or `None` once it has been served from memory.
    fn locate(&self, gather: &mut Gather) -> Result<Option<Extent>, ReadError> {
        let (cursor, catalog) = (gather.cursor, &self.catalog);
        if !cursor.is_after(catalog.base()) {
            return Err(ReadError::BelowStart(catalog.base()));
        }
        let synced = self.synced_tip();
        if cursor.is_after(synced) {
            let first = self.unsynced.partition_point(|(_, entry)| cursor.is_after(entry.tip()));
            for (_, entry) in self.unsynced.range(first..) {
                if !gather.cursor.is_after(entry.tip()) && gather.takes(entry.index, entry.data.len()) {
                    gather.push(entry.clone());
                }
                if gather.done {
                    break;
                }
            }
            return Ok(None);
        }
        let at = catalog.segments.partition_point(|segment| cursor.is_after(segment.start)) - 1;
        let extent = self.readable(at);
        if extent.start.index >= gather.through {
            return Ok(None);
        }
        if let Some(damage) = catalog.segments[at].damage.iter().find(|damage| cursor.is_in(damage)) {
            return if damage.entries.start > gather.through {
                Ok(None)
            } else {
                Err(ReadError::Damaged(damage.clone()))
            };
        }
        Ok(Some(extent))
    }
}

impl Log {
    /// The entries with these indexes, synced or not, up to `max_bytes` of data but at least one. It ends early at the
    /// log's tip or at damage; damage is an error only when it is the first entry.
    pub async fn read(&self, indexes: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        self.gather(Cursor::Index(indexes.start), indexes.end - 1, max_bytes).await
    }

    /// As [`Log::read`], for the entries that have events: from the one that holds `from`, up to `through_index`.
    pub async fn read_from(&self, from: Offset, through_index: u64, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        self.gather(Cursor::Offset(from), through_index, max_bytes).await
    }

    async fn gather(&self, cursor: Cursor, through: u64, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        loop {
            let mut gather = Gather::new(cursor, through, max_bytes);
            let result = self.fill(&mut gather).await;
            let Some(last) = gather.entries.last() else { return result.map(|()| Vec::new()) };
            // A truncation during the read may have replaced some of what it found.
            let state = self.state();
            let stands =
                |entry: &Entry| entry.index < state.catalog.base().index || state.term(entry.index) == Some(entry.term);
            if stands(last) && gather.entries.iter().all(stands) {
                return Ok(gather.entries);
            }
        }
    }

    async fn fill(&self, gather: &mut Gather) -> Result<(), ReadError> {
        let mut surveyed = None;
        while !gather.done {
            let Some(extent) = self.state().locate(gather)? else { break };
            if let Some(span) = self.with_points(&extent, |points| gather.span(points, &extent)).await?
                && gather.scan(self.file_to_read(&extent).await?, &extent, span).await?
            {
                continue;
            }
            if surveyed.replace((extent.id, extent.truncations)) == Some((extent.id, extent.truncations)) {
                let path = self.path(Name::Segment(extent.id));
                return Err(io::Error::other(format!("{} reads differently each time", path.display())).into());
            }
            self.survey_after_miss(&extent, gather.cursor).await?;
        }
        Ok(())
    }

    async fn survey_after_miss(&self, extent: &Extent, cursor: Cursor) -> io::Result<()> {
        let _surveying = self.0.surveying.lock().await;
        let current = {
            let catalog = &self.state().catalog;
            let is_known = |at: &usize| catalog.segments[*at].damage.iter().any(|damage| cursor.is_in(damage));
            catalog.find(extent.id).filter(|at| !is_known(at)).map(|at| catalog.extent(at))
        };
        if let Some(extent) = current {
            self.take_in(Survey::whole(self.disk(), &self.0.directory, extent).await?, true);
        }
        Ok(())
    }

    /// Records what a survey found, as far as it is still true.
    pub(super) fn take_in(&self, survey: Survey, replaces_index: bool) {
        let state = &mut *self.state_mut();
        let Some(at) = state.catalog.find(survey.extent.id) else { return };
        if !survey.extent.sealed && survey.extent.truncations != state.catalog.truncations {
            return;
        }
        let end = state.catalog.end_of(at);
        let segment = &mut state.catalog.segments[at];
        // Damage in what was written after the survey began is not its to clear.
        segment.damage.retain(|damage| !survey.extent.sealed && damage.entries.start > survey.extent.end.index);
        segment.damage.splice(..0, survey.damage);
        if survey.extent.sealed {
            if replaces_index {
                segment.points = Some(Rc::new(survey.points));
            }
            if end != survey.extent.end {
                segment.truncate(end);
            }
        }
    }

    /// Searches a segment's index. `None` if it has no sound one.
    async fn with_points<T>(&self, extent: &Extent, search: impl FnOnce(&[u8]) -> T) -> io::Result<Option<T>> {
        let in_memory = {
            let catalog = &self.state().catalog;
            let Some(at) = catalog.find(extent.id) else { return Ok(None) };
            catalog.segments[at].points.clone()
        };
        if let Some(points) = in_memory {
            return Ok(Some(search(points.as_bytes())));
        }
        let (pool, key) = (&self.0.options.pool, self.0.key);
        let mut points = pool.with_reader(key, extent.id, |reader| reader.points.clone());
        if points.is_none() {
            let mapped = optional(self.disk().map(&self.path(Name::Index(extent.id))).await)?;
            points = mapped.and_then(|file| index::from_file(&file, extent.salt, extent.bytes));
            if self.state().catalog.find(extent.id).is_some() {
                pool.with_reader(key, extent.id, |reader| reader.points = points.clone());
            }
        }
        Ok(points.map(|points| search(&points)))
    }

    async fn file_to_read(&self, extent: &Extent) -> io::Result<Option<Rc<dyn DiskFile>>> {
        let (pool, key) = (&self.0.options.pool, self.0.key);
        let known = {
            let state = self.state();
            let writer = state.open_file.as_ref().filter(|_| state.catalog.open().id == extent.id);
            writer
                .map(|open| open.file.clone())
                .or_else(|| pool.with_reader(key, extent.id, |reader| reader.file.clone()))
        };
        if known.is_some() {
            return Ok(known);
        }
        let file = optional(self.disk().open(&self.path(Name::Segment(extent.id))).await)?;
        if self.state().catalog.find(extent.id).is_some() {
            pool.with_reader(key, extent.id, |reader| reader.file = file.clone());
        }
        Ok(file)
    }

    /// The offset of the first retained event stored at or after `time_ms`, or the log's end if there is none.
    pub async fn offset_at_time(&self, time_ms: u64) -> Result<Offset, ReadError> {
        let mut from = Offset(0);
        loop {
            let candidate = {
                let state = self.state();
                let (catalog, synced) = (&state.catalog, state.synced_tip());
                from = from.max(catalog.base().offset);
                let may_hold = |at: &usize| {
                    catalog.segments[*at].newest_ms >= time_ms && catalog.end_of(*at).offset.min(synced.offset) > from
                };
                (0..catalog.segments.len()).find(may_hold).map(|at| state.readable(at))
            };
            let Some(extent) = candidate else { break };
            let is_early = |point: Point| point.newest_before_ms < time_ms;
            let point = self.with_points(&extent, |points| index::search(points, is_early).0).await?.flatten();
            from = from.max(point.map_or(extent.start.offset, |point| point.offset).min(extent.end.offset));
            let entries = match self.read_from(from, u64::MAX, 2 * SPACING_BYTES as usize).await {
                Err(ReadError::BelowStart(_)) => continue,
                other => other?,
            };
            match (entries.iter().find(|entry| entry.timestamp_ms >= time_ms), entries.last()) {
                (Some(found), _) => return Ok(found.offset),
                (None, Some(last)) => from = last.end_offset(),
                (None, None) => break,
            }
        }
        let state = self.state();
        let found = state.unsynced.iter().find(|(_, entry)| entry.events > 0 && entry.timestamp_ms >= time_ms);
        Ok(found.map_or(state.history.tip().offset, |(_, entry)| entry.offset))
    }

    /// The durable checkpoint.
    pub async fn read_checkpoint(&self) -> Result<Option<Checkpoint>, ReadError> {
        match self.load_checkpoint().await {
            Ok(checkpoint) => checkpoint.map_err(ReadError::Damaged),
            Err(OpenError::Io(error)) => Err(error.into()),
            Err(other) => Err(io::Error::other(other).into()),
        }
    }

    /// Reads the checkpoint, and has upkeep store it again if one of its copies is bad.
    pub(super) async fn load_checkpoint(&self) -> Result<Result<Option<Checkpoint>, Damage>, OpenError> {
        let _keeping = self.0.keeping.lock().await;
        let Some(stored) = self.state().catalog.checkpoint else { return Ok(Ok(None)) };
        let read = inspect::read_checkpoint(self.disk(), &self.0.directory, stored.generation).await?;
        let mut state = self.state_mut();
        state.checkpoint_damage = read.as_ref().err().cloned();
        Ok(read.map(|(checkpoint, bad_copy)| {
            if bad_copy.is_some() {
                state.next_checkpoint.get_or_insert(checkpoint.clone());
            }
            Some(checkpoint)
        }))
    }
}
