//! Reading a partition from any core of any node. Only committed events at or above the retention floor are seen.
//! Whoever has been given an event has a view with every growth of the topic that came before it.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use weirline_archive::StoredBatch;
use weirline_core::{Core, Problem, Retry};
use weirline_record::{Address, Batch, Block, BlockError, NodeId, Offset, SharedEvent};
use weirline_replica::GroupId;

use crate::serve::{ConfirmedEnd, Describe, OffsetAtTime, RawChunk, Read, WaitForEvents};
use crate::{Follower, compaction, growth};

/// The wait before a replica that did not answer is asked again.
const PAUSE: Duration = Duration::from_millis(100);

/// A read gives no further batch once its events, opened, have this many times the bytes that were asked for.
const MOST_OPENED: usize = 32;

/// Batches in order, with holes between them only where compaction has removed events. The first may begin before the
/// offset that was asked for.
pub struct Chunk {
    pub batches: Vec<StoredBatch>,
    /// If it is above the offset that was asked for, the events between are gone.
    pub start_offset: Offset,
    /// Where to read on. The batches are all that there is up to it.
    pub next_offset: Offset,
    pub end_offset: Offset,
}

impl Chunk {
    /// The offsets from `from` on that compaction has emptied, up to `next_offset`.
    pub fn holes_from(&self, from: Offset) -> impl Iterator<Item = Range<Offset>> {
        let mut reached = from.max(self.start_offset);
        let batches = self.batches.iter().map(|stored| (stored.offset, stored.offset + stored.batch.count().into()));
        batches.chain([(self.next_offset, self.next_offset)]).filter_map(move |(start, end)| {
            let hole = reached..start;
            reached = reached.max(end);
            (!hole.is_empty()).then_some(hole)
        })
    }

    /// The events at `from` and beyond, in blocks. Each has its first offset and the time when it was stored.
    pub fn blocks_from(&self, from: Offset) -> impl Iterator<Item = (Offset, u64, Block)> {
        self.batches.iter().flat_map(move |stored| {
            let mut end = stored.offset;
            stored.batch.blocks().filter_map(move |mut block| {
                let first = end;
                end = end + block.count().into();
                if first < from {
                    block.split_to(u32::try_from(from.0 - first.0).unwrap_or(u32::MAX));
                }
                (!block.is_empty()).then(|| (first.max(from), stored.stored_ms, block))
            })
        })
    }

    /// The same one by one. A block is opened when its first event is reached.
    pub fn events_from(&self, from: Offset) -> impl Iterator<Item = (Offset, Result<SharedEvent, BlockError>)> {
        self.blocks_from(from).flat_map(|(first, _, block)| {
            let mut opened = block.open().map(|events| events.into_shared());
            (0..block.count().into()).map_while(move |at| {
                Some((first + at, opened.as_mut().map(Iterator::next).map_err(|it| *it).transpose()?))
            })
        })
    }
}

/// A partition, as its leader sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogState {
    pub leader: NodeId,
    pub start_offset: Offset,
    pub end_offset: Offset,
    pub stored_bytes: u64,
    /// Of its own log. Whatever is kept below that is in runs.
    pub log_start: Offset,
    /// The replicas that are live and caught up.
    pub in_sync: Vec<NodeId>,
    pub full: bool,
}

pub(crate) fn chunk_of(raw: RawChunk, max_bytes: usize) -> Result<Chunk, Problem> {
    let (mut batches, mut size) = (Vec::with_capacity(raw.batches.len()), 0);
    let mut next_offset = raw.next_offset;
    for ((offset, stored_ms), bytes) in raw.offsets.into_iter().zip(raw.batches) {
        if size / MOST_OPENED > max_bytes {
            next_offset = offset;
            break;
        }
        let batch = Batch::trusted(bytes)?;
        size += batch.size();
        // A batch without events only stands for a hole.
        batches.extend((batch.count() > 0).then_some(StoredBatch { offset, stored_ms, batch }));
    }
    Ok(Chunk { batches, start_offset: raw.start_offset, next_offset, end_offset: raw.end_offset })
}

pub struct Reader {
    pub(crate) core: Rc<Core>,
}

impl Reader {
    pub(crate) fn new(core: &Rc<Core>) -> Rc<Reader> {
        Rc::new(Reader { core: core.clone() })
    }

    /// Follows a partition as it grows, beginning at `from`.
    pub fn follow(self: &Rc<Self>, group: GroupId, from: Offset) -> Follower {
        Follower::new(self.clone(), group, from)
    }

    /// The core of this node that has a filled replica of `group`.
    fn own_replica(&self, group: GroupId) -> Option<Address> {
        let state = self.core.view.state();
        state.topics.partition(group)?.replica_on(self.core.address.node).filter(|replica| replica.filled)?;
        state.address_of(group, self.core.address.node)
    }

    /// Reads this node's replica, which may be a little behind the leader; failing that, the leader's.
    pub async fn read(&self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        let compacted = compaction::version_for(&self.core, group, from);
        if let Some(own) = self.own_replica(group)
            && let Ok(chunk) = self.core.peers.call(own, Read { group, from, max_bytes, leader_only: false }).await
            && chunk.compacted >= compacted
            && growth::await_outcome(&self.core, group, chunk.mark).await.is_ok()
            && let Ok(chunk) = chunk_of(chunk, max_bytes)
        {
            return Ok(chunk);
        }
        self.read_latest(group, from, max_bytes).await
    }

    /// Reads the leader's replica, which has every acknowledged event unless it has just been deposed.
    pub async fn read_latest(&self, group: GroupId, from: Offset, max_bytes: usize) -> Result<Chunk, Problem> {
        let request = Read { group, from, max_bytes, leader_only: true };
        let (runtime, compacted) = (&self.core.runtime, compaction::version_for(&self.core, group, from));
        let give_up_at = runtime.now() + self.core.settings.timing.request_timeout();
        let chunk = loop {
            let chunk = self.core.leaders.call(group, request.clone(), Retry::Always).await?;
            if chunk.compacted >= compacted {
                break chunk;
            }
            if runtime.now() >= give_up_at {
                let name = self.core.leaders.name_of(group);
                return Err(Problem::unavailable(format!("the leader of {name} is behind the metadata log")));
            }
            runtime.sleep(PAUSE / 5).await;
        };
        growth::await_outcome(&self.core, group, chunk.mark).await?;
        chunk_of(chunk, max_bytes)
    }

    /// The end offset once it is beyond `past`. It gives `past` after `limit`, and sooner if no replica answers.
    pub async fn wait_for_events(&self, group: GroupId, past: Offset, limit: Duration) -> Offset {
        // A remote replica can die without a word, so it is asked for a short while at a time.
        let remote_limit = limit.min(self.core.settings.timing.lease() / 2);
        let leader = self
            .core
            .leaders
            .holders_of(group)
            .into_iter()
            .next()
            .filter(|leader| Some(*leader) != self.own_replica(group));
        for (to, limit) in
            self.own_replica(group).map(|own| (own, limit)).into_iter().chain(leader.map(|to| (to, remote_limit)))
        {
            let request = WaitForEvents { group, past, limit };
            if let Ok(end) = self.core.peers.call_within(to, request, limit.saturating_add(remote_limit)).await {
                return end.max(past);
            }
        }
        self.core.runtime.sleep(PAUSE.min(limit)).await;
        past
    }

    pub async fn describe(&self, group: GroupId, limit: Duration) -> Result<LogState, Problem> {
        self.core.leaders.call_within(group, Describe(group), Retry::Always, limit).await
    }

    /// An end that covers every event acknowledged before the call: a deposed leader cannot give one.
    pub async fn confirmed_end(&self, group: GroupId, limit: Duration) -> Result<Offset, Problem> {
        self.core.leaders.call_within(group, ConfirmedEnd(group), Retry::Always, limit).await
    }

    /// [`Reader::confirmed_end`] within the request timeout. It costs a round among the replicas.
    pub async fn latest_end(&self, group: GroupId) -> Result<Offset, Problem> {
        self.confirmed_end(group, self.core.settings.timing.request_timeout()).await
    }

    /// The start and end offsets, from the leader. For a moment that may be a deposed one, whose end is too low.
    pub async fn bounds(&self, group: GroupId) -> Result<(Offset, Offset), Problem> {
        let state = self.describe(group, self.core.settings.timing.request_timeout()).await?;
        Ok((state.start_offset, state.end_offset))
    }

    /// The first offset stored at or after `time_ms`, by the broker's clock.
    pub async fn offset_at_time(&self, group: GroupId, time_ms: u64) -> Result<Offset, Problem> {
        self.core.leaders.call(group, OffsetAtTime { group, time_ms }, Retry::Always).await
    }
}
