//! What a [`Reader`](crate::Reader) asks of a replica, and how this core's replicas answer.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Problem, Request};
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::replicas::{Replica, Replicas};
use crate::{LogState, Room, history};

/// To any replica of a partition, or to its leader alone.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Read {
    pub(crate) group: GroupId,
    pub(crate) from: Offset,
    pub(crate) max_bytes: usize,
    pub(crate) leader_only: bool,
}

impl Request for Read {
    const NAME: &'static str = "partition.read";
    type Response = RawChunk;

    fn response_payload(chunk: &mut RawChunk) -> Option<&mut Vec<Bytes>> {
        Some(&mut chunk.batches)
    }
}

/// A [`Chunk`](crate::Chunk) on its way between cores.
#[derive(Serialize, Deserialize)]
pub(crate) struct RawChunk {
    /// Each batch's offset and time.
    pub(crate) offsets: Vec<(Offset, u64)>,
    #[serde(skip)]
    pub(crate) batches: Vec<Bytes>,
    pub(crate) start_offset: Offset,
    pub(crate) next_offset: Offset,
    /// The version of the list of runs that the replica had when it began to read.
    pub(crate) compacted: u64,
    pub(crate) end_offset: Offset,
    /// The last attempt to grow the topic that the log has events after.
    pub(crate) mark: Option<weirline_control::GrowthMark>,
}

/// To any replica of a partition: give its end once that is beyond `past`, or after `limit`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WaitForEvents {
    pub(crate) group: GroupId,
    pub(crate) past: Offset,
    pub(crate) limit: Duration,
}

impl Request for WaitForEvents {
    const NAME: &'static str = "partition.wait";
    type Response = Offset;
}

/// To a partition's leader.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Describe(pub(crate) GroupId);

impl Request for Describe {
    const NAME: &'static str = "partition.describe";
    type Response = LogState;
}

/// To a partition's leader.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OffsetAtTime {
    pub(crate) group: GroupId,
    pub(crate) time_ms: u64,
}

impl Request for OffsetAtTime {
    const NAME: &'static str = "partition.offset_at_time";
    type Response = Offset;
}

/// To a partition's leader: its end, once a majority has confirmed that it leads.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ConfirmedEnd(pub(crate) GroupId);

impl Request for ConfirmedEnd {
    const NAME: &'static str = "partition.confirmed_end";
    type Response = Offset;
}

pub(crate) fn register(core: &Core, replicas: &Rc<Replicas>) {
    let peers = &core.peers;
    peers.handle(replicas, |replicas, request| async move { read(&replicas, request).await });
    peers.handle(replicas, |replicas, request| async move { wait_for_events(&replicas, request).await });
    peers.handle(replicas, |replicas, Describe(group)| async move { describe(&replicas, group) });
    peers.handle(replicas, |replicas, OffsetAtTime { group, time_ms }| async move {
        offset_at_time(&replicas, group, time_ms).await
    });
    peers.handle(replicas, |replicas, ConfirmedEnd(group)| async move { confirmed_end(&replicas, group).await });
}

/// A replica that can be read, and that has the event at `from` or will receive it.
fn sound_replica(replicas: &Replicas, group: GroupId, from: Offset) -> Result<Rc<Replica>, Problem> {
    let replica = replicas.get(group)?;
    // A follower without room takes no entries while the others go on, so its end is not the log's.
    if from >= replica.group.end_offset() && replica.group.is_disk_full() && !replica.group.is_ready_leader() {
        return Err(replicas.core.leaders.not_leader(group));
    }
    replica.group.fault().map_or(Ok(replica), |cause| Err(replicas.core.leaders.fenced(group, &cause)))
}

pub(crate) async fn read(
    replicas: &Replicas,
    Read { group, from, max_bytes, leader_only }: Read,
) -> Result<RawChunk, Problem> {
    let replica = if leader_only { replicas.led(group)? } else { sound_replica(replicas, group, from)? };
    let compacted = crate::compaction::version_of(&replicas.core, group);
    let mut start_offset = replica.start_offset(&replicas.core);
    let entries = loop {
        let from = from.max(start_offset);
        if from >= replica.group.end_offset() {
            break Vec::new();
        }
        let entries = history::read(replicas, &replica, from, max_bytes).await?;
        // An entry without data stands for events that have just expired, that a repair gave up, or that a backup did
        // not hold.
        match entries.first().filter(|first| first.data.is_empty()) {
            Some(lost) => start_offset = lost.end_offset(),
            None => break entries,
        }
    };
    let mut next_offset = from.max(start_offset);
    let whole = entries.into_iter().take_while(|entry| !entry.data.is_empty());
    let whole = whole.inspect(|entry| next_offset = entry.end_offset());
    let (offsets, batches): (Vec<_>, Vec<_>) =
        whole.map(|entry| ((entry.offset, entry.timestamp_ms), entry.data)).unzip();
    let mark = replica.machine.committed.borrow().growth.passed;
    // A replica that is behind may have been given runs beyond its log's end.
    let read_to = if offsets.is_empty() { start_offset } else { next_offset };
    Ok(RawChunk {
        mark,
        offsets,
        batches,
        start_offset,
        next_offset,
        compacted,
        end_offset: replica.group.end_offset().max(read_to),
    })
}

async fn wait_for_events(
    replicas: &Replicas,
    WaitForEvents { group, past, limit }: WaitForEvents,
) -> Result<Offset, Problem> {
    let replica = sound_replica(replicas, group, past)?;
    let is_held = || sound_replica(replicas, group, past).is_ok_and(|now| Rc::ptr_eq(&now, &replica));
    replicas
        .core
        .runtime
        .timeout(limit, replica.machine.grew.until(|| replica.group.end_offset() > past || !is_held()))
        .await;
    Ok(replica.group.end_offset())
}

pub(crate) fn describe(replicas: &Replicas, group: GroupId) -> Result<LogState, Problem> {
    let replica = replicas.led(group)?;
    let status = replica.group.status();
    Ok(LogState {
        leader: replicas.core.address.node,
        start_offset: replica.start_offset(&replicas.core),
        end_offset: replica.group.end_offset(),
        stored_bytes: status.stored_bytes + crate::compaction::list_of(&replicas.core, group).bytes(),
        log_start: replica.group.start_offset(),
        in_sync: status.in_sync.iter().map(|replica| replica.node).collect(),
        full: replicas.room(&replica.group) != Room::Enough,
    })
}

pub(crate) async fn offset_at_time(replicas: &Replicas, group: GroupId, time_ms: u64) -> Result<Offset, Problem> {
    let replica = replicas.led(group)?;
    let offset = history::offset_at_time(replicas, &replica, time_ms).await?;
    Ok(offset.max(replica.start_offset(&replicas.core)))
}

pub(crate) async fn confirmed_end(replicas: &Replicas, group: GroupId) -> Result<Offset, Problem> {
    let replica = replicas.led_and_current(group)?;
    let index = replica.group.read_index().await.map_err(|_| replicas.core.leaders.not_leader(group))?;
    while replica.group.applied_index() < index {
        replicas.led(group)?;
        // Raft's own entries reach no machine, so no signal tells of them.
        replicas.core.runtime.timeout(Duration::from_millis(5), replica.machine.grew.listen()).await;
    }
    Ok(replica.group.end_offset())
}
