//! Reading a partition from any core of any node. Only committed events at or above the retention floor are seen.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::{Retry, unexpected};
use weirline_record::{Address, Batch, NodeId, Offset};
use weirline_replica::{GroupId, ReadError};

use super::{Replica, Room};
use crate::rpc::{Request, Response};
use crate::shard::Shard;
use crate::{Code, Problem};

/// The wait before a replica that did not answer is asked again.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct StoredBatch {
    pub(crate) offset: Offset,
    /// When its leader appended it.
    pub(crate) stored_ms: u64,
    pub(crate) batch: Batch,
}

/// Batches that follow one another. The first may begin before the offset that was asked for.
pub(crate) struct Chunk {
    pub(crate) batches: Vec<StoredBatch>,
    /// If it is above the offset that was asked for, the events between are gone.
    pub(crate) start_offset: Offset,
    pub(crate) end_offset: Offset,
}

/// A [`Chunk`] on its way between cores.
#[derive(Serialize, Deserialize)]
pub(crate) struct RawChunk {
    /// Each batch's offset and time.
    offsets: Vec<(Offset, u64)>,
    #[serde(skip)]
    pub(crate) batches: Vec<Bytes>,
    start_offset: Offset,
    end_offset: Offset,
}

/// A partition, as its leader sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogState {
    pub(crate) leader: NodeId,
    pub(crate) start_offset: Offset,
    pub(crate) end_offset: Offset,
    pub(crate) stored_bytes: u64,
    /// The replicas that are live and caught up.
    pub(crate) in_step: Vec<NodeId>,
    pub(crate) full: bool,
}

fn chunk_of(answer: Result<Response, Problem>) -> Result<Chunk, Problem> {
    let Response::Chunk(RawChunk { offsets, batches, start_offset, end_offset }) = answer? else { return unexpected() };
    let stored = |((offset, stored_ms), bytes)| Ok(StoredBatch { offset, stored_ms, batch: Batch::trusted(bytes)? });
    let batches = offsets.into_iter().zip(batches).map(stored).collect::<Result<_, Problem>>()?;
    Ok(Chunk { batches, start_offset, end_offset })
}

impl Shard {
    /// The core of this node that has a filled replica of `group`.
    fn own_replica(&self, group: GroupId) -> Option<Address> {
        let state = self.state();
        state.topics.partition(group)?.replica_on(self.address.node).filter(|replica| replica.filled)?;
        state.address_of(group, self.address.node)
    }

    /// Reads this node's replica, which may be a little behind the leader; failing that, the leader's.
    pub(crate) async fn read(
        self: &Rc<Self>,
        group: GroupId,
        from: Offset,
        max_bytes: usize,
    ) -> Result<Chunk, Problem> {
        if let Some(own) = self.own_replica(group)
            && let Ok(chunk) =
                chunk_of(self.call(own, Request::Read { group, from, max_bytes, leader_only: false }).await)
        {
            return Ok(chunk);
        }
        self.read_latest(group, from, max_bytes).await
    }

    /// Reads the leader's replica, which has every acknowledged event unless it has just been deposed.
    pub(crate) async fn read_latest(
        self: &Rc<Self>,
        group: GroupId,
        from: Offset,
        max_bytes: usize,
    ) -> Result<Chunk, Problem> {
        chunk_of(
            self.call_leader(group, Request::Read { group, from, max_bytes, leader_only: true }, Retry::Always).await,
        )
    }

    /// The end offset once it is beyond `past`. It gives `past` after `limit`, and sooner if no replica answers.
    pub(crate) async fn wait_for_events(self: &Rc<Self>, group: GroupId, past: Offset, limit: Duration) -> Offset {
        // A remote replica can die without a word, so it is asked for a short while at a time.
        let remote_limit = limit.min(self.settings.timing.lease() / 2);
        let leader =
            self.leaders.holders_of(group).into_iter().next().filter(|leader| Some(*leader) != self.own_replica(group));
        for (to, limit) in
            self.own_replica(group).map(|own| (own, limit)).into_iter().chain(leader.map(|to| (to, remote_limit)))
        {
            let request = Request::WaitForEvents { group, past, limit };
            if let Ok(Response::Offset(end)) = self.call_within(to, request, limit.saturating_add(remote_limit)).await {
                return end.max(past);
            }
        }
        self.runtime.sleep(PAUSE.min(limit)).await;
        past
    }

    pub(crate) async fn describe(self: &Rc<Self>, group: GroupId, limit: Duration) -> Result<LogState, Problem> {
        match self.call_leader_within(group, Request::Describe(group), Retry::Always, limit).await? {
            Response::Described(state) => Ok(state),
            _ => unexpected(),
        }
    }

    /// An end that covers every acknowledged event. It costs a round among the replicas.
    pub(crate) async fn latest_end(self: &Rc<Self>, group: GroupId) -> Result<Offset, Problem> {
        self.confirmed_end(group, self.settings.timing.request_timeout()).await
    }

    /// The start and end offsets, from the leader. For a moment that may be a deposed one, whose end is too low.
    pub(crate) async fn bounds(self: &Rc<Self>, group: GroupId) -> Result<(Offset, Offset), Problem> {
        let state = self.describe(group, self.settings.timing.request_timeout()).await?;
        Ok((state.start_offset, state.end_offset))
    }

    /// The first offset stored at or after `time_ms`, by the broker's clock.
    pub(crate) async fn offset_at_time(self: &Rc<Self>, group: GroupId, time_ms: u64) -> Result<Offset, Problem> {
        match self.call_leader(group, Request::OffsetAtTime { group, time_ms }, Retry::Always).await? {
            Response::Offset(offset) => Ok(offset),
            _ => unexpected(),
        }
    }

    pub(super) fn start_offset(&self, replica: &Replica) -> Offset {
        let floor = self.state().topics.partition(replica.id).map(|partition| partition.floor);
        replica.group.start_offset().max(floor.unwrap_or_default())
    }

    /// A replica that can be read, and that has the event at `from` or will receive it.
    fn sound_replica(&self, group: GroupId, from: Offset) -> Result<Rc<Replica>, Problem> {
        let replica = self.replica(group)?;
        // A follower without room takes no entries while the others go on, so its end is not the log's.
        if from >= replica.group.end_offset() && replica.group.is_disk_full() && !replica.group.is_ready_leader() {
            return Err(self.leaders.not_leader(group));
        }
        replica.group.fault().map_or(Ok(replica), |cause| Err(self.leaders.fenced(group, &cause)))
    }

    pub(super) fn unreadable(&self, group: GroupId, error: &ReadError) -> Problem {
        Problem::new(
            Code::Fenced,
            format!("{} cannot be read on node {}: {error}", self.name_of(group), self.address.node),
        )
    }

    pub(crate) async fn read_here(
        &self,
        group: GroupId,
        from: Offset,
        max_bytes: usize,
        leader_only: bool,
    ) -> Result<RawChunk, Problem> {
        let replica = if leader_only { self.led_replica(group)? } else { self.sound_replica(group, from)? };
        let mut start_offset = self.start_offset(&replica);
        let entries = loop {
            let from = from.max(start_offset);
            if from >= replica.group.end_offset() {
                break Vec::new();
            }
            match replica.group.read(from, max_bytes).await {
                // An entry without data stands for events that a repair gave up, or that a backup did not hold.
                Ok(entries) => match entries.first().filter(|first| first.data.is_empty()) {
                    Some(lost) => start_offset = lost.end_offset(),
                    None => break entries,
                },
                Err(ReadError::BelowStart(start)) if start > from => start_offset = start,
                Err(error) => return Err(self.unreadable(group, &error)),
            }
        };
        let whole = entries.into_iter().take_while(|entry| !entry.data.is_empty());
        let (offsets, batches) = whole.map(|entry| ((entry.offset, entry.timestamp_ms), entry.data)).unzip();
        Ok(RawChunk { offsets, batches, start_offset, end_offset: replica.group.end_offset().max(start_offset) })
    }

    pub(crate) async fn wait_here(&self, group: GroupId, past: Offset, limit: Duration) -> Result<Offset, Problem> {
        let replica = self.sound_replica(group, past)?;
        let is_held = || self.sound_replica(group, past).is_ok_and(|now| Rc::ptr_eq(&now, &replica));
        self.runtime
            .timeout(limit, replica.ledger.grew.until(|| replica.group.end_offset() > past || !is_held()))
            .await;
        Ok(replica.group.end_offset())
    }

    pub(crate) fn describe_here(&self, group: GroupId) -> Result<LogState, Problem> {
        let replica = self.led_replica(group)?;
        let status = replica.group.status();
        Ok(LogState {
            leader: self.address.node,
            start_offset: self.start_offset(&replica),
            end_offset: replica.group.end_offset(),
            stored_bytes: status.stored_bytes,
            in_step: status.in_step.iter().map(|replica| replica.node).collect(),
            full: Room::of(self, &replica.group) != Room::Enough,
        })
    }

    pub(crate) async fn offset_at_time_here(&self, group: GroupId, time_ms: u64) -> Result<Offset, Problem> {
        let replica = self.led_replica(group)?;
        let offset = replica.group.offset_at_time(time_ms).await.map_err(|error| self.unreadable(group, &error))?;
        Ok(offset.max(self.start_offset(&replica)))
    }
}
