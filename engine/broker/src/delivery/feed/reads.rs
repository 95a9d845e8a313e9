//! Reading for the feeds of one core. They share each read and each wait for new events, so that a thousand
//! subscribers at the tail of a partition ask its log once.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use weirline_control::DEAD_LETTERS;
use weirline_control::delivery::{CursorId, Lane, SubscriberKey};
use weirline_partition::{Chunk, StoredBatch};
use weirline_record::{Event, Offset, PartitionId};
use weirline_replica::GroupId;

use super::{SharedFeed, Stage, shutting_down};
use crate::Problem;
use crate::delivery::dispatcher::{Page, Piece, Read};
use crate::shard::Shard;

pub(super) const DEAD_LETTER_LOG: GroupId = GroupId { topic: DEAD_LETTERS, partition: PartitionId(0) };

/// After this long a read no longer holds up pulls or the reads of other partitions.
const LATE_AFTER: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long one wait for new events lasts, and so how long a tail outlives its last follower.
const WATCH_LIMIT: Duration = Duration::from_secs(2);
const LETTER_READ_BYTES: usize = 64 << 10;
const REPLAYS_PER_READ: usize = 1_024;

type SharedRead = Shared<oneshot::Receiver<Result<Page, Problem>>>;

#[derive(Default)]
pub(super) struct Reads {
    under_way: RefCell<BTreeMap<(GroupId, u64, usize), SharedRead>>,
    tails: RefCell<BTreeMap<GroupId, Tail>>,
}

/// A partition whose end some feeds follow.
struct Tail {
    end: Offset,
    followers: BTreeSet<SubscriberKey>,
}

/// Tries a dispatcher's read until it succeeds or is no longer wanted.
pub(super) async fn serve(shard: Rc<Shard>, feed: SharedFeed, read: Read) {
    let group = feed.borrow().group(read.cursor.partition);
    let late = || {
        feed.borrow_mut().dispatcher.read_is_late(&read);
        feed.borrow().wake.notify();
    };
    let mut warned = false;
    while feed.borrow().dispatcher.awaits(&read) {
        let mut fetching = pin!(fetch(&shard, group, (read.cursor, read.lane), read.from, read.max_bytes, read.exists));
        let fetched = match shard.runtime.timeout(LATE_AFTER, fetching.as_mut()).await {
            Some(fetched) => fetched,
            None => {
                late();
                fetching.await
            }
        };
        match fetched {
            Ok(page) => {
                feed.borrow_mut().dispatcher.take_page(&read, page);
                return feed.borrow().wake.notify();
            }
            Err(problem) => {
                if !std::mem::replace(&mut warned, true) && feed.borrow().dispatcher.awaits(&read) {
                    tracing::warn!("delivery waits for a read of {}: {problem}", shard.name_of(group));
                }
                late();
                shard.runtime.sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// The events of a cursor's lane from `from` on. If `exists`, a replica that has not got that far is waited for.
pub(super) async fn fetch(
    shard: &Rc<Shard>,
    group: GroupId,
    (cursor, lane): (CursorId, Lane),
    from: u64,
    max_bytes: usize,
    exists: bool,
) -> Result<Page, Problem> {
    let page = match lane {
        Lane::Log if exists => read_existing(shard, group, from, max_bytes).await?,
        Lane::Log => read(shard, group, from, max_bytes).await?,
        Lane::Replay => return read_replays(shard, cursor, from, max_bytes).await,
    };
    // A track that knows an end reads no further by itself, so whoever learns one must also hear when it moves.
    Ok(Page { end: follow(shard, group, cursor.key, Offset(page.end)).0, ..page })
}

/// The events at these offsets of the dead-letter log, or as many of the first as make up `max_bytes`. `None` stands
/// for one that is no longer there.
pub async fn read_letters(
    shard: &Rc<Shard>,
    pointers: impl IntoIterator<Item = Offset>,
    max_bytes: usize,
) -> Result<Vec<Option<Event>>, Problem> {
    let (mut events, mut bytes) = (Vec::new(), 0);
    let mut at_hand: BTreeMap<u64, Event> = BTreeMap::new();
    for Offset(pointer) in pointers {
        if !at_hand.contains_key(&pointer) {
            let page = read_existing(shard, DEAD_LETTER_LOG, pointer, LETTER_READ_BYTES).await?;
            at_hand = page.pieces.into_iter().flat_map(|piece| (piece.position..).zip(piece.events)).collect();
        }
        // A copy, since the letters of one cursor lie scattered and each would keep a whole read alive.
        let event = at_hand.get(&pointer).map(|event| event.view().to_event());
        bytes += event.as_ref().map_or(0, |event| event.bytes().len());
        events.push(event);
        if bytes >= max_bytes {
            break;
        }
    }
    Ok(events)
}

async fn read_replays(shard: &Rc<Shard>, cursor: CursorId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let replays = |cursor: &weirline_control::delivery::Cursor| {
        let replays = cursor.replays.range(from..).take(REPLAYS_PER_READ);
        (replays.map(|(&generation, &replay)| (generation, replay)).collect::<Vec<_>>(), cursor.next_generation)
    };
    let (replays, end) = shard.state().delivery.cursor(cursor).map(replays).unwrap_or_default();
    let events = read_letters(shard, replays.iter().map(|(_, replay)| replay.stored_at), max_bytes).await?;
    let mut page = Page { end, searched: end, ..Page::default() };
    for ((position, replay), event) in replays.into_iter().zip(events) {
        page.searched = position + 1;
        page.pieces.extend(event.map(|event| Piece {
            position,
            offset: replay.offset,
            events: event.into(),
            stored_ms: None,
        }));
    }
    Ok(page)
}

async fn read_existing(shard: &Rc<Shard>, group: GroupId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let give_up_at = shard.runtime.now() + shard.settings.timing.request_timeout();
    loop {
        let page = read(shard, group, from, max_bytes).await?;
        if page.start > from || page.searched > from || page.pieces.last().is_some_and(|piece| piece.end() > from) {
            return Ok(page);
        }
        if shard.runtime.now() >= give_up_at {
            return Err(Problem::unavailable(format!("the replica at hand has not reached offset {from}")));
        }
        shard.wait_for_events(group, Offset(from.max(page.end)), RETRY_DELAY).await;
    }
}

async fn read(shard: &Rc<Shard>, group: GroupId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let key = (group, from, max_bytes);
    let start_read = || {
        let (shard, (answer, answered)) = (shard.clone(), oneshot::channel());
        shard.runtime.clone().spawn(async move {
            let page = read_alone(&shard, group, from, max_bytes).await;
            shard.feeds.reads.under_way.borrow_mut().remove(&key);
            let _ = answer.send(page);
        });
        answered.shared()
    };
    let answered = shard.feeds.reads.under_way.borrow_mut().entry(key).or_insert_with(start_read).clone();
    answered.await.unwrap_or_else(|_| Err(shutting_down()))
}

async fn read_alone(shard: &Rc<Shard>, group: GroupId, from: u64, max_bytes: usize) -> Result<Page, Problem> {
    let Chunk { batches, start_offset, end_offset } = shard.read(group, Offset(from), max_bytes).await?;
    let piece = |StoredBatch { offset, stored_ms, batch }| Piece {
        position: offset.0,
        offset,
        events: batch.events(),
        stored_ms: Some(stored_ms),
    };
    // A chunk's start may be the end of a stretch that a repair gave up, with events still kept below it.
    let floor = shard.state().topics.partition(group).map_or(Offset(0), |partition| partition.floor);
    Ok(Page {
        pieces: batches.into_iter().map(piece).collect(),
        start: floor.0,
        end: end_offset.0,
        searched: start_offset.0,
    })
}

/// Has a feed told whenever the partition grows, and returns the furthest end known now.
fn follow(shard: &Rc<Shard>, group: GroupId, follower: SubscriberKey, end: Offset) -> Offset {
    let mut tails = shard.feeds.reads.tails.borrow_mut();
    let tail = tails.entry(group).or_insert_with(|| {
        shard.runtime.spawn(watch(shard.clone(), group));
        Tail { end, followers: BTreeSet::new() }
    });
    tail.followers.insert(follower);
    end.max(tail.end)
}

async fn watch(shard: Rc<Shard>, group: GroupId) {
    let tails = &shard.feeds.reads.tails;
    while shard.feeds.stage.get() != Stage::Stopped && !tails.borrow()[&group].followers.is_empty() {
        let known = tails.borrow()[&group].end;
        let end = shard.wait_for_events(group, known, WATCH_LIMIT * shard.partitions.replicas.slowdown()).await;
        let (mut tails, feeds) = (tails.borrow_mut(), shard.feeds.open.borrow());
        let tail = tails.get_mut(&group).expect("only this task removes it");
        tail.end = end.max(known);
        tail.followers.retain(|key| {
            let Some(mut feed) = feeds.get(key).map(|feed| feed.borrow_mut()) else { return false };
            if end > known {
                feed.dispatcher.grown(group.partition, end);
                feed.wake.notify();
            }
            feed.dispatcher.epoch(group.partition).is_some()
        });
    }
    tails.borrow_mut().remove(&group);
}
