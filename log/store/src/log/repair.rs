//! Repair: a damaged segment is written anew, from its own good entries and a peer's, and read back before it is used.
//!
//! The old file is never written to, and stays until a manifest names the new one. An open segment is sealed first.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::lock::Mutex;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::gather::{Cursor, Gather};
use super::queue::WriteQueue;
use super::write::Writer;
use crate::catalog::{Catalog, Extent, Spare};
use crate::error::optional;
use crate::format::{self, BLOCK};
use crate::names::{Name, SegmentId};
use crate::pending::{FinishedWrite, PendingWrite};
use crate::scan::SWEEP_BYTES;
use crate::survey::Survey;
use crate::{Damage, DiskFile, Entry, LogPosition, MAX_ENTRY_BYTES, WriteError};

pub(super) struct Repairer {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub queue: Rc<RefCell<WriteQueue>>,
    pub writer: Rc<Writer>,
    pub surveying: Rc<Mutex<()>>,
}

impl Repairer {
    pub async fn repair(&self, entries: &[Entry]) -> Result<(), WriteError> {
        let _surveying = self.surveying.lock().await;
        self.directory.check()?;
        let is_ours = |entry: &&Entry| {
            entry.index >= self.catalog.get().base().index
                && self.queue.borrow().term(entry.index) == Some(entry.term)
                && entry.data.len() <= MAX_ENTRY_BYTES
        };
        let supplied: BTreeMap<u64, &Entry> =
            entries.iter().filter(is_ours).map(|entry| (entry.index, entry)).collect();
        let can_gain = |damage: &[Damage]| {
            damage.iter().any(|gap| supplied.range(gap.entries.clone()).next().is_some())
                || (!damage.is_empty() && damage.iter().all(|gap| gap.entries.is_empty()))
        };
        let ids: Vec<SegmentId> =
            self.catalog.get().segments.iter().filter(|it| can_gain(&it.damage)).map(|it| it.id).collect();
        for id in ids {
            self.writer.roll_if(|catalog| catalog.open().id == id).await?;
            let Some(extent) = self.catalog.extent_of(id) else { continue };
            let new_id = SegmentId { revision: id.revision + 1, ..id };
            let result = self.rewrite(extent, new_id, &supplied).await;
            // After a failed write the manifest may name either file, so both stay.
            self.directory.check()?;
            let in_use = self.catalog.get().find(new_id).is_some();
            self.directory.delete([Name::Segment(if in_use { id } else { new_id })]).await?;
            result?;
        }
        Ok(())
    }

    async fn rewrite(&self, extent: Extent, id: SegmentId, supplied: &BTreeMap<u64, &Entry>) -> Result<(), WriteError> {
        let old = self
            .directory
            .acquired(Survey::whole(&*self.directory.disk, &self.directory.path, extent.clone()).await)?;
        let old_file = self
            .directory
            .acquired(optional(self.directory.disk.open(&self.directory.path_of(Name::Segment(extent.id))).await))?;
        let mut writer = Rewriter::create(&self.directory, &self.catalog, &extent, id).await?;
        let mut index = extent.start.index + 1;
        for gap in old
            .damage
            .iter()
            .map(|gap| gap.entries.clone())
            .filter(|gap| !gap.is_empty())
            .chain(Some(extent.end.index + 1..extent.end.index + 1))
        {
            while index < gap.start {
                let mut gather = Gather::new(Cursor::Index(index), gap.start - 1, SWEEP_BYTES);
                let span = gather.span(old.points.as_bytes(), &extent);
                if !self.directory.acquired(gather.scan(old_file.clone(), &extent, span).await)? {
                    return Err(refusal(&self.directory, extent.id, "it changed while it was read"));
                }
                for entry in &gather.entries {
                    writer.push(entry).await?;
                }
                index += gather.entries.len() as u64;
            }
            for entry in supplied.range(gap.clone()).map(|(_, entry)| entry) {
                writer.push(entry).await?;
            }
            index = gap.end;
        }
        let (written, missing) = writer.finish().await?;
        let new = self.directory.acquired(Survey::whole(&*self.directory.disk, &self.directory.path, written).await)?;
        let unreadable: u64 = new.damage.iter().map(|gap| (gap.entries.end - gap.entries.start).max(1)).sum();
        if unreadable != missing {
            return Err(refusal(&self.directory, extent.id, "the new file did not read back"));
        }
        let _keeping = self.catalog.keeping.lock().await;
        let Some(at) = self.catalog.get().find(extent.id) else { return Ok(()) };
        let points = Rc::new(new.points.clone());
        self.catalog
            .commit(|catalog| {
                let segment = &mut catalog.segments[at];
                (segment.id, segment.salt, segment.bytes) = (id, new.extent.salt, new.extent.bytes);
                (segment.newest_ms, segment.points) = (segment.newest_ms.max(new.newest_ms), Some(points.clone()));
            })
            .await?;
        self.catalog.take_in(new, true);
        Ok(())
    }
}

fn refusal(directory: &LogDirectory, id: SegmentId, reason: &str) -> WriteError {
    WriteError::Invalid(format!("{} was not repaired: {reason}", directory.path_of(Name::Segment(id)).display()))
}

/// Writes entries into a new file, in the form that the log itself gives them.
struct Rewriter<'a> {
    directory: &'a LogDirectory,
    old: &'a Extent,
    file: Rc<dyn DiskFile>,
    /// The log as it would be if it ended with what has been written.
    catalog: Catalog,
    write: Option<PendingWrite>,
    end: LogPosition,
    entries: u64,
}

impl<'a> Rewriter<'a> {
    async fn create(
        directory: &'a LogDirectory,
        current: &CatalogStore,
        old: &'a Extent,
        id: SegmentId,
    ) -> Result<Rewriter<'a>, WriteError> {
        let salt = current.new_salt();
        let file = directory.acquired(directory.disk.create(&directory.path_of(Name::Segment(id))).await)?;
        let mut catalog = Catalog::new(old.start, Spare { id, salt });
        catalog.hard_state = current.get().hard_state;
        catalog.hard_state.commit = catalog.hard_state.commit.min(old.start.index);
        let mut writer = Rewriter { directory, old, file, catalog, write: None, end: old.start, entries: 0 };
        writer.make_room(BLOCK).await?;
        directory.synced(writer.file.write(0, vec![format::first_block(id, salt)]).await)?;
        writer.catalog.open_mut().bytes = BLOCK;
        writer.skip_to(old.start);
        Ok(writer)
    }

    fn skip_to(&mut self, end: LogPosition) {
        self.catalog.history = self.old.history.clone();
        self.catalog.history.truncate(end);
    }

    async fn make_room(&self, bytes: u64) -> Result<(), WriteError> {
        if self.directory.look_at_free_space().await? < bytes + self.directory.options.reserve_bytes / 2 {
            return Err(WriteError::Full);
        }
        self.directory.acquired(self.file.allocate(self.catalog.open().bytes + bytes).await)
    }

    async fn push(&mut self, entry: &Entry) -> Result<(), WriteError> {
        let follows = entry.index == self.end.index + 1;
        let starts_right = if follows { entry.offset == self.end.offset } else { entry.offset >= self.end.offset };
        let end = self.old.end;
        let ends_right = if entry.index == end.index { entry.end() == end } else { entry.end_offset() <= end.offset };
        let Some(before) = self.old.history.before(entry.index, entry.offset).filter(|_| starts_right && ends_right)
        else {
            return Err(refusal(
                self.directory,
                self.old.id,
                &format!("the offsets around entry {} do not fit", entry.index),
            ));
        };
        if !follows || self.write.as_ref().is_some_and(|write| !write.takes(entry, SWEEP_BYTES as u64)) {
            self.write_out().await?;
            self.skip_to(before);
        }
        self.write.get_or_insert_with(|| PendingWrite::new(false)).push(entry.clone());
        (self.end, self.entries) = (entry.end(), self.entries + 1);
        Ok(())
    }

    async fn write_out(&mut self) -> Result<(), WriteError> {
        let Some(write) = self.write.take() else { return Ok(()) };
        self.make_room(write.bytes()).await?;
        let FinishedWrite { parts, header, records } = write.finish(&self.catalog, self.catalog.hard_state);
        let result = self.file.write(header.synced_bytes, parts).await;
        self.catalog.apply(&header, &records);
        self.directory.synced(result)
    }

    /// Makes the file durable. Returns it, and how many entries it still lacks.
    async fn finish(mut self) -> Result<(Extent, u64), WriteError> {
        self.write_out().await?;
        self.directory.synced(self.file.sync().await)?;
        self.directory.acquired(self.directory.disk.sync_directory(&self.directory.path).await)?;
        let new = self.catalog.open();
        let written = Extent { id: new.id, salt: new.salt, bytes: new.bytes, ..self.old.clone() };
        Ok((written, self.old.end.index - self.old.start.index - self.entries))
    }
}
