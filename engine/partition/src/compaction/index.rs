//! A replica's key index: for each key, the offset of its last event below the index's end.
//!
//! Its tables cover the offsets from 0 on without a gap, and the keys of the offsets after them are in memory. All of it
//! follows from the events, so whatever is lost or damaged is read from them again. It may name an event that has gone.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use weirline_record::{Attributes, Batch, KeyDigest, Offset};
use weirline_runtime::Signal;
use weirline_store::{BLOCK_BYTES, Disk, Entry};
use xxhash_rust::xxh3::xxh3_128;

use super::files::UNFINISHED_EXTENSION;
use super::merge::Merge;
use super::table::{Latest, Table};

/// Tables are merged once those after the oldest of them have this many times its size.
const GROWTH: u64 = 3;

#[derive(Default)]
pub(super) struct KeyIndex {
    tables: RefCell<Vec<Rc<Table>>>,
    /// Their files are deleted once nobody reads them.
    retired: RefCell<Vec<Rc<Table>>>,
    recent: RefCell<BTreeMap<KeyDigest, (Offset, bool)>>,
    /// The bytes of the events that `recent` stands for.
    unfiled_bytes: Cell<usize>,
    end: Cell<Offset>,
    /// After a failure, when the indexer tries again.
    pub(super) retry_at: Cell<Duration>,
    pub(super) progress: Signal,
}

/// An event without a key, from before the topic was compacted, counts as having one of its own.
fn digest_of(event: Attributes<'_>, offset: Offset) -> (KeyDigest, bool) {
    match event.key() {
        Some(key) => (KeyDigest::of(key), !event.has_data()),
        None => (KeyDigest(xxh3_128(&offset.0.to_le_bytes())), false),
    }
}

impl KeyIndex {
    /// Keeps the tables that follow one another from offset 0 and lie within the log, and deletes the rest.
    pub(super) async fn load(&self, disk: &dyn Disk, directory: &Path, log_end: Offset) -> io::Result<()> {
        let mut found = Vec::new();
        for entry in disk.list(directory).await? {
            let path = directory.join(&entry.name);
            if entry.name.ends_with(UNFINISHED_EXTENSION) {
                disk.remove(&path).await?;
            }
            found.extend(Table::at(&path));
        }
        found.sort_by_key(|table| (table.offsets.start, Reverse(table.offsets.end)));
        let mut has_removed = false;
        for table in found {
            if table.offsets.start == self.end() && !table.offsets.is_empty() && table.offsets.end <= log_end {
                self.end.set(table.offsets.end);
                self.tables.borrow_mut().push(Rc::new(table));
            } else {
                disk.remove(&table.path).await?;
                has_removed = true;
            }
        }
        // One that was beyond a log's lost end must not come back once the log has grown again.
        if has_removed { disk.sync_directory(directory).await } else { Ok(()) }
    }

    pub(super) fn end(&self) -> Offset {
        self.end.get()
    }

    pub(super) fn recent_keys(&self) -> usize {
        self.recent.borrow().len()
    }

    pub(super) fn unfiled_bytes(&self) -> usize {
        self.unfiled_bytes.get()
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.tables.borrow().iter().map(|table| table.pages * BLOCK_BYTES as u64).sum()
    }

    /// Takes the next entry of the log. What lies between the index's end and it is gone.
    pub(super) fn add(&self, entry: &Entry) {
        // An entry that a repair gave up is no batch.
        if let Ok(batch) = Batch::trusted(entry.data.clone()) {
            let mut recent = self.recent.borrow_mut();
            let events = batch.iter().zip((entry.offset.0..).map(Offset));
            for (event, offset) in events.filter(|&(_, offset)| offset >= self.end()) {
                let (digest, is_deletion) = digest_of(event, offset);
                recent.insert(digest, (offset, is_deletion));
            }
        }
        self.unfiled_bytes.update(|bytes| bytes + entry.data.len());
        self.skip_to(entry.end_offset());
    }

    pub(super) fn skip_to(&self, offset: Offset) {
        self.end.update(|end| end.max(offset));
    }

    fn sorted(&self) -> Vec<Latest> {
        let recent = self.recent.borrow();
        recent.iter().map(|(&digest, &(offset, is_deletion))| Latest { digest, offset, is_deletion }).collect()
    }

    /// The keys in memory, and their offsets.
    pub(super) fn unfiled(&self) -> (Range<Offset>, Merge) {
        let start = self.tables.borrow().last().map_or(Offset(0), |table| table.offsets.end);
        (start..self.end(), Merge::new(Vec::new(), self.sorted()))
    }

    /// `table` has all that [`KeyIndex::unfiled`] gave, and nothing has been added since.
    pub(super) fn file(&self, table: Rc<Table>) {
        self.tables.borrow_mut().push(table);
        self.recent.take();
        self.unfiled_bytes.take();
    }

    /// All of it as it is now, whatever becomes of it later.
    pub(super) fn all(&self) -> Merge {
        Merge::new(self.tables.borrow().clone(), self.sorted())
    }

    /// What it has for each of `digests`, which are sorted.
    pub(super) async fn find(&self, disk: &dyn Disk, digests: &[KeyDigest]) -> io::Result<Vec<Option<Latest>>> {
        let in_memory = |&digest: &KeyDigest| {
            self.recent.borrow().get(&digest).map(|&(offset, is_deletion)| Latest { digest, offset, is_deletion })
        };
        let mut found: Vec<Option<Latest>> = digests.iter().map(in_memory).collect();
        let tables = if found.contains(&None) { self.tables.borrow().clone() } else { Vec::new() };
        for of_table in try_join_all(tables.iter().map(|table| table.find(disk, digests))).await? {
            found.iter_mut().zip(of_table).for_each(|(latest, other)| *latest = other.max(*latest));
        }
        Ok(found)
    }

    /// The newest tables, if merging them is due. They are marked until [`KeyIndex::end_merge`].
    pub(super) fn begin_merge(&self) -> Option<Vec<Rc<Table>>> {
        let tables = self.tables.borrow();
        let free = &tables[tables.iter().rposition(|table| table.is_merging.get()).map_or(0, |at| at + 1)..];
        let size = |table: &Rc<Table>| table.pages.max(1);
        let is_due = |&at: &usize| free[at + 1..].iter().map(size).sum::<u64>() >= GROWTH * size(&free[at]);
        let chosen = free[(0..free.len()).find(is_due)?..].to_vec();
        chosen.iter().for_each(|table| table.is_merging.set(true));
        Some(chosen)
    }

    /// Puts `merged` in the place of `inputs`, unless some of those have been dropped meanwhile.
    pub(super) fn end_merge(&self, inputs: &[Rc<Table>], merged: Option<Rc<Table>>) {
        inputs.iter().for_each(|table| table.is_merging.set(false));
        let Some(merged) = merged else { return };
        let (mut tables, mut retired) = (self.tables.borrow_mut(), self.retired.borrow_mut());
        let are_inputs = |some: &[Rc<Table>]| some.iter().zip(inputs).all(|(table, input)| Rc::ptr_eq(table, input));
        let found = tables.windows(inputs.len()).position(are_inputs);
        match found {
            Some(at) => retired.extend(tables.splice(at..at + inputs.len(), [merged])),
            None => retired.push(merged),
        }
    }

    /// Goes back to before the first table that `is_unwanted`, and gives that one.
    pub(super) fn rewind(&self, is_unwanted: impl Fn(&Table) -> bool) -> Option<Rc<Table>> {
        let mut tables = self.tables.borrow_mut();
        let at = tables.iter().position(|table| is_unwanted(table))?;
        let first = tables[at].clone();
        self.retired.borrow_mut().extend(tables.drain(at..));
        self.forget_from(first.offsets.start);
        Some(first)
    }

    pub(super) fn clear(&self) {
        self.rewind(|_| true);
        self.forget_from(Offset(0));
    }

    fn forget_from(&self, offset: Offset) {
        self.recent.take();
        self.unfiled_bytes.take();
        self.end.set(offset);
    }

    /// Has a table deleted once nobody reads it.
    pub(super) fn retire(&self, table: Rc<Table>) {
        self.retired.borrow_mut().push(table);
    }

    pub(super) async fn delete_retired(&self, disk: &dyn Disk) {
        let unread: Vec<_> = self.retired.borrow_mut().extract_if(.., |table| Rc::strong_count(table) == 1).collect();
        for table in unread {
            // One that stays goes when the replica is next opened.
            let _ = disk.remove(&table.path).await;
        }
    }
}
