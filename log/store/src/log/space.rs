//! Taking disk space ahead of the writes, so that a full disk shows at an allocation, where nothing is at stake.
//!
//! A write starts only when the file is durably allocated to one block beyond it. Recovery relies on that block to
//! tell a file that was cut short from one that simply ends.

use std::rc::Rc;

use super::{Log, SegmentFile, State};
use crate::catalog::{Phase, Spare};
use crate::error::optional;
use crate::format::{self, BLOCK, RECORD_HEADER_BYTES, WRITE_HEADER_BYTES, padded_bytes};
use crate::names::{Name, SegmentId};
use crate::{DiskFile, WriteError};

const MIN_STEP_BYTES: u64 = 64 << 10;
const MAX_STEP_BYTES: u64 = 32 << 20;

impl State {
    /// How far to allocate ahead: little for a log that has written little.
    fn step_bytes(&self) -> u64 {
        (self.recent_bytes / 2).clamp(MIN_STEP_BYTES, MAX_STEP_BYTES).next_multiple_of(BLOCK)
    }

    /// The size that the open segment's file must have for all that has been accepted.
    fn needed_bytes(&self) -> u64 {
        let pending: u64 = self.pending.iter().map(|(_, write)| write.bytes()).sum();
        self.catalog.open().bytes.max(BLOCK) + self.in_flight_bytes.unwrap_or(0) + pending + BLOCK
    }

    fn allocated_bytes(&self) -> u64 {
        self.open_file.as_ref().map_or(self.catalog.open().bytes, |open| open.allocated_bytes)
    }

    pub(super) fn new_segment(&mut self) -> Spare {
        let id = SegmentId { number: self.catalog.next_number, revision: 0 };
        Spare { id, salt: self.new_salt() }
    }

    pub(super) fn new_salt(&mut self) -> u64 {
        self.random.u64(..) ^ self.catalog.generation
    }

    /// Goes on in the spare, if there is one. It costs no I/O: the manifest already names it.
    pub(super) fn roll_into_spare(&mut self) -> bool {
        let (Some(spare), Some(file)) = (self.catalog.spare, self.spare_file.take()) else { return false };
        self.catalog.roll(spare, BLOCK);
        self.open_file = Some(file);
        self.upkeep_waits = false;
        true
    }
}

impl Log {
    /// Whether an entry with `bytes` of data fits in what is allocated, or in what the disk last had above the reserve.
    /// While it is false, [`Log::reserve`] looks again.
    pub fn has_room(&self, bytes: usize) -> bool {
        let state = self.state();
        let spare = state.spare_file.as_ref().map_or(0, |spare| spare.allocated_bytes - 2 * BLOCK);
        let free = state.free_bytes.saturating_sub(self.0.options.reserve_bytes);
        state.needed_bytes() + entry_bytes(bytes) <= (state.allocated_bytes() + spare).saturating_add(free)
    }

    /// Asks the disk anew whether an entry with `bytes` of data has room, and allocates it unless the log is resting.
    pub async fn reserve(&self, bytes: usize) -> Result<(), WriteError> {
        let _keeping = self.0.keeping.lock().await;
        self.state().check()?;
        self.state_mut().upkeep_waits = false;
        self.look_at_free_space().await?;
        if !self.has_room(bytes) {
            return Err(WriteError::Full);
        }
        let needed_bytes = (self.state().needed_bytes() + entry_bytes(bytes)).min(self.largest_file_bytes());
        self.grow_open(needed_bytes, self.0.options.reserve_bytes).await
    }

    fn largest_file_bytes(&self) -> u64 {
        self.0.options.segment_bytes.next_multiple_of(BLOCK) + BLOCK
    }

    pub(super) async fn look_at_free_space(&self) -> Result<u64, WriteError> {
        let free_bytes = match self.disk().capabilities().reports_free_space {
            true => self.acquired(self.disk().free_bytes(&self.0.directory).await)?,
            false => u64::MAX,
        };
        self.note_free_space(free_bytes);
        Ok(self.state().free_bytes)
    }

    /// Tells the log what its disk has free. By itself it looks only when it allocates, which may be long ago.
    pub fn note_free_space(&self, free_bytes: u64) {
        self.state_mut().free_bytes = free_bytes.max(self.0.options.hoped_free_bytes);
    }

    /// Grows a file from `size` to `needed_bytes` and a step beyond, as far as that leaves `floor_bytes` free.
    async fn grow(
        &self,
        file: &dyn DiskFile,
        size: u64,
        needed_bytes: u64,
        floor_bytes: u64,
    ) -> Result<u64, WriteError> {
        let free_bytes = self.look_at_free_space().await?;
        let most = size.saturating_add(free_bytes.saturating_sub(floor_bytes) / BLOCK * BLOCK);
        if most < needed_bytes {
            return Err(WriteError::Full);
        }
        // Only a part of what is left goes to one log, and none of the reserve is taken ahead of need.
        let spare_bytes = free_bytes.saturating_sub(self.0.options.reserve_bytes + needed_bytes.saturating_sub(size));
        let step_bytes = self.state().step_bytes().min(spare_bytes / 4 / BLOCK * BLOCK);
        let target = (needed_bytes + step_bytes).min(self.largest_file_bytes()).max(needed_bytes);
        self.acquired(file.allocate(target).await)?;
        self.synced(file.sync().await)?;
        self.state_mut().free_bytes = free_bytes.saturating_sub(target.saturating_sub(size));
        Ok(target)
    }

    async fn grow_open(&self, needed_bytes: u64, floor_bytes: u64) -> Result<(), WriteError> {
        let open = self.state().open_file.as_ref().map(|open| (open.file.clone(), open.allocated_bytes));
        let Some((file, size)) = open.filter(|(_, size)| *size < needed_bytes) else { return Ok(()) };
        let size = self.grow(&*file, size, needed_bytes, floor_bytes).await?;
        if let Some(open) = self.state_mut().open_file.as_mut().filter(|open| Rc::ptr_eq(&open.file, &file)) {
            open.allocated_bytes = open.allocated_bytes.max(size);
        }
        Ok(())
    }

    /// Whether the disk had enough above the reserve to be worth allocating ahead.
    fn may_allocate_ahead(&self, state: &State) -> bool {
        state.open_file.is_some() && state.free_bytes >= self.0.options.reserve_bytes + MIN_STEP_BYTES
    }

    pub(super) fn should_grow(&self) -> bool {
        let state = self.state();
        self.may_allocate_ahead(&state)
            && state.allocated_bytes() < self.largest_file_bytes()
            && state.allocated_bytes() < state.needed_bytes() + state.step_bytes() / 2
    }

    pub(super) fn should_prepare_spare(&self) -> bool {
        let state = self.state();
        self.may_allocate_ahead(&state)
            && state.catalog.spare.is_none()
            && state.catalog.open().bytes > BLOCK.max(self.0.options.segment_bytes / 2)
    }

    /// Needs the `keeping` lock.
    pub(super) async fn allocate_ahead(&self) -> Result<(), WriteError> {
        if self.should_grow() {
            let needed_bytes = self.state().allocated_bytes() + BLOCK;
            self.grow_open(needed_bytes, self.0.options.reserve_bytes).await?;
        }
        if self.should_prepare_spare() {
            self.prepare_spare(self.0.options.reserve_bytes).await?;
        }
        Ok(())
    }

    /// The open segment's file, once the first pending write fits in it. Needs the `writing` lock.
    pub(super) async fn make_room_for_next_write(&self) -> Result<Rc<dyn DiskFile>, WriteError> {
        // The write may grow during each wait, so it is measured again until nothing was waited for.
        loop {
            let (is_full, needed_bytes, floor_bytes, open) = {
                let state = self.state();
                state.check()?;
                let bytes = state.pending.front().map_or(0, |(_, write)| write.bytes());
                let open = state.open_file.as_ref().map(|open| (open.file.clone(), open.allocated_bytes));
                let is_full = state.catalog.is_full_for(bytes, self.0.options.segment_bytes);
                let floor_bytes = self.0.options.reserve_bytes / if bytes <= BLOCK { 16 } else { 2 };
                (is_full, state.catalog.open().bytes.max(BLOCK) + bytes + BLOCK, floor_bytes, open)
            };
            match open {
                None => self.wake(floor_bytes).await?,
                Some(_) if is_full => {
                    if !self.state_mut().roll_into_spare() {
                        let _keeping = self.0.keeping.lock().await;
                        self.prepare_spare(floor_bytes).await?;
                    }
                }
                Some((file, allocated_bytes)) if allocated_bytes >= needed_bytes => return Ok(file),
                Some(_) => self.grow_open(needed_bytes, floor_bytes).await?,
            }
        }
    }

    /// Makes a segment's file, durably, with room for a first write.
    async fn create_segment(&self, segment: Spare, floor_bytes: u64) -> Result<SegmentFile, WriteError> {
        let file = self.acquired(self.disk().create(&self.path(Name::Segment(segment.id))).await)?;
        let allocated_bytes = self.grow(&*file, 0, 3 * BLOCK, floor_bytes).await?;
        self.synced(file.write_synced(0, vec![format::first_block(segment.id, segment.salt)]).await.1)?;
        self.acquired(self.disk().sync_directory(&self.0.directory).await)?;
        Ok(SegmentFile { file, allocated_bytes })
    }

    /// Needs the `keeping` lock.
    async fn prepare_spare(&self, floor_bytes: u64) -> Result<(), WriteError> {
        if self.state().catalog.spare.is_some() {
            return Ok(());
        }
        let spare = self.state_mut().new_segment();
        let file = self.create_segment(spare, floor_bytes).await?;
        self.commit(|catalog| (catalog.spare, catalog.next_number) = (Some(spare), spare.id.number + 1)).await?;
        self.state_mut().spare_file = Some(file);
        Ok(())
    }

    /// Opens a resting log's segment for writing, and takes away the mark of a clean close.
    async fn wake(&self, floor_bytes: u64) -> Result<(), WriteError> {
        let _keeping = self.0.keeping.lock().await;
        let (id, salt, bytes) = {
            let state = self.state();
            let open = state.catalog.open();
            (open.id, open.salt, open.bytes)
        };
        let open = if bytes == 0 {
            self.create_segment(Spare { id, salt }, floor_bytes).await?
        } else {
            let Some(file) = self.acquired(optional(self.disk().open(&self.path(Name::Segment(id))).await))? else {
                // The file is gone. Its entries stay on record as damaged, and the log goes on in a new segment.
                let next = self.state_mut().new_segment();
                return self.commit(|catalog| catalog.roll(next, 0)).await;
            };
            // What lies beyond the last write has the same salt as the next one, so it must go first.
            self.synced(file.truncate(bytes).await)?;
            let allocated_bytes = self.grow(&*file, bytes, bytes + 2 * BLOCK, floor_bytes).await?;
            SegmentFile { file, allocated_bytes }
        };
        self.commit(|catalog| {
            catalog.phase = Phase::Writing;
            catalog.open_mut().bytes = bytes.max(BLOCK);
        })
        .await?;
        self.state_mut().open_file = Some(open);
        Ok(())
    }
}

/// The most that an entry adds to a segment: a write of its own.
fn entry_bytes(data_bytes: usize) -> u64 {
    padded_bytes((WRITE_HEADER_BYTES + RECORD_HEADER_BYTES + data_bytes) as u64)
}
