//! One Raft group's log: the public handle, and the few changes that span its parts.
//!
//! The catalog is what is durable, and the write queue lies over it. Three locks order the slow work, and whoever needs
//! several takes them in this order: `surveying` covers a pass over a whole segment, `writing` the end of the open
//! segment, and `keeping` the manifest and the set of files.

mod catalog_store;
mod checkpoints;
mod directory;
mod gather;
mod open;
mod queue;
mod read;
mod remove;
mod repair;
mod scrub;
mod space;
mod upkeep;
mod write;

use std::cell::{Ref, RefCell};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::lock::Mutex;
use weirline_record::Offset;

use self::catalog_store::CatalogStore;
use self::checkpoints::Checkpoints;
use self::directory::LogDirectory;
use self::gather::Cursor;
pub(crate) use self::open::recover;
use self::queue::WriteQueue;
use self::read::EntryReader;
use self::repair::Repairer;
pub use self::scrub::Scrubbed;
use self::scrub::Scrubber;
use self::space::Allocator;
use self::upkeep::Upkeep;
use self::write::Writer;
use crate::catalog::{Catalog, Phase};
use crate::inspect::{self, Inspection};
use crate::names::Name;
use crate::{
    Checkpoint, Damage, Disk, Entry, HardState, Journal, LogPosition, OpenError, Pool, ReadError, TornTail, WriteError,
    manifest,
};

/// How a log is run. None of it is stored, so all of it may change between openings.
#[derive(Clone)]
pub struct Options {
    /// A segment is sealed when the next write would take it past this size.
    pub segment_bytes: u64,
    /// Free space that this log leaves to others. Entries that it has already accepted may use half of it, and a write
    /// of one block nearly all, so that a full disk does not prevent an election.
    pub reserve_bytes: u64,
    /// Space that the log tries for even if the disk reports less: a file system may keep some back for privileged users.
    pub hoped_free_bytes: u64,
    /// Random bits for the salts of new segments.
    pub seed: u64,
    /// Whether large entries start on a block: see [`crate::ALIGNED_ENTRY_BYTES`]. Format 1 cannot read those.
    pub aligns_large_entries: bool,
    pub pool: Pool,
    /// Takes the small commits. It must be on the log's device.
    pub journal: Option<Journal>,
    /// Whether a commit may wait a moment in the journal for another log's, to share its sync.
    pub is_patient: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            segment_bytes: 128 << 20,
            reserve_bytes: 0,
            hoped_free_bytes: 0,
            seed: 0,
            aligns_large_entries: true,
            pool: Pool::default(),
            journal: None,
            is_patient: false,
        }
    }
}

/// What opening found. See also [`Log::torn_tail`] and [`Log::damage`].
#[derive(Debug)]
pub struct Recovery {
    /// The directory held no log.
    pub created: bool,
    /// A damaged checkpoint is replaced by [`Log::checkpoint`] or [`Log::reset`].
    pub checkpoint: Result<Option<Checkpoint>, Damage>,
}

/// The synced part of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentInfo {
    pub start_offset: Offset,
    pub end_offset: Offset,
    pub last_index: u64,
    pub bytes: u64,
    /// No event in it is newer; 0 if it has none.
    pub newest_ms: u64,
    pub sealed: bool,
}

/// A handle to a log. Clones share it, and any of its methods may run beside any other.
///
/// The caller drives it: [`Log::flush`] after appending, and [`Log::upkeep`] in another task when
/// [`Log::needs_upkeep`]. A read may be dropped at any time; dropping anything else midway can fail the log.
#[derive(Clone)]
pub struct Log(Rc<Parts>);

/// Each part is handed only parts that come before it here.
struct Parts {
    directory: Rc<LogDirectory>,
    catalog: Rc<CatalogStore>,
    queue: Rc<RefCell<WriteQueue>>,
    allocator: Rc<Allocator>,
    checkpoints: Rc<Checkpoints>,
    surveying: Rc<Mutex<()>>,
    writer: Rc<Writer>,
    reader: EntryReader,
    upkeep: Upkeep,
    repairer: Rc<Repairer>,
    scrubber: Scrubber,
}

impl Parts {
    fn new(directory: LogDirectory, catalog: Catalog) -> Parts {
        let queue = Rc::new(RefCell::new(WriteQueue::over(&catalog, &directory.options)));
        let directory = Rc::new(directory);
        let catalog = Rc::new(CatalogStore::new(directory.clone(), catalog));
        let allocator = Rc::new(Allocator::new(directory.clone(), catalog.clone(), queue.clone()));
        let checkpoints = Rc::new(Checkpoints::new(directory.clone(), catalog.clone(), queue.clone()));
        let surveying = Rc::new(Mutex::new(()));
        let writer = Rc::new(Writer {
            directory: directory.clone(),
            catalog: catalog.clone(),
            queue: queue.clone(),
            allocator: allocator.clone(),
            writing: Mutex::new(()),
            membership: RefCell::new(None),
        });
        let reader = EntryReader {
            directory: directory.clone(),
            catalog: catalog.clone(),
            queue: queue.clone(),
            allocator: allocator.clone(),
            surveying: surveying.clone(),
        };
        let upkeep = Upkeep {
            directory: directory.clone(),
            catalog: catalog.clone(),
            queue: queue.clone(),
            allocator: allocator.clone(),
            checkpoints: checkpoints.clone(),
        };
        let repairer = Rc::new(Repairer {
            directory: directory.clone(),
            catalog: catalog.clone(),
            queue: queue.clone(),
            writer: writer.clone(),
            surveying: surveying.clone(),
        });
        let scrubber = Scrubber {
            directory: directory.clone(),
            catalog: catalog.clone(),
            checkpoints: checkpoints.clone(),
            repairer: repairer.clone(),
            surveying: surveying.clone(),
            progress: Default::default(),
        };
        Parts {
            directory,
            catalog,
            queue,
            allocator,
            checkpoints,
            surveying,
            writer,
            reader,
            upkeep,
            repairer,
            scrubber,
        }
    }
}

impl Log {
    /// Whether `directory` holds a log, sound or not.
    pub async fn exists(disk: &dyn Disk, directory: &Path) -> io::Result<bool> {
        match manifest::read(disk, directory).await {
            Ok(Some(stored)) => Ok(stored.catalog.phase != Phase::Destroyed),
            Ok(None) => Ok(!inspect::list(disk, directory).await?.is_empty()),
            Err(OpenError::Io(error)) => Err(error),
            Err(_) => Ok(true),
        }
    }

    /// The damage that would keep the log in `directory` from opening. It changes nothing.
    pub async fn fatal_damage(disk: &dyn Disk, directory: &Path) -> Result<Option<Damage>, OpenError> {
        match inspect::inspect(disk, directory, false).await {
            Err(OpenError::Damaged(damage)) => Ok(Some(damage)),
            other => Ok(other?.and_then(|inspection| inspection.lost)),
        }
    }

    /// Opens the log in `directory`, or makes an empty one. No other [`Log`] may be using the directory.
    pub async fn open(disk: Rc<dyn Disk>, directory: &Path, options: Options) -> Result<(Log, Recovery), OpenError> {
        let (catalog, created) = match inspect::inspect(&*disk, directory, false).await? {
            Some(Inspection { lost: Some(damage), .. }) => return Err(OpenError::Damaged(damage)),
            Some(mut inspection) => {
                if let Some((journal, link)) = options.journal.as_ref().zip(inspection.catalog.journal) {
                    journal.stop_writing_to(link).await;
                }
                let replays = options.journal.as_ref().map(Journal::replays).cloned().unwrap_or_default();
                inspection.read_journal(&*disk, directory, &replays).await?;
                (open::recover(&*disk, directory, inspection).await?, false)
            }
            None => (open::create(&*disk, directory, options.seed).await?, true),
        };
        let log = Log::over(disk, directory, options, catalog);
        if log.0.directory.disk.capabilities().reports_free_space {
            let free_bytes = log.0.directory.disk.free_bytes(directory).await?;
            log.note_free_space(free_bytes);
        }
        let checkpoint = log.0.checkpoints.load().await?;
        Ok((log, Recovery { created, checkpoint }))
    }

    /// A log over a catalog that is taken as it is.
    pub(crate) fn over(disk: Rc<dyn Disk>, directory: &Path, options: Options, catalog: Catalog) -> Log {
        Log(Rc::new(Parts::new(LogDirectory::new(disk, directory, options), catalog)))
    }

    fn queue(&self) -> Ref<'_, WriteQueue> {
        self.0.queue.borrow()
    }

    pub fn directory(&self) -> &Path {
        &self.0.directory.path
    }

    /// The place just before the first entry.
    pub fn base(&self) -> LogPosition {
        self.0.catalog.get().base()
    }

    /// The place just after the last entry, synced or not.
    pub fn end(&self) -> LogPosition {
        self.queue().end()
    }

    pub fn first_index(&self) -> u64 {
        self.base().index + 1
    }

    pub fn last_index(&self) -> u64 {
        self.end().index
    }

    /// Every entry up to this one is durable.
    pub fn synced_index(&self) -> u64 {
        self.queue().synced_index()
    }

    /// Counts the changes so far. They are all durable once [`Log::synced_mark`] reaches it.
    pub fn queued_mark(&self) -> u64 {
        self.queue().queued_mark()
    }

    pub fn synced_mark(&self) -> u64 {
        self.queue().synced_mark()
    }

    /// The term of any entry from the base to the end, even a damaged one.
    pub fn term(&self, index: u64) -> Option<u64> {
        if index < self.base().index { None } else { self.queue().term(index) }
    }

    pub fn hard_state(&self) -> HardState {
        self.queue().hard_state()
    }

    /// No retained event is newer than this.
    pub fn newest_ms(&self) -> u64 {
        let (catalog, queue) = (self.0.catalog.get(), self.queue());
        let unwritten = queue.unwritten_from(|_| false).map(|entry| entry.timestamp_ms);
        catalog.segments.iter().map(|segment| segment.newest_ms).chain(unwritten).max().unwrap_or(0)
    }

    /// The bytes of the retained segments, with what only the journal has so far.
    pub fn stored_bytes(&self) -> u64 {
        self.0.catalog.get().segments.iter().map(|segment| segment.bytes).sum::<u64>() + self.queue().backlog_bytes()
    }

    /// The segments, oldest first. The last is the open one, and includes what only the journal has so far.
    pub fn segments(&self) -> Vec<SegmentInfo> {
        let catalog = self.0.catalog.get();
        let describe = |(at, segment): (usize, &crate::catalog::Segment)| SegmentInfo {
            start_offset: segment.start.offset,
            end_offset: catalog.end_of(at).offset,
            last_index: catalog.end_of(at).index,
            bytes: segment.bytes,
            newest_ms: segment.newest_ms,
            sealed: at < catalog.sealed().len(),
        };
        let mut segments: Vec<SegmentInfo> = catalog.segments.iter().enumerate().map(describe).collect();
        let queue = self.queue();
        if let Some((open, last)) = segments.last_mut().zip(queue.backlog().last()) {
            (open.end_offset, open.last_index) = (last.end_offset(), last.index);
            open.bytes += queue.backlog_bytes();
            open.newest_ms = open.newest_ms.max(queue.backlog_newest_ms());
        }
        segments
    }

    /// Why the log takes no more writes, if a write or a sync has failed.
    pub fn fault(&self) -> Option<String> {
        match self.0.directory.check() {
            Err(WriteError::Failed(cause)) => Some(cause),
            _ => None,
        }
    }

    /// The write that recovery cut. It is reported at every opening until [`Log::settle_torn_tail`].
    pub fn torn_tail(&self) -> Option<TornTail> {
        self.0.catalog.get().torn_tail.map(|torn_tail| torn_tail.describe(self.directory()))
    }

    /// Forgets the torn tail, once the caller has settled it with its peers or has told the operator.
    pub async fn settle_torn_tail(&self) -> Result<(), WriteError> {
        let _keeping = self.0.catalog.keeping.lock().await;
        if self.torn_tail().is_none() {
            return Ok(());
        }
        self.0.catalog.commit(|catalog| catalog.torn_tail = None).await
    }

    /// The damage found so far by opening, reading and scrubbing, in the log's order. The rest of the log works.
    pub fn damage(&self) -> Vec<Damage> {
        let catalog = self.0.catalog.get();
        let in_segments = catalog.segments.iter().flat_map(|segment| &segment.damage);
        in_segments.cloned().chain(self.0.checkpoints.damage()).collect()
    }

    /// Adds an entry, in memory. If its index is already taken, it replaces that entry and all after it.
    ///
    /// What waits for a flush is bounded by the caller, whose memory budget covers the publishes in flight.
    pub fn append(&self, entry: &Entry) -> Result<(), WriteError> {
        self.0.directory.check()?;
        self.0.queue.borrow_mut().append(entry, self.base()).map_err(WriteError::Invalid)
    }

    /// Sets the hard state, in memory. A change of the commit index alone causes no write: it goes with the next one.
    pub fn set_hard_state(&self, hard_state: HardState) {
        self.0.queue.borrow_mut().set_hard_state(hard_state);
    }

    pub fn needs_flush(&self) -> bool {
        self.synced_mark() < self.queued_mark()
    }

    /// Makes durable everything that was appended or set before it was first polled.
    pub async fn flush(&self) -> Result<(), WriteError> {
        self.0.writer.flush().await
    }

    /// Whether an entry with `bytes` of data fits in what is allocated, or in what the disk last had above the reserve.
    /// While it is false, [`Log::reserve`] looks again.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.0.allocator.has_room(bytes)
    }

    /// Asks the disk anew whether an entry with `bytes` of data has room, and allocates it unless the log is resting.
    pub async fn reserve(&self, bytes: usize) -> Result<(), WriteError> {
        self.0.allocator.reserve(bytes).await
    }

    /// Tells the log what its disk has free. By itself it looks only when it allocates, which may be long ago.
    pub fn note_free_space(&self, free_bytes: u64) {
        self.0.directory.note_free_space(free_bytes);
    }

    /// The entries with these indexes, synced or not, up to `max_bytes` of data but at least one. It ends early at the
    /// log's end or at damage; damage is an error only when it is the first entry.
    pub async fn read(&self, indexes: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        self.0.reader.read(Cursor::Index(indexes.start), indexes.end - 1, max_bytes).await
    }

    /// As [`Log::read`], for the entries that have events: from the one that holds `from`, up to `through_index`.
    pub async fn read_from(&self, from: Offset, through_index: u64, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        self.0.reader.read(Cursor::Offset(from), through_index, max_bytes).await
    }

    /// The offset of the first retained event stored at or after `time_ms`, or the log's end if there is none.
    pub async fn offset_at_time(&self, time_ms: u64) -> Result<Offset, ReadError> {
        self.0.reader.offset_at_time(time_ms).await
    }

    /// The durable checkpoint.
    pub async fn read_checkpoint(&self) -> Result<Option<Checkpoint>, ReadError> {
        match self.0.checkpoints.load().await {
            Ok(checkpoint) => checkpoint.map_err(ReadError::Damaged),
            Err(OpenError::Io(error)) => Err(error.into()),
            Err(other) => Err(io::Error::other(other).into()),
        }
    }

    /// The index of the durable checkpoint; 0 if there is none.
    pub fn checkpoint_index(&self) -> u64 {
        self.0.checkpoints.stored_index()
    }

    /// Whether a checkpoint at `applied` would cover a sealed segment that none covers yet, or replace a damaged one.
    pub fn wants_checkpoint(&self, applied: u64) -> bool {
        self.0.checkpoints.is_wanted(applied)
    }

    /// Hands over the caller's state after the entry at `index`. Upkeep stores it once that entry is synced. One that
    /// is older than the durable checkpoint is ignored.
    pub fn checkpoint(&self, index: u64, state: Bytes) {
        if index >= self.checkpoint_index() {
            self.0.checkpoints.set_next(Some(Checkpoint { index, state }));
            self.0.allocator.upkeep_waits.set(false);
        }
    }

    pub fn needs_upkeep(&self) -> bool {
        self.0.upkeep.is_needed()
    }

    /// Allocates ahead, prepares the next segment, and stores indexes and the checkpoint. A flush does for itself
    /// whatever it needs of this, at the price of waiting.
    pub async fn upkeep(&self) -> Result<(), WriteError> {
        self.0.upkeep.run().await
    }

    /// Deletes the sealed segments whose events all lie below `offset`, as far as the checkpoint covers them.
    pub async fn drop_before(&self, offset: Offset) -> Result<(), WriteError> {
        self.0.upkeep.drop_while(|end| end.offset <= offset).await
    }

    /// Deletes the sealed segments with no entry after `index`, as far as the checkpoint covers them.
    pub async fn drop_through(&self, index: u64) -> Result<(), WriteError> {
        self.0.upkeep.drop_while(|end| end.index <= index).await
    }

    /// Checks about `max_bytes` more of the log, within one segment.
    pub async fn scrub(&self, max_bytes: usize) -> Result<Scrubbed, ReadError> {
        self.0.scrubber.step(max_bytes).await
    }

    /// Repairs what it can of [`Log::damage`] with good copies of its entries. Entries that are not needed, or whose
    /// term is not this log's, are ignored. Each call rewrites the segments concerned, so one large call beats many.
    pub async fn repair(&self, entries: &[Entry]) -> Result<(), WriteError> {
        self.0.repairer.repair(entries).await
    }

    /// Seals the open segment if it holds synced entries, so that retention can drop them. It takes no space.
    pub async fn roll(&self) -> Result<(), WriteError> {
        self.0.writer.roll_if(|catalog| catalog.history.end().index > catalog.open().start.index).await
    }

    /// Flushes, leaves the mark of a clean close, and gives back the descriptors and the space allocated ahead. The log
    /// stays usable: its next write costs a few more syncs. Meant for a log that has been idle for a while.
    pub async fn rest(&self) -> Result<(), WriteError> {
        self.0.writer.rest().await
    }

    /// Replaces the whole log with a snapshot taken at `start`. See [`Log::reset_with`].
    pub async fn reset(&self, start: LogPosition, state: Bytes) -> Result<(), WriteError> {
        self.reset_with(start, Checkpoint { index: start.index, state }).await
    }

    /// Drops every entry, starts the log after `start`, and stores the checkpoint and the current hard state, all at
    /// once. The checkpoint may be ahead of `start`. Entries that are appended before it ends are dropped too.
    pub async fn reset_with(&self, start: LogPosition, checkpoint: Checkpoint) -> Result<(), WriteError> {
        let Parts { directory, catalog, queue, allocator, checkpoints, writer, .. } = &*self.0;
        let _writing = writer.writing.lock().await;
        writer.check()?;
        let _keeping = catalog.keeping.lock().await;
        let old: Vec<Name> = {
            let catalog = catalog.get();
            let ids = catalog.segments.iter().map(|segment| segment.id).chain(catalog.spare.map(|spare| spare.id));
            ids.map(Name::Segment).collect()
        };
        let (first, hard_state) = (catalog.new_segment(), self.queue().hard_state_through(start.index));
        let stored = checkpoints
            .replace(&checkpoint, |catalog| {
                let Catalog { generation, torn_tail, truncations, .. } = *catalog;
                let truncations = truncations + 1;
                *catalog = Catalog { generation, torn_tail, truncations, hard_state, ..Catalog::new(start, first) };
            })
            .await?;
        writer.leave_unnamed_journal();
        allocator.let_files_go();
        checkpoints.set_next(None);
        queue.borrow_mut().reset(start, hard_state);
        directory.delete(old.into_iter().chain(stored)).await
    }

    /// Flushes, and leaves a mark so that the next opening looks for no torn tail. Reads go on working.
    pub async fn close(&self) -> Result<(), WriteError> {
        let Parts { directory, catalog, allocator, checkpoints, writer, upkeep, .. } = &*self.0;
        let _writing = writer.writing.lock().await;
        let flushed = writer.write_all().await;
        let _keeping = catalog.keeping.lock().await;
        let rested = writer.come_to_rest().await;
        // Neither is needed for a clean close, so a full disk may prevent them.
        let _ = (upkeep.finish_sealed().await, checkpoints.store_next().await);
        allocator.let_files_go();
        let unharmed = directory.check();
        directory.mark_closed();
        flushed.and(rested).and(unharmed)
    }

    /// Closes the log, whatever state it is in, and deletes its directory.
    pub async fn destroy(&self) -> io::Result<()> {
        let Parts { directory, catalog, allocator, surveying, writer, .. } = &*self.0;
        directory.mark_closed();
        let _surveying = surveying.lock().await;
        let _writing = writer.writing.lock().await;
        let _keeping = catalog.keeping.lock().await;
        allocator.let_files_go();
        Log::remove(&*directory.disk, &directory.path).await?;
        catalog.get_mut().journal = None;
        writer.leave_unnamed_journal();
        Ok(())
    }

    /// Deletes a log that is not open, and its directory. A crash leaves either the whole log or none.
    pub async fn remove(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
        remove::remove(disk, directory).await
    }
}
