//! The handle through which the engine uses one replica.

use std::future::Future;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use weirline_record::Offset;
use weirline_store::{Disk, Entry, Journal, SegmentInfo};

use crate::cache::within;
use crate::error::{LeadershipLost, ProposeError, ReadError};
use crate::ids::{GroupId, ReplicaId};
use crate::members::Members;
use crate::replica::{self, Ending, Shared};

/// The state that a group's entries build. It is called with nothing of the group borrowed.
pub trait Machine {
    /// Takes each committed proposal once, in order. An error fences the replica.
    fn apply(&self, entry: &Entry) -> Result<(), String>;
    /// The state as of the last `apply`.
    fn checkpoint(&self) -> Bytes;
    /// Replaces the state with that after entry `index`: at open, and when a peer's checkpoint is installed.
    fn restore(&self, index: u64, state: Bytes) -> Result<(), String>;
    /// The leader, term, readiness, members, start offset or fault has changed, or the end offset has moved
    /// without an `apply`.
    fn changed(&self);
}

/// Which replica to open, and where.
pub struct GroupSpec {
    pub id: GroupId,
    pub replica: ReplicaId,
    pub disk: Rc<dyn Disk>,
    pub directory: PathBuf,
    pub segment_bytes: u64,
    /// The journal of this core on the directory's device, for small commits.
    pub journal: Option<Journal>,
    /// The first voters, the same on each of them; used only if the directory holds no entries. The first of them
    /// campaigns at once. `None` opens an empty replica that waits for a leader.
    pub bootstrap: Option<Vec<ReplicaId>>,
    /// Drops entries once a checkpoint covers them, may use the disk's reserve, and lets its commits wait for others'.
    pub compact: bool,
}

/// Where a proposal stands in the leader's log. It is not yet committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub index: u64,
    pub term: u64,
    pub offset: Offset,
    pub timestamp_ms: u64,
}

/// One replica's view of its group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub voters: Vec<ReplicaId>,
    pub learners: Vec<ReplicaId>,
    /// A majority might forget, in a crash, that the last change of members is committed. Those who left must stay.
    pub members_are_new: bool,
    /// On a leader, the members that answer and are caught up, itself included. Empty elsewhere.
    pub in_sync: Vec<ReplicaId>,
    pub stored_bytes: u64,
    pub last_index: u64,
    pub commit_index: u64,
    pub asleep: bool,
    pub disk_full: bool,
    /// It is settling a torn tail or repairing damage, and will not campaign until that is safe.
    pub recovering: bool,
    /// The voters whose answer a torn tail is waiting for.
    pub unheard: Vec<ReplicaId>,
}

/// One replica of a group. It runs until [`Group::close`] or [`Group::destroy`], whatever becomes of the handles.
#[derive(Clone)]
pub struct Group(pub(crate) Rc<Shared>);

impl Group {
    pub fn id(&self) -> GroupId {
        self.0.id
    }

    pub fn leader(&self) -> Option<ReplicaId> {
        self.0.replica().raft.leader()
    }

    pub fn term(&self) -> u64 {
        self.0.replica().raft.term()
    }

    /// Whether this replica leads and has applied an entry of its own term, and so everything committed before.
    pub fn is_ready_leader(&self) -> bool {
        self.0.replica().is_ready_leader()
    }

    pub fn start_offset(&self) -> Offset {
        self.0.log.base().offset
    }

    /// The offset after the last applied event.
    pub fn end_offset(&self) -> Offset {
        self.0.replica().applier.applied().offset.max(self.start_offset())
    }

    /// The last entry that the machine's state includes.
    pub fn applied_index(&self) -> u64 {
        self.0.replica().applier.machine().index
    }

    /// Why this replica is fenced. Damage stops being a fault when a peer with a good copy turns up.
    pub fn fault(&self) -> Option<String> {
        self.0.replica().fault().map(str::to_owned)
    }

    /// Whether a write or a sync has failed. Only opening the replica again can end that.
    pub fn has_failed_write(&self) -> bool {
        self.0.log.fault().is_some()
    }

    /// Whether its only fault is a lost checkpoint, which any peer that calls can replace.
    pub fn awaits_checkpoint(&self) -> bool {
        self.0.replica().awaits_checkpoint()
    }

    /// Tells the replica what its disk has free, so that it refuses what it could not write.
    pub fn note_free_space(&self, free_bytes: u64) {
        self.0.log.note_free_space(free_bytes);
    }

    pub fn is_disk_full(&self) -> bool {
        self.0.replica().disk.is_full()
    }

    pub fn status(&self) -> Status {
        replica::status(&self.0.replica())
    }

    /// Appends an entry that holds `events` events. Call order is log order.
    pub fn propose(&self, data: Bytes, events: u32) -> Result<Proposal, ProposeError> {
        self.0.with(|replica| replica.propose(data, events, None, None))
    }

    /// As [`Group::propose`], for a caller that knows the CRC-32 of `data`.
    pub fn propose_summed(&self, data: Bytes, events: u32, checksum: u32) -> Result<Proposal, ProposeError> {
        self.0.with(|replica| replica.propose(data, events, Some(checksum), None))
    }

    /// As [`Group::propose`], for an entry from a backup, which keeps the time that it was first stored at.
    pub fn propose_dated(&self, data: Bytes, events: u32, timestamp_ms: u64) -> Result<Proposal, ProposeError> {
        self.0.with(|replica| replica.propose(data, events, None, Some(timestamp_ms)))
    }

    /// The offset that the next proposal would get.
    pub fn next_offset(&self) -> Offset {
        self.0.log.end().offset
    }

    /// Ends once the entry is applied here, or at once if it already is.
    pub fn committed(&self, index: u64, term: u64) -> impl Future<Output = Result<(), LeadershipLost>> + use<> {
        let outcome = self.0.with(|replica| replica.await_applied(index, term));
        async move { outcome.await.map_err(|_| LeadershipLost) }
    }

    /// The commit index at some moment during the call, confirmed by a majority. Only a leader can tell.
    pub async fn read_index(&self) -> Result<u64, LeadershipLost> {
        self.0.with(|replica| replica.await_read_index()).await.map_err(|_| LeadershipLost)
    }

    /// Applied entries that hold events, starting with the one that holds `from`: at least one unless `from` is at
    /// the end. An entry of kind [`Entry::LOST`] stands for events that an offline repair gave up.
    pub async fn read(&self, from: Offset, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        let Shared { id, manager, log, .. } = &*self.0;
        let (start, applied) = (self.start_offset(), self.0.replica().applier.applied());
        if from < start {
            return Err(ReadError::BelowStart(start));
        }
        if from >= applied.offset {
            return Ok(Vec::new());
        }
        let cached = manager.cache.borrow().index_of(*id, from);
        if let Some(index) = cached {
            manager.counts.borrow_mut().cache_reads += 1;
            let cache = manager.cache.borrow();
            let entries = cache.starting_at(*id, index).take_while(|entry| entry.index <= applied.index);
            return Ok(within(entries.filter(|entry| entry.events > 0), max_bytes).cloned().collect());
        }
        manager.counts.borrow_mut().disk_reads += 1;
        Ok(self.0.watch_for_damage(log.read_from(from, applied.index, max_bytes).await)?)
    }

    /// The offset of the first event stored at or after `ms`, or the end offset.
    pub async fn offset_at_time(&self, ms: u64) -> Result<Offset, ReadError> {
        let offset = self.0.watch_for_damage(self.0.log.offset_at_time(ms).await)?;
        Ok(offset.min(self.end_offset()))
    }

    /// Sets the membership to work towards whenever this replica leads. A goal without voters is ignored.
    pub fn set_members(&self, voters: Vec<ReplicaId>, learners: Vec<ReplicaId>) {
        self.0.with(|replica| replica.set_goal(Members::new(voters, learners)));
    }

    /// Says that the log of the voter `lost` is gone, so that a torn tail is settled without its answer.
    pub fn stop_waiting_for(&self, lost: ReplicaId) {
        self.0.with(|replica| replica.stop_waiting_for(lost));
    }

    /// Says that the voter `lost` can never return. If it was the only other one, this replica goes on without it.
    pub async fn outlive(&self, lost: ReplicaId) -> bool {
        self.stop_waiting_for(lost);
        self.0.finish(move |shared| async move { replica::outlive(&shared, lost).await }).await.unwrap_or(false)
    }

    /// Asks a leader to hand over. Nothing happens unless `to` is a voter that is in sync.
    pub fn transfer_leader(&self, to: ReplicaId) {
        self.0.with(|replica| replica.hand_over(to));
    }

    pub fn segments(&self) -> Vec<SegmentInfo> {
        self.0.log.segments()
    }

    /// Seals the open segment soon, if it has events.
    pub fn roll(&self) {
        self.0.request_roll();
    }

    /// Deletes the sealed segments that lie wholly below `offset`, as far as they are applied and checkpointed.
    pub async fn drop_before(&self, offset: Offset) {
        let applied = self.0.replica().applier.applied().index;
        let below = |segment: &SegmentInfo| segment.sealed && segment.end_offset <= offset;
        let segments = self.segments().into_iter().take_while(|it| below(it) && it.last_index <= applied);
        if let Some(last) = segments.last() {
            self.0.finish(move |shared| async move { shared.drop_through(last.last_index).await }).await;
        }
    }

    /// Checks about `max_bytes` more of the stored log, and starts a repair of what is damaged.
    /// Returns whether that completed a pass over the whole log.
    pub async fn scrub_step(&self, max_bytes: usize) -> bool {
        self.0.finish(move |shared| async move { shared.scrub(max_bytes).await }).await.unwrap_or(true)
    }

    /// Stops the replica and closes its files. Whatever waits on it fails.
    pub async fn close(&self) {
        self.0.end(Ending::Close).await;
    }

    /// Stops the replica and deletes its directory.
    pub async fn destroy(&self) {
        self.0.end(Ending::Destroy).await;
    }
}
