//! The dispatcher: which event goes to which consumer, and what its settlement changes.
//!
//! One [`Dispatcher`] serves the cursors that a node holds for one subscriber. It does no I/O and reads no clock.
//! Its caller gives it inputs and the time, and asks what to do:
//!
//! - [`Dispatcher::poll_read`], answered by [`Dispatcher::take_page`];
//! - [`Dispatcher::take_writes`], answered by [`Dispatcher::written`]. A settlement may be confirmed only when the
//!   first write taken after it is durable;
//! - [`Dispatcher::poll_burial`], whose steps [`Burial`] describes;
//! - [`Dispatcher::deadline`], answered by [`Dispatcher::tick`].
//!
//! Every answer carries the epoch that it was asked in, and is dropped if the cursor has moved on since.

mod burial;
mod index;
mod keys;
mod policy;
mod scan;
mod spans;
mod track;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

pub use burial::Burial;
use index::{Index, Summary};
pub use policy::{Now, Policy};
pub use scan::Order;
use scan::Turn;
use track::{Retry, Rules, Track};
use weirline_meta::delivery::{Cursor, CursorId, CursorWrite, Lane, SubscriberKey};
use weirline_record::{Epoch, Offset, PartitionId};
pub use window::{Page, Piece};

use super::{DeliveryRange, SettleStatus, Settlement};

/// How much one read asks for.
const READ_AHEAD_BYTES: usize = 1 << 20;
const READ_AGAIN_BYTES: usize = 256 << 10;
/// No read starts while a dispatcher holds, or is about to hold, this much payload.
const BUFFER_BYTES: usize = 16 << 20;
/// The most unsettled ranges, or keyed events of an ordered subscription, shared out among the partitions. A partition
/// at its share delivers nothing new until some are settled.
const BACKLOG: usize = 1 << 18;
const LEAST_BACKLOG: usize = 256;

/// One stream or pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(pub u64);

type TrackId = (PartitionId, Lane);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Ahead,
    Again,
}

/// A request for the events of a lane from one position on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    pub cursor: CursorId,
    pub lane: Lane,
    pub epoch: Epoch,
    pub from: u64,
    pub max_bytes: usize,
    /// Whether `from` is known to have been written, so that a page that ends before it is no answer.
    pub exists: bool,
    purpose: Purpose,
}

pub struct Dispatcher {
    key: SubscriberKey,
    partitions: u32,
    policy: Policy,
    random: fastrand::Rng,
    tracks: BTreeMap<TrackId, (Track, Summary)>,
    index: Index,
    held: u64,
    /// Whether a consumer has asked for events since the last rest. Nothing is read otherwise.
    wanted: bool,
    /// The reads under way that are expected back soon.
    prompt_reads: BTreeSet<Read>,
    burying: bool,
    last_filled: Option<TrackId>,
    last_read: Option<TrackId>,
    last_buried: Option<TrackId>,
}

impl Dispatcher {
    /// `partitions` is the topic's number of them; `seed` drives the jitter.
    pub fn new(key: SubscriberKey, partitions: u32, policy: Policy, seed: u64) -> Dispatcher {
        Dispatcher {
            key,
            partitions: partitions.max(1),
            policy,
            random: fastrand::Rng::with_seed(seed),
            tracks: BTreeMap::new(),
            index: Index::default(),
            held: 0,
            wanted: false,
            prompt_reads: BTreeSet::new(),
            burying: false,
            last_filled: None,
            last_read: None,
            last_buried: None,
        }
    }

    /// A change of `ordered` must come with a new epoch for every cursor.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    /// Says that this node holds `cursor`. In a new epoch all is forgotten but what the cursor records.
    pub fn hold(&mut self, partition: PartitionId, cursor: &Cursor, now: Now) {
        if self.epoch(partition) != Some(cursor.epoch) {
            self.release(partition);
            self.held += 1;
        }
        let paused = self.tracks.get(&(partition, Lane::Log)).is_some_and(|(track, _)| track.paused);
        let replayed = cursor.next_generation > 1;
        for lane in [Lane::Log].into_iter().chain(replayed.then_some(Lane::Replay)) {
            let id = CursorId { key: self.key, partition };
            let recover = || (Track::recover(id, lane, cursor.epoch, cursor.progress(lane), now), Summary::default());
            self.tracks.entry((partition, lane)).or_insert_with(recover);
            self.update((partition, lane), |track, _| {
                if lane == Lane::Replay {
                    (track.end, track.paused) = (Some(cursor.next_generation), paused);
                }
            });
        }
    }

    /// Says that this node does not hold the partition's cursor. It must not be held again in the same epoch unless it
    /// was quiet.
    pub fn release(&mut self, partition: PartitionId) {
        for lane in [Lane::Log, Lane::Replay] {
            if let Some((_, summary)) = self.tracks.remove(&(partition, lane)) {
                self.index.replace((partition, lane), summary, Summary::default());
                self.held -= u64::from(lane == Lane::Log);
                self.prompt_reads.retain(|read| read.cursor.partition != partition);
            }
        }
    }

    /// The epoch in which the partition's cursor is held, if it is.
    pub fn epoch(&self, partition: PartitionId) -> Option<Epoch> {
        self.tracks.get(&(partition, Lane::Log)).map(|(track, _)| track.epoch)
    }

    /// The partitions whose cursors are held.
    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.tracks.keys().filter(|(_, lane)| *lane == Lane::Log).map(|&(partition, _)| partition)
    }

    /// Stops or resumes deliveries from one partition. Those that are open can still be settled.
    pub fn pause(&mut self, partition: PartitionId, paused: bool) {
        for lane in [Lane::Log, Lane::Replay] {
            self.update((partition, lane), |track, _| track.paused = paused);
        }
    }

    /// Says that the partition's log now reaches `end`.
    pub fn grown(&mut self, partition: PartitionId, end: Offset) {
        self.update((partition, Lane::Log), |track, _| track.end = track.end.max(Some(end.0)));
    }

    /// Adds to `order` what can go out now, taking the partitions in turn.
    pub fn fill(&mut self, order: &mut Order, now: Now) {
        self.wanted = true;
        self.tick(now);
        // Each node takes its share of the limit, so that together they keep it.
        let limit = (self.policy.max_in_flight * self.held / u64::from(self.partitions)).max(1);
        let backlog_limit = self.backlog_limit();
        while self.index.open < limit
            && !order.is_full()
            && let Some(id) = next_after(&self.index.fillable, self.last_filled)
        {
            self.last_filled = Some(id);
            let slots = limit - self.index.open;
            self.update(id, |track, (policy, _)| track.fill(&mut Turn { order, slots, policy, backlog_limit, now }));
        }
    }

    /// Applies a consumer's word on one range. `Ok` holds only once the next write is durable, except for an extend.
    pub fn settle(&mut self, range: &DeliveryRange, settlement: &Settlement, now: Now) -> SettleStatus {
        let Some((lane, positions)) = range.positions() else { return SettleStatus::Unknown };
        if self.epoch(range.cursor.partition) != Some(range.cursor.epoch) {
            return SettleStatus::Stale;
        }
        let known = self.update((range.cursor.partition, lane), |track, (policy, random)| {
            if !track.has_delivered(positions.clone()) {
                return false;
            }
            match settlement {
                Settlement::Ack => track.ack(positions),
                Settlement::Nack { delay_ms, reason } => {
                    let retry = delay_ms.map_or(Retry::Backoff, |ms| Retry::After(Duration::from_millis(ms)));
                    let reason = Arc::from(reason.as_deref().unwrap_or("the consumer sent a nack"));
                    track.nack(positions, range.attempt, retry, &reason, &mut Rules { policy, random, now });
                }
                Settlement::Extend => track.extend(positions, range.attempt, now.monotonic + policy.ack_timeout),
            }
            true
        });
        if known == Some(true) { SettleStatus::Ok } else { SettleStatus::Unknown }
    }

    /// Counts an attempt for each delivery that the consumer has open, and makes it due at once.
    pub fn disconnect(&mut self, consumer: ConsumerId, now: Now) {
        for id in self.index.busy.clone() {
            self.update(id, |track, (policy, random)| track.disconnect(consumer, &mut Rules { policy, random, now }));
        }
    }

    /// When [`Dispatcher::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        self.index.deadlines.first().map(|&(at, _)| at)
    }

    pub fn tick(&mut self, now: Now) {
        while let Some(&(_, id)) = self.index.deadlines.first().filter(|(at, _)| *at <= now.monotonic) {
            self.update(id, |track, (policy, random)| track.tick(&mut Rules { policy, random, now }));
        }
    }

    /// The next read to start. The caller keeps trying it until it has a page or [`Dispatcher::awaits`] says no.
    pub fn poll_read(&mut self) -> Option<Read> {
        let id = next_after(&self.index.hungry, self.last_read).filter(|_| self.wanted)?;
        if self.index.buffered_bytes >= BUFFER_BYTES && self.index.fillable.is_empty() {
            // All that is held belongs to tracks that cannot use it now, and must not starve the one that can.
            self.drop_windows();
        }
        if self.index.buffered_bytes + self.reading_bytes() >= BUFFER_BYTES {
            return None;
        }
        self.last_read = Some(id);
        let backlog_limit = self.backlog_limit();
        let read = self.update(id, |track, (policy, _)| {
            let (purpose, from) = track.wanted_read(policy.ordered, backlog_limit)?;
            let (reading, max_bytes) = match purpose {
                Purpose::Ahead => (&mut track.reading_ahead, READ_AHEAD_BYTES),
                Purpose::Again => (&mut track.reading_again, READ_AGAIN_BYTES),
            };
            *reading = true;
            let exists = purpose == Purpose::Again || track.end.is_some();
            Some(Read { cursor: track.cursor, lane: track.lane, epoch: track.epoch, from, max_bytes, exists, purpose })
        })??;
        self.prompt_reads.insert(read);
        Some(read)
    }

    /// Whether the read's answer is still of use.
    pub fn awaits(&self, read: &Read) -> bool {
        self.epoch(read.cursor.partition) == Some(read.epoch)
    }

    /// Says that a read is slow or failing, so that other partitions and waiting pulls go on without it.
    pub fn read_is_late(&mut self, read: &Read) {
        self.prompt_reads.remove(read);
    }

    pub fn take_page(&mut self, read: &Read, page: Page) {
        self.prompt_reads.remove(read);
        let wanted = self.wanted;
        self.update_at((read.cursor.partition, read.lane), read.epoch, |track, _| {
            track.take_page(read.purpose, read.from, page);
            if !wanted {
                track.drop_windows();
            }
        });
    }

    /// The bytes asked for by reads that are expected back soon. While there are any, more may be about to go out.
    pub fn reading_bytes(&self) -> usize {
        self.prompt_reads.iter().map(|read| read.max_bytes).sum()
    }

    /// Drops all payloads and reads no more until the next [`Dispatcher::fill`].
    pub fn rest(&mut self) {
        self.wanted = false;
        self.drop_windows();
    }

    pub fn needs_write(&self) -> bool {
        !self.index.unwritten.is_empty()
    }

    pub fn take_writes(&mut self, now: Now) -> Vec<CursorWrite> {
        let tracks = self.index.unwritten.clone();
        tracks.into_iter().filter_map(|id| self.update(id, |track, _| track.take_write(now))).collect()
    }

    pub fn written(&mut self, write: &CursorWrite, durable: bool) {
        self.update_at((write.cursor.partition, write.lane), write.epoch, |track, _| track.written(write, durable));
    }

    /// Whether nothing is open and the metadata log knows all, so that dropping the dispatcher would lose nothing.
    pub fn is_quiet(&self) -> bool {
        self.index.busy.is_empty()
    }

    /// The same for one partition.
    pub fn is_quiet_at(&self, partition: PartitionId) -> bool {
        [Lane::Log, Lane::Replay].iter().all(|&lane| !self.index.busy.contains(&(partition, lane)))
    }

    /// The number of open deliveries.
    pub fn in_flight(&self) -> u64 {
        self.index.open
    }

    pub fn buffered_bytes(&self) -> usize {
        self.index.buffered_bytes
    }

    /// The number of ranges and keys in memory, which is all that grows besides the payloads.
    pub fn entries(&self) -> usize {
        self.tracks.values().map(|(track, _)| track.spans.map().len() + track.settled.len() + track.keys.len()).sum()
    }

    fn drop_windows(&mut self) {
        for id in self.index.buffering.clone() {
            self.update(id, |track, _| track.drop_windows());
        }
    }

    fn backlog_limit(&self) -> usize {
        (BACKLOG / self.partitions as usize).max(LEAST_BACKLOG)
    }

    /// Every change of a track goes through here, which keeps the index true.
    fn update<R>(&mut self, id: TrackId, change: impl FnOnce(&mut Track, Tools) -> R) -> Option<R> {
        let backlog_limit = self.backlog_limit();
        let (track, summary) = self.tracks.get_mut(&id)?;
        let result = change(track, (&self.policy, &mut self.random));
        let new = Summary::of(track, self.policy.ordered, backlog_limit);
        self.index.replace(id, std::mem::replace(summary, new), new);
        Some(result)
    }

    fn update_at<R>(&mut self, id: TrackId, epoch: Epoch, change: impl FnOnce(&mut Track, Tools) -> R) -> Option<R> {
        if self.epoch(id.0) == Some(epoch) { self.update(id, change) } else { None }
    }
}

type Tools<'a> = (&'a Policy, &'a mut fastrand::Rng);

/// The member of `set` that follows `last`, going round.
fn next_after(set: &BTreeSet<TrackId>, last: Option<TrackId>) -> Option<TrackId> {
    let after = last.map_or(Bound::Unbounded, Bound::Excluded);
    set.range((after, Bound::Unbounded)).next().or(set.first()).copied()
}
