//! Taking disk space ahead of the writes, so that a full disk shows at an allocation, where nothing is at stake.
//!
//! A write starts only when the file is durably allocated to one block beyond it. Recovery relies on that block to
//! tell a file that was cut short from one that simply ends.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::queue::WriteQueue;
use crate::catalog::{Phase, Spare};
use crate::error::optional;
use crate::format::{self, BLOCK, RECORD_HEADER_BYTES, WRITE_HEADER_BYTES, padded_bytes};
use crate::names::Name;
use crate::{ALIGNED_ENTRY_BYTES, BLOCK_BYTES, DiskFile, WriteError};

const MIN_STEP_BYTES: u64 = 64 << 10;
const MAX_STEP_BYTES: u64 = 32 << 20;

/// The files that writes go into: the open segment's, and the spare that follows it.
pub(super) struct Allocator {
    directory: Rc<LogDirectory>,
    catalog: Rc<CatalogStore>,
    queue: Rc<RefCell<WriteQueue>>,
    /// Present unless the log is resting.
    open_file: RefCell<Option<SegmentFile>>,
    spare_file: RefCell<Option<SegmentFile>>,
    /// Bytes written since the log last rested: the measure for allocating ahead.
    recent_bytes: Cell<u64>,
    /// Upkeep found the disk full, and does not ask to run until something has changed.
    pub upkeep_waits: Cell<bool>,
}

#[derive(Clone)]
struct SegmentFile {
    file: Rc<dyn DiskFile>,
    /// Allocated, and synced as such.
    allocated_bytes: u64,
}

impl Allocator {
    pub fn new(directory: Rc<LogDirectory>, catalog: Rc<CatalogStore>, queue: Rc<RefCell<WriteQueue>>) -> Allocator {
        Allocator {
            directory,
            catalog,
            queue,
            open_file: RefCell::new(None),
            spare_file: RefCell::new(None),
            recent_bytes: Cell::new(0),
            upkeep_waits: Cell::new(false),
        }
    }

    pub fn open_file(&self) -> Option<Rc<dyn DiskFile>> {
        self.open_file.borrow().as_ref().map(|open| open.file.clone())
    }

    pub fn note_written(&self, bytes: u64) {
        self.recent_bytes.update(|recent| recent + bytes);
    }

    /// The open segment was sealed, and its successor has no file yet.
    pub fn note_sealed(&self) {
        self.open_file.take();
        self.upkeep_waits.set(false);
    }

    pub fn let_files_go(&self) {
        self.open_file.take();
        self.spare_file.take();
        self.recent_bytes.set(0);
        self.directory.forget_readers(|_| true);
    }

    /// How far to allocate ahead: little for a log that has written little.
    fn step_bytes(&self) -> u64 {
        (self.recent_bytes.get() / 2).clamp(MIN_STEP_BYTES, MAX_STEP_BYTES).next_multiple_of(BLOCK)
    }

    /// The size that the open segment's file must have for all that has been accepted.
    fn needed_bytes(&self) -> u64 {
        self.catalog.get().open().bytes.max(BLOCK) + self.queue.borrow().unwritten_bytes() + BLOCK
    }

    fn allocated_bytes(&self) -> u64 {
        self.open_file.borrow().as_ref().map_or_else(|| self.catalog.get().open().bytes, |open| open.allocated_bytes)
    }

    fn largest_file_bytes(&self) -> u64 {
        self.directory.options.segment_bytes.next_multiple_of(BLOCK) + BLOCK
    }

    /// Goes on in the spare, if there is one. It costs no I/O: the manifest already names it.
    pub fn roll_into_spare(&self) -> bool {
        let mut catalog = self.catalog.get_mut();
        let (Some(spare), Some(file)) = (catalog.spare, self.spare_file.take()) else { return false };
        catalog.roll(spare, BLOCK);
        self.open_file.replace(Some(file));
        self.upkeep_waits.set(false);
        true
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        let spare = self.spare_file.borrow().as_ref().map_or(0, |spare| spare.allocated_bytes - 2 * BLOCK);
        let free = self.directory.free_bytes.get().saturating_sub(self.directory.options.reserve_bytes);
        self.needed_bytes() + entry_bytes(bytes) <= (self.allocated_bytes() + spare).saturating_add(free)
    }

    pub async fn reserve(&self, bytes: usize) -> Result<(), WriteError> {
        let _keeping = self.catalog.keeping.lock().await;
        self.directory.check()?;
        self.upkeep_waits.set(false);
        self.directory.look_at_free_space().await?;
        if !self.has_room(bytes) {
            return Err(WriteError::Full);
        }
        let needed_bytes = (self.needed_bytes() + entry_bytes(bytes)).min(self.largest_file_bytes());
        self.grow_open(needed_bytes, self.directory.options.reserve_bytes).await
    }

    /// Grows a file from `size` to `needed_bytes` and a step beyond, as far as that leaves `floor_bytes` free.
    async fn grow(
        &self,
        file: &dyn DiskFile,
        size: u64,
        needed_bytes: u64,
        floor_bytes: u64,
    ) -> Result<u64, WriteError> {
        let free_bytes = self.directory.look_at_free_space().await?;
        let most = size.saturating_add(free_bytes.saturating_sub(floor_bytes) / BLOCK * BLOCK);
        if most < needed_bytes {
            return Err(WriteError::Full);
        }
        // Only a part of what is left goes to one log, and none of the reserve is taken ahead of need.
        let spare_bytes =
            free_bytes.saturating_sub(self.directory.options.reserve_bytes + needed_bytes.saturating_sub(size));
        let step_bytes = self.step_bytes().min(spare_bytes / 4 / BLOCK * BLOCK);
        let target = (needed_bytes + step_bytes).min(self.largest_file_bytes()).max(needed_bytes);
        self.directory.acquired(file.allocate(target).await)?;
        self.directory.synced(file.sync().await)?;
        self.directory.free_bytes.set(free_bytes.saturating_sub(target.saturating_sub(size)));
        Ok(target)
    }

    async fn grow_open(&self, needed_bytes: u64, floor_bytes: u64) -> Result<(), WriteError> {
        let open = self.open_file.borrow().clone().filter(|open| open.allocated_bytes < needed_bytes);
        let Some(SegmentFile { file, allocated_bytes }) = open else { return Ok(()) };
        let size = self.grow(&*file, allocated_bytes, needed_bytes, floor_bytes).await?;
        if let Some(open) = self.open_file.borrow_mut().as_mut().filter(|open| Rc::ptr_eq(&open.file, &file)) {
            open.allocated_bytes = open.allocated_bytes.max(size);
        }
        Ok(())
    }

    /// Whether the disk had enough above the reserve to be worth allocating ahead.
    fn may_allocate_ahead(&self) -> bool {
        self.open_file.borrow().is_some()
            && self.directory.free_bytes.get() >= self.directory.options.reserve_bytes + MIN_STEP_BYTES
    }

    pub fn should_grow(&self) -> bool {
        self.may_allocate_ahead()
            && self.allocated_bytes() < self.largest_file_bytes()
            && self.allocated_bytes() < self.needed_bytes() + self.step_bytes() / 2
    }

    pub fn should_prepare_spare(&self) -> bool {
        let catalog = self.catalog.get();
        self.may_allocate_ahead()
            && catalog.spare.is_none()
            && catalog.open().bytes > BLOCK.max(self.directory.options.segment_bytes / 2)
    }

    /// Needs the `keeping` lock.
    pub async fn allocate_ahead(&self) -> Result<(), WriteError> {
        if self.should_grow() {
            self.grow_open(self.allocated_bytes() + BLOCK, self.directory.options.reserve_bytes).await?;
        }
        if self.should_prepare_spare() {
            self.prepare_spare(self.directory.options.reserve_bytes).await?;
        }
        Ok(())
    }

    /// The open segment's file, if it has room for the backlog and the first pending write as it is.
    pub fn file_with_room(&self) -> Option<Rc<dyn DiskFile>> {
        let (queue, catalog) = (self.queue.borrow(), self.catalog.get());
        let bytes = queue.backlog_bytes() + queue.next_write_bytes();
        let fits = !catalog.is_full_for(bytes, self.directory.options.segment_bytes)
            && catalog.open().bytes + bytes + BLOCK <= self.allocated_bytes();
        self.open_file().filter(|_| fits)
    }

    /// The open segment's file, once the first pending write fits in it. Needs the `writing` lock, and no backlog.
    pub async fn make_room_for_next_write(&self) -> Result<Rc<dyn DiskFile>, WriteError> {
        let options = &self.directory.options;
        // The write may grow during each wait, so it is measured again until nothing was waited for.
        loop {
            self.directory.check()?;
            let bytes = self.queue.borrow().next_write_bytes();
            let is_full = self.catalog.get().is_full_for(bytes, options.segment_bytes);
            let needed_bytes = self.catalog.get().open().bytes.max(BLOCK) + bytes + BLOCK;
            let floor_bytes = options.reserve_bytes / if bytes <= BLOCK { 16 } else { 2 };
            let open = self.open_file.borrow().clone();
            match open {
                None => self.wake(floor_bytes).await?,
                Some(_) if is_full => {
                    if !self.roll_into_spare() {
                        let _keeping = self.catalog.keeping.lock().await;
                        self.prepare_spare(floor_bytes).await?;
                    }
                }
                Some(open) if open.allocated_bytes >= needed_bytes => return Ok(open.file),
                Some(_) => self.grow_open(needed_bytes, floor_bytes).await?,
            }
        }
    }

    /// Makes a segment's file, durably, with room for a first write.
    async fn create_segment(&self, segment: Spare, floor_bytes: u64) -> Result<SegmentFile, WriteError> {
        let file = self
            .directory
            .acquired(self.directory.disk.create(&self.directory.path_of(Name::Segment(segment.id))).await)?;
        let allocated_bytes = self.grow(&*file, 0, 3 * BLOCK, floor_bytes).await?;
        self.directory.synced(file.write_synced(0, vec![format::first_block(segment.id, segment.salt)]).await)?;
        self.directory.acquired(self.directory.disk.sync_directory(&self.directory.path).await)?;
        Ok(SegmentFile { file, allocated_bytes })
    }

    /// Needs the `keeping` lock.
    async fn prepare_spare(&self, floor_bytes: u64) -> Result<(), WriteError> {
        if self.catalog.get().spare.is_some() {
            return Ok(());
        }
        let spare = self.catalog.new_segment();
        let file = self.create_segment(spare, floor_bytes).await?;
        self.catalog
            .commit(|catalog| (catalog.spare, catalog.next_number) = (Some(spare), spare.id.number + 1))
            .await?;
        self.spare_file.replace(Some(file));
        Ok(())
    }

    /// Opens a resting log's segment for writing, and takes away the mark of a clean close.
    async fn wake(&self, floor_bytes: u64) -> Result<(), WriteError> {
        let _keeping = self.catalog.keeping.lock().await;
        let (id, salt, bytes) = {
            let catalog = self.catalog.get();
            let open = catalog.open();
            (open.id, open.salt, open.bytes)
        };
        let open = if bytes == 0 {
            self.create_segment(Spare { id, salt }, floor_bytes).await?
        } else {
            let Some(file) = self
                .directory
                .acquired(optional(self.directory.disk.open(&self.directory.path_of(Name::Segment(id))).await))?
            else {
                // The file is gone. Its entries stay on record as damaged, and the log goes on in a new segment.
                let next = self.catalog.new_segment();
                return self.catalog.commit(|catalog| catalog.roll(next, 0)).await;
            };
            // What lies beyond the last write has the same salt as the next one, so it must go first.
            self.directory.synced(file.truncate(bytes).await)?;
            let allocated_bytes = self.grow(&*file, bytes, bytes + 2 * BLOCK, floor_bytes).await?;
            SegmentFile { file, allocated_bytes }
        };
        self.catalog
            .commit(|catalog| {
                catalog.phase = Phase::Writing;
                catalog.open_mut().bytes = bytes.max(BLOCK);
            })
            .await?;
        self.open_file.replace(Some(open));
        Ok(())
    }
}

/// The most that an entry adds to a segment: a write of its own.
fn entry_bytes(data_bytes: usize) -> u64 {
    let lead_bytes =
        if data_bytes < ALIGNED_ENTRY_BYTES { WRITE_HEADER_BYTES + RECORD_HEADER_BYTES } else { BLOCK_BYTES };
    padded_bytes((lead_bytes + data_bytes) as u64)
}
