//! Reading by index, by offset and by time. Every entry that is returned has just passed its checksums.
//!
//! An entry that is not where the index says leads to one survey of its segment, which tells a bad index from damage.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use futures_util::lock::Mutex;
use weirline_record::Offset;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::gather::{Cursor, Gather};
use super::queue::WriteQueue;
use super::space::Allocator;
use crate::catalog::Extent;
use crate::error::optional;
use crate::index::{self, Point, SPACING_BYTES};
use crate::names::Name;
use crate::survey::Survey;
use crate::{DiskFile, Entry, ReadError};

pub(super) struct EntryReader {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub queue: Rc<RefCell<WriteQueue>>,
    pub allocator: Rc<Allocator>,
    pub surveying: Rc<Mutex<()>>,
}

impl EntryReader {
    pub async fn read(&self, cursor: Cursor, through: u64, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        loop {
            let mut gather = Gather::new(cursor, through, max_bytes);
            let result = self.fill(&mut gather).await;
            let Some(last) = gather.entries.last() else { return result.map(|()| Vec::new()) };
            // A truncation during the read may have replaced some of what it found.
            let (base, queue) = (self.catalog.get().base(), self.queue.borrow());
            let stands = |entry: &Entry| entry.index < base.index || queue.term(entry.index) == Some(entry.term);
            if stands(last) && gather.entries.iter().all(stands) {
                return Ok(gather.entries);
            }
        }
    }

    /// A segment without the entries that an unsynced truncation has replaced.
    fn readable(&self, at: usize) -> Extent {
        let extent = self.catalog.get().extent(at);
        Extent { end: std::cmp::min_by_key(extent.end, self.queue.borrow().synced_end(), |end| end.index), ..extent }
    }

    /// The segment that holds what the read wants next, or `None` once it has been served from memory.
    fn locate(&self, gather: &mut Gather) -> Result<Option<Extent>, ReadError> {
        let (cursor, catalog, queue) = (gather.cursor, self.catalog.get(), self.queue.borrow());
        if !cursor.is_after(catalog.base()) {
            return Err(ReadError::BelowStart(catalog.base()));
        }
        if cursor.is_after(queue.written_end(&catalog)) {
            gather.take_from(queue.unwritten_from(|entry| cursor.is_after(entry.end())));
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

    async fn fill(&self, gather: &mut Gather) -> Result<(), ReadError> {
        let mut surveyed = None;
        while !gather.done {
            let Some(extent) = self.locate(gather)? else { break };
            if let Some(span) = self.with_points(&extent, |points| gather.span(points, &extent)).await?
                && gather.scan(self.file_to_read(&extent).await?, &extent, span).await?
            {
                continue;
            }
            if surveyed.replace((extent.id, extent.truncations)) == Some((extent.id, extent.truncations)) {
                let path = self.directory.path_of(Name::Segment(extent.id));
                return Err(io::Error::other(format!("{} reads differently each time", path.display())).into());
            }
            self.survey_after_miss(&extent, gather.cursor).await?;
        }
        Ok(())
    }

    async fn survey_after_miss(&self, extent: &Extent, cursor: Cursor) -> io::Result<()> {
        let _surveying = self.surveying.lock().await;
        let current = {
            let catalog = self.catalog.get();
            let is_known = |at: &usize| catalog.segments[*at].damage.iter().any(|damage| cursor.is_in(damage));
            catalog.find(extent.id).filter(|at| !is_known(at)).map(|at| catalog.extent(at))
        };
        if let Some(extent) = current {
            self.catalog.take_in(Survey::whole(&*self.directory.disk, &self.directory.path, extent).await?, true);
        }
        Ok(())
    }

    /// Searches a segment's index. `None` if it has no sound one.
    async fn with_points<T>(&self, extent: &Extent, search: impl FnOnce(&[u8]) -> T) -> io::Result<Option<T>> {
        let in_memory = {
            let catalog = self.catalog.get();
            let Some(at) = catalog.find(extent.id) else { return Ok(None) };
            catalog.segments[at].points.clone()
        };
        if let Some(points) = in_memory {
            return Ok(Some(search(points.as_bytes())));
        }
        let mut points = self.directory.with_reader(extent.id, |reader| reader.points.clone());
        if points.is_none() {
            let mapped = optional(self.directory.disk.map(&self.directory.path_of(Name::Index(extent.id))).await)?;
            points = mapped.and_then(|file| index::from_file(&file, extent.salt, extent.bytes));
            if self.catalog.get().find(extent.id).is_some() {
                self.directory.with_reader(extent.id, |reader| reader.points = points.clone());
            }
        }
        Ok(points.map(|points| search(&points)))
    }

    async fn file_to_read(&self, extent: &Extent) -> io::Result<Option<Rc<dyn DiskFile>>> {
        let written = self.allocator.open_file().filter(|_| self.catalog.get().open().id == extent.id);
        let known = written.or_else(|| self.directory.with_reader(extent.id, |reader| reader.file.clone()));
        if known.is_some() {
            return Ok(known);
        }
        let file = optional(self.directory.disk.open(&self.directory.path_of(Name::Segment(extent.id))).await)?;
        if self.catalog.get().find(extent.id).is_some() {
            self.directory.with_reader(extent.id, |reader| reader.file = file.clone());
        }
        Ok(file)
    }

    pub async fn offset_at_time(&self, time_ms: u64) -> Result<Offset, ReadError> {
        let mut from = Offset(0);
        loop {
            let candidate = {
                let (catalog, synced) = (self.catalog.get(), self.queue.borrow().synced_end());
                from = from.max(catalog.base().offset);
                let may_hold = |at: &usize| {
                    catalog.segments[*at].newest_ms >= time_ms && catalog.end_of(*at).offset.min(synced.offset) > from
                };
                (0..catalog.segments.len()).find(may_hold).map(|at| self.readable(at))
            };
            let Some(extent) = candidate else { break };
            let is_early = |point: Point| point.newest_before_ms < time_ms;
            let point = self.with_points(&extent, |points| index::search(points, is_early).0).await?.flatten();
            from = from.max(point.map_or(extent.start.offset, |point| point.offset).min(extent.end.offset));
            let entries = match self.read(Cursor::Offset(from), u64::MAX, 2 * SPACING_BYTES as usize).await {
                Err(ReadError::BelowStart(_)) => continue,
                other => other?,
            };
            match (entries.iter().find(|entry| entry.timestamp_ms >= time_ms), entries.last()) {
                (Some(found), _) => return Ok(found.offset),
                (None, Some(last)) => from = last.end_offset(),
                (None, None) => break,
            }
        }
        let queue = self.queue.borrow();
        let found = queue.unwritten_from(|_| false).find(|entry| entry.events > 0 && entry.timestamp_ms >= time_ms);
        Ok(found.map_or(queue.end().offset, |entry| entry.offset))
    }
}
